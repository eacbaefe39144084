#include "cpu/kernels/packing.hpp"

#include "base/memory.hpp"
#include "cpu/kernels/arithmetic.hpp"
#include "cpu/kernels/emit.hpp"

namespace kiln::cpu {
namespace {

using expr::Expr;
using ops::Access;
using ops::Field;

/// The place some bytes further on, as another type. The strides are in bytes too.
Access retyped(const Access& place, DType type, int64_t bytes, Dims strides) {
  for (int64_t& stride : strides) stride /= size_of(type);
  return {place.buffer, type, (place.offset * size_of(place.dtype) + bytes) / size_of(type), strides};
}

Field zeros(DType type, const Dims& shape) { return Field::constant(type, shape, 0); }

/// Weights as [matrices..., taps..., depth, columns], and where their panels lie, in bytes.
struct Panels {
  explicit Panels(const ops::Step& use);
  int64_t bytes() const { return matrix_bytes * element_count(subrange(weights.shape, 0, batch_axes)); }

  Arithmetic arithmetic;
  Field weights;
  int64_t steps = 0;                   ///< Of the depth. For codes, they cover whole groups.
  int outer_axes = 1, batch_axes = 0;  ///< The axes of matrices or groups, and those of matrices.

  int64_t panel_bytes = 0, sums_at = 0, matrix_bytes = 0;
  Dims strides;  ///< Of all the axes before the depth.
};

Panels::Panels(const ops::Step& use)
    : arithmetic(Arithmetic::for_packed(use)), weights(Field::load(use.sources[1], use.sources[1].shape)) {
  const Dims shape = weights.shape;
  const int rank = shape.size();
  if (const auto* conv = use.as<ops::Convolution>()) {
    weights.reshape(joined({conv->groups, shape[0] / conv->groups}, subrange(shape, 1, rank)));
    weights.transpose(joined(joined({0}, subrange(identity_order(rank + 1), 3, rank + 1)), {2, 1}));
  } else {
    // The matrices that a broadcast repeats are packed once.
    outer_axes = batch_axes = rank - 2;
    const auto packed_too = std::span(use.sources).subspan(1, arithmetic.chunk ? 2 + bool{arithmetic.zero_point} : 1);
    for (int axis = 0; axis < batch_axes; ++axis)
      if (std::ranges::all_of(packed_too, [&](const ops::Source& source) {
            return source.strides[axis] == 0 || source.shape[axis] == 1;
          }))
        weights.slice(axis, 0, 1);
  }
  const int depth_axis = weights.shape.size() - 2;

  const int64_t depth = weights.shape[depth_axis],
                group = arithmetic.chunk ? use.as<ops::Matmul>()->coding->group : depth;
  steps = ceil_div(group < depth ? round_up(depth, group) : depth, arithmetic.step_terms());

  strides = Dims::filled(depth_axis, 0);
  int64_t size = steps * arithmetic.panel_step() * arithmetic.b_unit();
  const auto lay_axes = [&](int first, int end) {
    for (int axis = end - 1; axis >= first; size *= weights.shape[axis--])
      strides[axis] = weights.shape[axis] > 1 ? size : 0;
  };
  lay_axes(outer_axes, depth_axis);
  // A tile reads several panels in step, and long ones would otherwise often share their sets in the caches.
  constexpr int64_t page = 4096;
  if (use.as<ops::Matmul>() && size >= page) size = odd_lines(size);
  panel_bytes = size;
  size *= ceil_div(weights.shape.back(), arithmetic.lanes());
  lay_axes(batch_axes, outer_axes);
  sums_at = size;
  if (arithmetic.step_terms() == 4) size += (batch_axes < outer_axes ? shape[0] : shape.back()) * size_of(s32);
  matrix_bytes = size = round_up(size, machine().vector_bytes);
  lay_axes(0, batch_axes);
}

class Packer {
 public:
  Packer(ops::Schedule& schedule, const ops::Step& use, const Access& place)
      : schedule_(schedule),
        use_(use),
        place_(place),
        panels_(use),
        arithmetic_(panels_.arithmetic),
        depth_axis_(panels_.strides.size()),
        step_bytes_(arithmetic_.panel_step() * arithmetic_.b_unit()) {}

  ops::Source run() {
    if (arithmetic_.chunk)
      store_chunks();
    else if (arithmetic_.word_terms() > 1)
      store(words(arithmetic_.word_terms()), arithmetic_.b_unit() == 4 ? s32 : u16, 0, {step_bytes_});
    else
      store(panels_.weights, arithmetic_.b, 0, {step_bytes_});
    if (arithmetic_.step_terms() == 4) store_column_sums();
    const Dims& shape = use_.sources[1].shape;
    const Dims batch = subrange(panels_.strides, 0, panels_.batch_axes);
    const Dims strides = joined(batch, Dims::filled(shape.size() - batch.size(), 0));
    return {retyped(place_, expr::storage_type(arithmetic_.b), 0, strides), shape, true};
  }

 private:
  /// Cuts a field's columns into panels. `inner` has the strides of the axes that stand for the depth.
  void store(Field field, DType type, int64_t at, const Dims& inner) {
    const int last = field.shape.size() - 1;
    const int64_t lanes = arithmetic_.lanes(), columns = field.shape[last], tail = columns % lanes;
    const Dims rows = subrange(field.shape, 0, last);
    Dims strides = joined(panels_.strides, inner);
    // Flipped taps are read forwards and written backwards, which lets the copy transpose them in registers.
    for (int axis = 0; axis < last; ++axis) {
      if (field.operands[0].strides[axis] >= 0) continue;
      field.slice(axis, rows[axis] - 1, rows[axis], -1);
      at += (rows[axis] - 1) * std::exchange(strides[axis], -strides[axis]);
    }
    Field whole = field;
    whole.slice(last, 0, columns - tail);
    whole.reshape(joined(rows, {columns / lanes, lanes}));
    schedule_.store_into(whole, retyped(place_, type, at, joined(strides, {panels_.panel_bytes, size_of(type)})));
    if (tail == 0) return;
    Field rest = field;
    rest.slice(last, columns - tail, tail);
    pad_into(schedule_, rest,
             retyped(place_, type, at + columns / lanes * panels_.panel_bytes, joined(strides, {size_of(type)})),
             joined(rows, {lanes}), Dims::filled(last + 1, 0),
             [&](const Dims&, const Dims& extents) { return zeros(type, extents); });
  }

  /// The weights with the bits of `count` neighbours along the depth joined in each element.
  Field words(int count) {
    Field weights = panels_.weights;
    if (weights.dtype == bf16) weights.dtype = weights.operands[0].dtype = u16;
    weights = Field::load(weights.operands[0], weights.shape);
    const int64_t depth = panels_.steps * arithmetic_.step_terms();
    if (const Dims shape = replaced(weights.shape, 1U << depth_axis_, depth); shape != weights.shape) {
      const Access padded = schedule_.temporary(weights.dtype, shape, schedule_.natural_order(weights));
      pad_into(schedule_, weights, padded, shape, Dims::filled(shape.size(), 0),
               [&](const Dims&, const Dims& extents) { return zeros(padded.dtype, extents); });
      weights = Field::load(padded, shape);
    }
    const Dims shape = replaced(weights.shape, 1U << depth_axis_, depth / count);
    if (Access as_words = weights.operands[0]; !arithmetic_.chunk && as_words.offset % count == 0 &&
                                               lies_in_words({as_words, weights.shape}, depth_axis_, count)) {
      as_words.strides[depth_axis_] = count;
      const DType type = arithmetic_.b_unit() == 4 ? s32 : u16;
      return Field::load(retyped(as_words, type, 0, in_bytes(as_words.strides, as_words.dtype)), shape);
    }
    const int bits = expr::bit_count(arithmetic_.b);
    ops::FieldBuilder builder(shape);
    Expr word = builder.formula().constant(s32, 0);
    for (int term = 0; term < count; ++term) {
      Access part = weights.operands[0];
      ops::slice_access(part, depth_axis_, term, count);
      const Expr code = builder.load(part) + (arithmetic_.chunk ? arithmetic_.code_offset() : 0);
      word = word | (code & ((1 << bits) - 1)) << (arithmetic_.chunk ? arithmetic_.place_of(term) : term * bits);
    }
    return builder.finish(word, s32);
  }

  void store_chunks() {
    const Dims batch = subrange(panels_.weights.shape, 0, depth_axis_);
    const int64_t columns = panels_.weights.shape.back();
    Field codes = words(arithmetic_.codes_a_word());
    codes.reshape(joined(batch, {panels_.steps, arithmetic_.chunk / arithmetic_.codes_a_word(), columns}));
    store(codes, s32, 0, {step_bytes_, machine().vector_bytes});

    // Each of a group's chunks gets a copy of its parameters.
    const auto store_parameter = [&](const ops::Source& source, DType type, int64_t at) {
      const int64_t groups = source.shape[depth_axis_], chunks = panels_.steps / groups;
      Access repeated = source;
      repeated.strides = broadcast_strides(source.shape, source.strides, source.shape);
      repeated.strides.insert(depth_axis_ + 1, 0);
      ops::FieldBuilder builder(joined(batch, {groups, chunks, columns}));
      store(builder.finish(convert(builder.load(repeated), type), type), type, at, {chunks * step_bytes_, step_bytes_});
    };
    store_parameter(use_.sources[2], arithmetic_.scale, arithmetic_.scales_at());
    if (arithmetic_.zero_point) store_parameter(use_.sources[3], *arithmetic_.zero_point, arithmetic_.zero_points_at());
  }

  void store_column_sums() {
    const Field& weights = panels_.weights;
    const AxisSet summed = axes_between(panels_.outer_axes, depth_axis_ + 1);
    ops::FieldBuilder builder(weights.shape);
    const Expr sum = reduce(expr::Reducer::sum, builder.take(weights));
    Dims strides = replaced(joined(panels_.strides, {0, size_of(s32)}), summed, 0);
    if (panels_.batch_axes < panels_.outer_axes) strides[0] = weights.shape.back() * size_of(s32);
    schedule_.store_into(builder.finish_reduced(sum, s32, replaced(weights.shape, summed, 1), summed, true),
                         retyped(place_, s32, panels_.sums_at, strides));
  }

  ops::Schedule& schedule_;
  const ops::Step& use_;
  const Access place_;
  const Panels panels_;
  const Arithmetic& arithmetic_;
  const int depth_axis_;
  const int64_t step_bytes_;
};

ops::Source pack_for_window(ops::Schedule& schedule, const ops::Source& weights, const Access& place) {
  const int rank = weights.shape.size();
  const DType type = expr::compute_type(weights.dtype);
  ops::FieldBuilder builder(weights.shape);
  Field field = builder.finish(type == s32 ? builder.load(weights) & 0xffff : builder.load(weights), type);
  field.transpose(joined(subrange(identity_order(rank), 2, rank), {1, 0}));
  Access target = retyped(place, type, 0, Dims::filled(rank, 0));
  const ops::Source packed{target, weights.shape, true};
  target.strides =
      row_major_strides(replaced(field.shape, 1U << (rank - 1), window_weights_pitch(weights.shape[0], size_of(type))));
  schedule.store_into(field, target);
  return packed;
}

}  // namespace

int64_t window_weights_pitch(int64_t outputs, int64_t word_bytes) {
  return odd_lines(outputs * word_bytes) / word_bytes;
}

int64_t packed_bytes(const ops::Step& use) {
  if (!has_small_groups(use)) return Panels(use).bytes();
  const Dims& shape = use.sources[1].shape;
  const int64_t word = size_of(expr::compute_type(use.sources[1].dtype));
  return element_count(replaced(shape, 1U, window_weights_pitch(shape[0], word))) * word;
}

ops::Source pack_weights(ops::Schedule& schedule, const ops::Step& use, const Access& place) {
  if (has_small_groups(use)) return pack_for_window(schedule, use.sources[1], place);
  return Packer(schedule, use, place).run();
}

int64_t panel_bytes(const ops::Step& step) { return Panels(step).panel_bytes; }

Access column_sums(const ops::Step& step) {
  const ops::Source& packed = step.sources[1];
  Dims strides = packed.strides;
  strides[step.as<ops::Matmul>() ? strides.size() - 1 : 1] = size_of(s32);
  return retyped(packed, s32, Panels(step).sums_at, strides);
}

}  // namespace kiln::cpu

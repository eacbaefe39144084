#include "cpu/kernels/packing.hpp"

#include "base/memory.hpp"
#include "cpu/machine.hpp"

namespace kiln::cpu {
namespace {

using ops::Field;

/// Weights as [matrices..., summed axes..., columns], without the matrices that a broadcast repeats.
struct Matrices {
  Field field;
  int outer_axes;
};

Matrices as_matrices(const ops::Step& use, const ops::Source& weights) {
  Field field = Field::load(weights, weights.shape);
  const int rank = weights.shape.size();
  const auto* conv = use.as<ops::Convolution>();
  if (!conv) {
    for (int axis = 0; axis < rank - 2; ++axis)
      if (weights.strides[axis] == 0) field.slice(axis, 0, 1);
    return {field, rank - 2};
  }
  field.reshape(joined({conv->groups, weights.shape[0] / conv->groups}, subrange(weights.shape, 1, rank)));
  field.transpose(joined(joined({0}, subrange(identity_order(rank + 1), 3, rank + 1)), {2, 1}));
  return {field, 1};
}

bool is_for_window(const ops::Step& use, const ops::Source& weights) {
  return use.as<ops::Convolution>() && has_small_groups(use.as<ops::Convolution>()->groups, weights.shape);
}

}  // namespace

bool has_small_groups(int64_t groups, const Dims& weights) {
  const int64_t size = weights[1];
  return weights[0] == groups * size && (size == 1 || (groups > 1 && size > 0 && machine().lanes() % size == 0));
}

int64_t window_weights_pitch(int64_t outputs) { return odd_lines(outputs * size_of(f32)) / size_of(f32); }

int64_t packed_elements(const ops::Step& use, const ops::Source& weights) {
  if (is_for_window(use, weights))
    return element_count(replaced(weights.shape, 1U, window_weights_pitch(weights.shape[0])));
  Dims shape = as_matrices(use, weights).field.shape;
  shape.back() = round_up(shape.back(), machine().lanes());
  return element_count(shape);
}

ops::Source pack_weights(ops::Schedule& schedule, const ops::Step& use, const ops::Source& weights,
                         const ops::Access& place) {
  ops::Source packed{place, weights.shape, true};
  const int rank = weights.shape.size();
  packed.strides = Dims::filled(rank, 0);
  ops::Access target = place;
  if (is_for_window(use, weights)) {
    Field field = Field::load(weights, weights.shape);
    field.transpose(joined(subrange(identity_order(rank), 2, rank), {1, 0}));
    target.strides = row_major_strides(replaced(field.shape, 1U << (rank - 1), window_weights_pitch(weights.shape[0])));
    schedule.store_into(field, target);
    return packed;
  }

  const auto [matrices, outer_axes] = as_matrices(use, weights);
  const int last = matrices.shape.size() - 1;
  const int64_t lanes = machine().lanes(), columns = matrices.shape[last];
  Dims panels = replaced(matrices.shape, 1U << last, lanes);
  panels.insert(outer_axes, ceil_div(columns, lanes));
  const Dims strides = broadcast_strides(panels, row_major_strides(panels), panels);
  if (use.as<ops::Matmul>()) std::copy_n(strides.begin(), outer_axes, packed.strides.begin());

  Field whole = matrices;
  whole.slice(last, 0, columns / lanes * lanes);
  whole.reshape(joined(subrange(matrices.shape, 0, last), {columns / lanes, lanes}));
  target.strides = without(strides, 1U << outer_axes);
  target.strides.insert(last, strides[outer_axes]);
  schedule.store_into(whole, target);

  if (const int64_t tail = columns % lanes) {
    Field rest = matrices;
    rest.slice(last, columns - tail, tail);
    target.strides = without(strides, 1U << outer_axes);
    target.offset += columns / lanes * strides[outer_axes];
    pad_into(schedule, rest, target, without(panels, 1U << outer_axes), Dims::filled(last + 1, 0),
             [](const Dims&, const Dims& extents) { return Field::constant(f32, extents, 0); });
  }
  return packed;
}

}  // namespace kiln::cpu

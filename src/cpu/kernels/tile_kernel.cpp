#include "cpu/kernels/tile_kernel.hpp"

#include "base/errors.hpp"
#include "base/memory.hpp"

namespace kiln::cpu {
namespace {

using expr::Op;
using Spec = TileKernelSpec;
using Taps = ProductLayout::Taps;

constexpr int64_t pointer_bytes = 8;

class Generator {
 public:
  Generator(Builder& builder, const ProductLayout& layout, const Spec& spec)
      : b_(builder),
        layout_(layout),
        spec_(spec),
        lanes_(machine().lanes()),
        vectors_(static_cast<int>(ceil_div(spec.columns, lanes_))) {}

  void run() {
    const std::vector<OperandSteps> steps = operand_steps(layout_);
    const auto inner_step = [&](size_t i) {
      return spec_.inner_is_columns ? steps[i].vector * vectors_ : steps[i].row * spec_.rows;
    };
    std::vector<Reg> outer;
    for (size_t i = 0; i < steps.size(); ++i)
      outer.push_back(is_used(i) ? b_.variable(b_.argument(Spec::address(i))) : Reg{});
    if (spec_.prefetches_b) prefetch_ = b_.variable(b_.argument(Spec::prefetch_address));

    b_.loop(b_.argument(Spec::outer_count), [&] {
      std::vector<Reg> inner = outer;
      for (size_t i = 0; i < steps.size(); ++i)
        if (is_used(i) && inner_step(i)) inner[i] = b_.variable(outer[i]);
      b_.loop(b_.argument(Spec::inner_count), [&] {
        tile(inner);
        for (size_t i = 0; i < steps.size(); ++i)
          if (inner[i] != outer[i]) b_.advance(inner[i], inner_step(i));
      });
      for (size_t i = 0; i < steps.size(); ++i)
        if (is_used(i)) b_.advance(outer[i], b_.argument(Spec::outer_step(i)));
    });
  }

 private:
  bool is_used(size_t operand) const { return operand != Spec::table || layout_.taps != Taps::none; }
  int lanes_of(int vector) const { return std::min(lanes_, spec_.columns - vector * lanes_); }
  bool has_depth_loop() const { return spec_.depth > Spec::most_fixed_depth; }

  void tile(const std::vector<Reg>& at) {
    const std::span<const Reg> streams = std::span(at).subspan(Spec::first_stream);
    if (has_depth_loop()) prefetch_streams(streams);
    sums_.clear();
    for (int i = 0; i < spec_.rows * vectors_; ++i) sums_.push_back(b_.variable(b_.constant(f32, 0)));

    if (layout_.taps == Taps::none) {
      sum_over_depth(at[Spec::a], {}, at[Spec::b]);
    } else {
      const Reg table = b_.variable(at[Spec::table]), weights = b_.variable(at[Spec::b]);
      b_.loop(b_.scalar(layout_.tap_count), [&] {
        std::vector<Reg> rows;
        for (int row = 0; row < spec_.rows && layout_.taps == Taps::lists; ++row)
          rows.push_back(b_.load_scalar({table, row * layout_.tap_count * pointer_bytes}));
        sum_over_depth(rows.empty() ? b_.scalar_op(Op::add, at[Spec::a], b_.load_scalar({table})) : at[Spec::a], rows,
                       weights);
        b_.advance(table, pointer_bytes);
        b_.advance(weights, layout_.b_tap_stride * float_bytes);
      });
    }

    std::vector<Epilogue::Slot> slots;
    for (int row = 0; row < spec_.rows; ++row)
      for (int vector = 0; vector < vectors_; ++vector)
        slots.push_back({sums_[row * vectors_ + vector], row, int64_t{vector} * lanes_, lanes_of(vector)});
    layout_.epilogue.emit(b_, streams, slots);
  }

  /// The lines that the epilogue will touch arrive while the sums are made.
  void prefetch_streams(std::span<const Reg> addresses) {
    for (size_t i = 0; i < addresses.size(); ++i) {
      const Stream& stream = layout_.epilogue.streams[i];
      if (stream.row_stride == 0 || stream.lane_stride != 1) continue;
      const int64_t bytes = spec_.columns * stream.lane_bytes();
      for (int row = 0; row < spec_.rows; ++row)
        for (int64_t offset = 0; offset < bytes; offset += cache_line)
          b_.prefetch({addresses[i], row * stream.row_bytes() + offset}, 1);
    }
  }

  void sum_over_depth(Reg a, const std::vector<Reg>& rows, Reg b) {
    if (!has_depth_loop()) {
      for (int k = 0; k < spec_.depth; ++k) multiply_add(a, rows, b, k);
      return;
    }
    a = b_.variable(a), b = b_.variable(b);
    b_.loop(b_.argument(Spec::depth_blocks), [&] {
      for (int k = 0; k < Spec::unroll; ++k) {
        multiply_add(a, rows, b, k);
        for (int vector = k; vector < vectors_ && prefetch_; vector += Spec::unroll)
          b_.prefetch({prefetch_, vector * layout_.b_vector_stride * float_bytes}, 2);
      }
      b_.advance(a, Spec::unroll * layout_.a_depth_stride * float_bytes);
      b_.advance(b, Spec::unroll * layout_.b_depth_stride * float_bytes);
      if (prefetch_) b_.advance(prefetch_, b_.argument(Spec::prefetch_step));
    });
    for (int k = 0; k < spec_.depth % Spec::unroll; ++k) multiply_add(a, rows, b, k);
  }

  /// One step of the depth. The shorter side of the tile waits in registers while the other goes by.
  void multiply_add(Reg a, const std::vector<Reg>& rows, Reg b, int k) {
    const auto load_a = [&](int row) {
      const int64_t offset = k * layout_.a_depth_stride * float_bytes;
      return b_.broadcast(f32, rows.empty() ? Address{a, offset + row * layout_.a_row_stride * float_bytes}
                                            : Address{rows[row], offset, a});
    };
    const auto load_b = [&](int vector) {
      return b_.load(f32, {b, (k * layout_.b_depth_stride + vector * layout_.b_vector_stride) * float_bytes},
                     layout_.b_padded ? lanes_ : lanes_of(vector));
    };
    const bool holds_b = vectors_ <= spec_.rows;
    std::vector<Reg> held;
    for (int i = 0; i < (holds_b ? vectors_ : spec_.rows); ++i) held.push_back(holds_b ? load_b(i) : load_a(i));
    for (int i = 0; i < (holds_b ? spec_.rows : vectors_); ++i) {
      const Reg passing = holds_b ? load_a(i) : load_b(i);
      for (int j = 0; j < std::ssize(held); ++j) {
        const Reg sum = sums_[holds_b ? i * vectors_ + j : j * vectors_ + i];
        b_.update(sum, Op::fma, held[j], passing, sum);
      }
    }
  }

  Builder& b_;
  const ProductLayout& layout_;
  const Spec& spec_;
  const int lanes_, vectors_;
  std::vector<Reg> sums_;
  Reg prefetch_;
};

}  // namespace

std::vector<OperandSteps> operand_steps(const ProductLayout& layout) {
  const bool lists = layout.taps == Taps::lists;
  std::vector<OperandSteps> steps = {{lists ? 0 : layout.a_row_stride * float_bytes, 0},
                                     {0, layout.b_vector_stride * float_bytes},
                                     {lists ? layout.tap_count * pointer_bytes : 0, 0}};
  for (const Stream& stream : layout.epilogue.streams)
    steps.push_back({stream.row_bytes(), stream.lane_bytes() * machine().lanes()});
  return steps;
}

KernelPointer tile_kernel(const ProductLayout& layout, const Spec& spec) {
  Key key;
  key << static_cast<int>(layout.taps) << layout.tap_count << layout.a_row_stride << layout.a_depth_stride
      << layout.b_depth_stride << layout.b_vector_stride << layout.b_tap_stride << layout.b_padded << layout.epilogue
      << spec.rows << spec.columns << (spec.depth > Spec::most_fixed_depth ? ~(spec.depth % Spec::unroll) : spec.depth)
      << spec.inner_is_columns << spec.prefetches_b;
  return cached_kernel(text("tile_{}x{}", spec.rows, spec.columns), key,
                       [&](Builder& builder) { Generator(builder, layout, spec).run(); });
}

}  // namespace kiln::cpu

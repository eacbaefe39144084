#include "cpu/kernels/tile_kernel.hpp"

#include "base/errors.hpp"
#include "cpu/kernels/chunk_kernel.hpp"
#include "cpu/kernels/dot_tile.hpp"
#include "cpu/kernels/matrix_tile.hpp"
namespace kiln::cpu {
namespace {

using expr::Op;
using Spec = TileKernelSpec;
using Taps = ProductLayout::Taps;

constexpr int64_t pointer_bytes = 8, repeat_lookahead = 4096, nearby_lookahead = 2048;
constexpr int most_unrolled_cost = 5;

class Generator {
 public:
  Generator(Builder& builder, const ProductLayout& layout, const Spec& spec)
      : b_(builder),
        layout_(layout),
        arithmetic_(layout.arithmetic),
        spec_(spec),
        lanes_(arithmetic_.lanes()),
        steps_(operand_steps(layout)) {}

  void run() {
    Pointers at;
    for (size_t i = 0; i < steps_.size(); ++i)
      at.push_back(is_used(i) ? b_.variable(b_.argument(Spec::address(i))) : Reg{});
    if (spec_.prefetches_strip || spec_.prefetched_lines) prefetch_ = b_.variable(b_.argument(Spec::prefetch_address));
    if (spec_.on_matrices) matrices_.emplace(b_, layout_, b_.argument(Spec::depth_blocks), spec_.depth);
    if (matrices_ && !spec_.has_short) matrices_->set_rows(spec_.rows);
    b_.loop(b_.argument(Spec::repeats), [&] {
      for (size_t i = 0; i < spec_.repeat_prefetches.size(); ++i)
        later_.push_back(spec_.repeat_prefetches[i] ? b_.variable(b_.offset(at[i], repeat_lookahead)) : Reg{});
      if (spec_.rows_first)
        over_rows(at, [&](const Pointers& row) { over_columns(row, [&](const Pointers& one) { tile(one); }); });
      else
        over_columns(at, [&](const Pointers& strip) { over_rows(strip, [&](const Pointers& one) { tile(one); }); });
      for (size_t i = 0; i < at.size(); ++i)
        if (at[i]) b_.advance(at[i], b_.argument(Spec::repeat_step(i)));
    });
  }

 private:
  using Pointers = std::vector<Reg>;
  using Body = std::function<void(const Pointers&)>;

  bool is_used(size_t operand) const { return operand != Spec::table || layout_.taps != Taps::none; }

  Pointers copies_of(Pointers pointers, int64_t OperandSteps::*step) {
    for (size_t i = 0; i < pointers.size(); ++i)
      if (steps_[i].*step) pointers[i] = b_.variable(pointers[i]);
    return pointers;
  }
  void advance(const Pointers& pointers, int64_t OperandSteps::*step, int64_t count) {
    for (size_t i = 0; i < pointers.size(); ++i)
      if (steps_[i].*step) b_.advance(pointers[i], steps_[i].*step * count);
  }

  void over_rows(const Pointers& start, const Body& body) {
    const Pointers at = copies_of(start, &OperandSteps::row);
    for (int shorter = 0; shorter <= int{spec_.has_short}; ++shorter) {
      const Reg count = b_.argument(Spec::tall_tiles + shorter);
      rows_ = spec_.rows - shorter;
      if (matrices_ && spec_.has_short) b_.when(count, [&] { matrices_->set_rows(rows_); });
      b_.loop(count, [&] {
        body(at);
        advance(at, &OperandSteps::row, rows_);
      });
    }
  }

  void over_columns(const Pointers& start, const Body& body) {
    const Pointers at = copies_of(start, &OperandSteps::vector);
    const Reg strips = b_.scalar_op(Op::add, b_.argument(Spec::wide_tiles), b_.argument(Spec::narrow_tiles));
    const Reg is_last = spec_.prefetches_strip && !spec_.prefetches_nearby
                            ? b_.variable(b_.scalar_op(Op::sub, b_.scalar(2), strips))
                            : Reg{};
    for (const bool narrow : {false, true}) {
      columns_ = narrow ? spec_.narrow_columns : spec_.wide_columns;
      vectors_ = static_cast<int>(ceil_div(columns_, lanes_));
      if (columns_ == 0) continue;
      b_.loop(b_.argument(Spec::wide_tiles + narrow), [&] {
        if (spec_.prefetches_nearby) b_.assign(prefetch_, b_.offset(at[Spec::b], nearby_lookahead));
        if (is_last) {
          // After the last strip comes the one that the caller names, by its distance from the first.
          b_.assign(prefetch_, b_.offset(at[Spec::b], steps_[Spec::b].vector * vectors_));
          b_.when(is_last, [&] {
            b_.assign(prefetch_, b_.scalar_op(Op::add, start[Spec::b], b_.argument(Spec::prefetch_address)));
          });
          b_.advance(is_last, 1);
        }
        body(at);
        advance(at, &OperandSteps::vector, vectors_);
      });
    }
  }

  int lanes_of(int vector) const { return std::min(lanes_, columns_ - vector * lanes_); }
  bool has_depth_loop() const { return spec_.depth > (spec_.is_brief ? Spec::unroll : Spec::most_fixed_depth); }

  void tile(const std::vector<Reg>& at) {
    const std::span<const Reg> streams = std::span(at).subspan(Spec::first_stream);
    fetched_.clear();
    if (spec_.spreads_streams)
      for (size_t i = 0; i < streams.size(); ++i)
        fetched_.push_back(is_fetched(i)
                               ? b_.variable(b_.offset(streams[i], rows_ * layout_.epilogue.streams[i].row_bytes()))
                               : Reg{});
    else if (spec_.prefetches_streams)
      prefetch_streams(streams, rows_, 1);
    if (matrices_) {
      matrices_->start(columns_);
      over_taps(at, [&](Reg a, Reg list, Reg b) { matrices_->sum_over_depth(a, list, b); });
      return matrices_->finish(streams);
    }
    sums_.clear();
    const int count = layout_.takes_turns ? Spec::unroll : rows_ * vectors_;
    for (int i = 0; i < count && !arithmetic_.chunk && !layout_.as_dots; ++i)
      sums_.push_back(b_.variable(b_.constant(arithmetic_.sum_type(), 0)));

    if (arithmetic_.chunk) {
      sums_ = sum_over_chunks(b_, layout_, rows_, vectors_, at[Spec::a], at[Spec::b], b_.argument(Spec::depth_blocks));
    } else if (layout_.as_dots) {
      sums_ = DotTile(b_, layout_, spec_, rows_).sum(columns_, at[Spec::a], at[Spec::b], prefetch_);
    } else {
      over_taps(at, [&](Reg a, Reg list, Reg b) {
        std::vector<Reg> rows;
        for (int row = 0; row < rows_ && list; ++row)
          rows.push_back(b_.load_scalar({list, row * steps_[Spec::table].row}));
        sum_over_depth(a, rows, b);
      });
    }

    for (int i = 1; i < count && layout_.takes_turns; ++i) b_.update(sums_[0], Op::add, sums_[0], sums_[i]);

    if (layout_.epilogue.formula.cost() > most_unrolled_cost && rows_ > 2) {
      // A costly epilogue for each of the sums would be most of the code, and most of the time to generate it.
      const DType type = arithmetic_.sum_type();
      const int bytes = lanes_ * size_of(type);
      const Reg memory = b_.local_memory(rows_ * vectors_ * bytes);
      for (int cell = 0; cell < rows_ * vectors_; ++cell)
        b_.store(type, {memory, int64_t{cell} * bytes}, sums_[cell], lanes_);
      return layout_.epilogue.emit_rows(b_, streams, {type, {memory}, lanes_}, int64_t{vectors_} * bytes, rows_,
                                        columns_);
    }
    std::vector<Epilogue::Slot> slots;
    for (int row = 0; row < rows_; ++row)
      for (int vector = 0; vector < vectors_; ++vector)
        slots.push_back({sums_[row * vectors_ + vector], row, int64_t{vector} * lanes_, lanes_of(vector)});
    layout_.epilogue.emit(b_, streams, slots);
  }

  /// Gives each tap's A, its entry in the first row's list if there are lists, and its B.
  void over_taps(const Pointers& at, const std::function<void(Reg, Reg, Reg)>& body) {
    if (layout_.taps == Taps::none) return body(at[Spec::a], {}, at[Spec::b]);
    const Reg table = b_.variable(at[Spec::table]), weights = b_.variable(at[Spec::b]);
    b_.loop(b_.scalar(layout_.tap_count), [&] {
      if (layout_.taps == Taps::lists)
        body(at[Spec::a], table, weights);
      else
        body(b_.scalar_op(Op::add, at[Spec::a], b_.load_scalar({table})), {}, weights);
      b_.advance(table, pointer_bytes);
      b_.advance(weights, layout_.b_bytes(layout_.b_tap_stride));
    });
  }

  /// The lines that an epilogue will touch arrive while the sums are made.
  void prefetch_streams(std::span<const Reg> addresses, int rows, int level) {
    for (size_t i = 0; i < addresses.size(); ++i) {
      const Stream& stream = layout_.epilogue.streams[i];
      for (int row = 0; row < rows && is_fetched(i); ++row)
        for (int64_t offset = 0; offset < columns_ * stream.lane_bytes(); offset += cache_line)
          b_.prefetch({addresses[i], row * stream.row_bytes() + offset}, level);
    }
  }
  bool is_fetched(size_t stream) const {
    return layout_.epilogue.streams[stream].row_stride != 0 && layout_.epilogue.streams[stream].lane_stride == 1;
  }

  void sum_over_depth(Reg a, const std::vector<Reg>& rows, Reg b) {
    const auto block = [&](int first) {
      std::vector<Address> lines;
      for (int64_t line = 0; line < spec_.prefetched_lines; ++line)
        for (int vector = 0; vector < (spec_.prefetches_strip ? vectors_ : 1); ++vector)
          lines.push_back({prefetch_, vector * steps_[Spec::b].vector + line * spec_.prefetch_pitch});
      for (size_t i = 0; i < later_.size(); ++i)
        for (int64_t bytes = 0; bytes < spec_.repeat_prefetches[i]; bytes += cache_line)
          lines.push_back({later_[i], bytes});
      for (int k = 0; k < Spec::unroll; ++k) {
        multiply_add(a, rows, b, first + k, Spec::unroll - k);
        for (size_t i = k; i < lines.size(); i += Spec::unroll) b_.prefetch(lines[i], 2);
      }
      for (size_t i = 0; i < later_.size(); ++i)
        if (later_[i]) b_.advance(later_[i], spec_.repeat_prefetches[i]);
      if (prefetch_) b_.advance(prefetch_, b_.argument(Spec::prefetch_step));
    };
    int done = 0;
    if (has_depth_loop()) {
      a = b_.variable(a), b = b_.variable(b);
      const auto blocks = [&](Reg count) {
        b_.loop(count, [&] {
          block(0);
          b_.advance(a, Spec::unroll * layout_.a_bytes(layout_.a_depth_stride));
          b_.advance(b, Spec::unroll * layout_.b_bytes(layout_.b_depth_stride));
        });
      };
      if (fetched_.empty()) {
        blocks(b_.argument(Spec::depth_blocks));
      } else {
        const Reg left = b_.variable(b_.argument(Spec::depth_blocks));
        b_.loop(b_.scalar(rows_), [&] {
          prefetch_streams(fetched_, 1, 2);
          for (size_t i = 0; i < fetched_.size(); ++i)
            if (fetched_[i]) b_.advance(fetched_[i], layout_.epilogue.streams[i].row_bytes());
          blocks(b_.scalar_op(Op::min, left, b_.argument(Spec::blocks_a_row)));
          b_.update(left, Op::sub, left, b_.argument(Spec::blocks_a_row));
        });
      }
    } else {
      for (; done + Spec::unroll <= spec_.depth; done += Spec::unroll) block(done);
    }
    const auto rest = static_cast<int>(spec_.depth % Spec::unroll);
    for (int k = 0; k < rest; ++k) multiply_add(a, rows, b, done + k, rest - k);
  }

  /// Step k of the depth. Its block has `left` steps from here on.
  void multiply_add(Reg a, const std::vector<Reg>& rows, Reg b, int k, int left) {
    const auto load_a = [&](int row) {
      const int64_t offset = k * layout_.a_bytes(layout_.a_depth_stride);
      return b_.broadcast(arithmetic_.word_terms() > 1 ? s32 : arithmetic_.a,
                          rows.empty() ? Address{a, offset + row * layout_.a_bytes(layout_.a_row_stride)}
                                       : Address{rows[row], offset, a});
    };
    // Vectors past the last are those of the next step.
    const auto load_b = [&](int vector) {
      const int64_t offset =
          (k + vector / vectors_) * layout_.b_depth_stride + vector % vectors_ * layout_.b_vector_stride;
      return cpu::load_b(b_, arithmetic_, {b, layout_.b_bytes(offset)},
                         layout_.b_padded ? lanes_ : lanes_of(vector % vectors_));
    };
    const auto multiply = [&](int cell, Reg x, Reg y) {
      if (layout_.takes_turns) cell = k % Spec::unroll;
      if (arithmetic_.word_terms() == 1)
        b_.update(sums_[cell], Op::fma, y, x, sums_[cell]);
      else
        b_.dot(sums_[cell], arithmetic_.a, x, arithmetic_.widens_b() ? s16 : arithmetic_.b, y, lanes_);
    };
    if (layout_.b_column_stride != 1) {
      if (k % Spec::unroll == 0) turned_ = load_turned(b, k, left);
      const auto turned = [&](int) { return turned_[k % Spec::unroll]; };
      return for_each_product(rows_, 1, load_a, turned, multiply);
    }
    if (!loads_b_ahead(arithmetic_)) return for_each_product(rows_, vectors_, load_a, load_b, multiply);

    if (k % Spec::unroll == 0) next_b_ = load_b(0);
    std::vector<Reg> factors(rows_);
    for (int row = 0; row < rows_; ++row) factors[row] = load_a(row);
    for (int vector = 0; vector < vectors_; ++vector) {
      const Reg y = std::exchange(next_b_, vector + 1 < vectors_ * left ? load_b(vector + 1) : Reg{});
      for (int row = 0; row < rows_; ++row) multiply(row * vectors_ + vector, factors[row], y);
    }
  }

  std::vector<Reg> load_turned(Reg b, int first_step, int steps) {
    std::vector<Address> columns(columns_);
    for (int i = 0; i < columns_; ++i) columns[i] = {b, layout_.b_bytes(i * layout_.b_column_stride + first_step)};
    return b_.load_transposed(arithmetic_.b, columns, steps);
  }

  Builder& b_;
  const ProductLayout& layout_;
  const Arithmetic& arithmetic_;
  const Spec& spec_;
  const int lanes_;
  const std::vector<OperandSteps> steps_;
  int rows_ = 0, columns_ = 0, vectors_ = 0;  ///< Of the tile at hand.
  std::vector<Reg> sums_, turned_;
  Reg prefetch_, next_b_;
  Pointers fetched_;  ///< The streams' rows that are to be fetched next, if that is spread over the depth.
  Pointers later_;    ///< What is being fetched of later repeats.
  std::optional<MatrixTile> matrices_;
};

}  // namespace

std::vector<OperandSteps> operand_steps(const ProductLayout& layout) {
  const bool lists = layout.taps == Taps::lists;
  std::vector<OperandSteps> steps = {{lists ? 0 : layout.a_bytes(layout.a_row_stride), 0},
                                     {0, layout.b_bytes(layout.b_vector_stride)},
                                     {layout.list_length * pointer_bytes, 0}};
  for (const Stream& stream : layout.epilogue.streams)
    steps.push_back({stream.row_bytes(), stream.lane_bytes() * layout.arithmetic.lanes()});
  return steps;
}

KernelPointer tile_kernel(const ProductLayout& layout, const Spec& spec) {
  Key key;
  key << static_cast<int>(layout.taps) << layout.tap_count << layout.a_row_stride << layout.a_depth_stride
      << layout.b_depth_stride << layout.b_vector_stride << layout.b_tap_stride << layout.list_length << layout.b_padded
      << layout.epilogue << layout.arithmetic << spec.rows << spec.has_short << spec.wide_columns << spec.narrow_columns
      << (spec.depth > Spec::most_fixed_depth ? ~(spec.depth % Spec::unroll) : spec.depth) << spec.rows_first
      << spec.prefetches_strip << spec.prefetched_lines << spec.prefetches_streams << spec.spreads_streams
      << spec.prefetches_nearby << spec.on_matrices << spec.prefetch_pitch << layout.b_column_stride << layout.as_dots
      << layout.takes_turns << spec.is_brief;
  for (int64_t bytes : spec.repeat_prefetches) key << bytes;
  return cached_kernel(text("tile_{}x{}", spec.rows, std::max(spec.wide_columns, spec.narrow_columns)), key,
                       [&](Builder& builder) { Generator(builder, layout, spec).run(); });
}

}  // namespace kiln::cpu

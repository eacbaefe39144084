#include "cpu/kernels/contraction.hpp"

#include <cstring>

#include "base/errors.hpp"
#include "cpu/kernels/contraction_problem.hpp"
#include "cpu/kernels/matrix_tile.hpp"
#include "cpu/kernels/product.hpp"
namespace kiln::cpu {
namespace {

using Taps = ProductLayout::Taps;
using Operand = TileKernelSpec::Operand;
using Reading = ContractionProblem::Reading;

/// The epilogue with the sums of earlier blocks of the depth, a new first stream, added to the nest's result.
Epilogue continuing(const Epilogue& epilogue, const Stream& earlier) {
  Epilogue result{{}, epilogue.streams};
  result.streams.insert(result.streams.begin(), earlier);
  expr::Formula& formula = result.formula;
  formula.results = {formula
                         .import(epilogue.formula,
                                 [&](int, expr::Node node) {
                                   if (node.op != expr::Op::load) return formula.add(node);
                                   if (node.bits == 0) return formula.add(node) + formula.load(1, earlier.dtype);
                                   ++node.bits;
                                   return formula.add(node);
                                 })[0]
                         .id};
  return result;
}

/// Widening B into scratch costs a store and a load, and saves widening it again for each row of tiles.
bool is_worth_widening(const ContractionProblem& problem) {
  const Arithmetic& arithmetic = problem.layout.arithmetic;
  // Tall tiles hide a cheap conversion.
  const bool is_slow = arithmetic.chunk && (machine().vector_registers < 32 || expr::is_float_code(arithmetic.b));
  return arithmetic.widens_b() && arithmetic.b != f16 && problem.layout.b_padded && problem.rows >= (is_slow ? 12 : 96);
}

class Contraction final : public TaskRoutine {
 public:
  Contraction(const ops::Step& step, int threads)
      : step_(step),
        problem_(contraction_problem(step)),
        lists_(problem_.layout.taps == Taps::lists),
        outer_count_(element_count(problem_.outer_extents)),
        widens_strips_(is_worth_widening(problem_)),
        copies_strips_(problem_.reading == Reading::strips),
        tiling_(choose_tiling(threads)) {
    choose_depth_blocks();
    choose_tasks(threads);
    make_products();
    if (lists_) {
      list_at_ = reserve_scratch(most_rows() * problem_.layout.tap_count * int64_t{sizeof(Pointer)});
      zeros_at_ = reserve_scratch(pixel_bytes());
    }
    if (widens_strips_ || copies_strips_)
      strip_at_ = reserve_scratch(block_depth_ * block_taps_ * arithmetic().step_products() * tiling_.tile_vectors *
                                  machine().vector_bytes);
    works_in_place = !step.may_bypass_cache;
  }

  void run_task(int64_t task, const Pointer* operands, Pointer scratch) const override {
    const int64_t inner_parts = row_parts_ * column_parts_, part = task % inner_parts;
    const int64_t row_part = columns_outside_ ? part % row_parts_ : part / column_parts_;
    const int64_t column_part = columns_outside_ ? part / row_parts_ : part % column_parts_;
    Product::Block block{part_of(tiling_.row_tiles(), row_parts_, row_part),
                         part_of(tiling_.column_tiles(), column_parts_, column_part)};
    block.scratch = scratch + strip_at_;
    const Range outer = part_of(outer_count_, outer_parts_, task / inner_parts / group_parts_);
    const Range groups = part_of(problem_.groups, group_parts_, task / inner_parts % group_parts_);
    const Range rows = tiling_.rows_of(block.row_tiles);
    const size_t count = problem_.strides.size();

    Product::Addresses repeat_steps;
    for (size_t i = 0; i < count && repeats_; ++i) repeat_steps[i] = problem_.outer_steps[i].back();
    for (int64_t position = outer.first; position < outer.end; position += block.repeats) {
      const Dims index = index_at(position, problem_.outer_extents);
      if (repeats_) {
        block.repeats = std::min(outer.end - position, problem_.outer_extents.back() - index.back());
        block.repeat_steps = &repeat_steps;
      }
      Product::Addresses at = {lists_ ? 0 : operands[0], operands[1],
                               reinterpret_cast<Pointer>(problem_.tap_offsets.data())};
      std::copy(operands + first_stream(step_), operands + first_stream(step_) + count - Operand::first_stream,
                &at[Operand::first_stream]);
      for (size_t i = 0; i < count; ++i)
        at[i] += offset_of(index, problem_.outer_steps[i]) + groups.first * problem_.group_steps[i];
      for (size_t i = 0; i < count; ++i)
        at[i] += rows.first * steps_[i].row + block.column_tiles.first * tiling_.tile_vectors * steps_[i].vector;
      if (order_ == Product::Order::rows_first)
        block.prefetch = at[Operand::a] + 2 * tiling_.tile_rows * steps_[Operand::a].row;
      if (lists_) {
        at[Operand::table] = scratch + list_at_;
        std::memset(reinterpret_cast<void*>(scratch + zeros_at_), step_.sources[0].zero_point, pixel_bytes());
        list_taps(step_.as<ops::Convolution>()->geometry, problem_.a, step_.extents,
                  {position * problem_.rows + rows.first, position * problem_.rows + rows.end}, operands[0],
                  scratch + zeros_at_, reinterpret_cast<Pointer*>(at[Operand::table]));
      }
      for (int64_t group = groups.first; group < groups.end; ++group) {
        if (depth_blocks_ == 1)
          whole_.run(at, block);
        else
          run_in_depth_blocks(at, block, scratch + sums_at_);
        for (size_t i = 0; i < count; ++i) at[i] += problem_.group_steps[i];
      }
    }
  }

  std::string plan() const override {
    constexpr std::string_view orders[] = {"rows first", "columns first", "streaming"};
    constexpr std::string_view readings[] = {"", "", ", transposed in registers", ", dot products", ", copied strips"};
    const std::string types =
        arithmetic().a == f32 && arithmetic().b == f32 ? "" : text(", {} by {}", arithmetic().a, arithmetic().b);
    return text("{}, blocks {}x{}x{}, {}{}{}{}", tiling_.name(), most_rows(), most_columns(),
                block_depth_ * block_taps_ * arithmetic().step_terms(), orders[static_cast<int>(order_)],
                lists_ ? ", listed taps" : "", types,
                widens_strips_ ? ", widened strips" : readings[static_cast<int>(problem_.reading)]);
  }

 private:
  const Arithmetic& arithmetic() const { return problem_.layout.arithmetic; }
  int64_t pixel_bytes() const { return problem_.layout.a_bytes(problem_.a.shape[1]); }
  /// Of one row of A.
  int64_t step_bytes() const { return problem_.layout.a_bytes(arithmetic().step_products()); }
  int64_t most_rows() const {
    return std::min(problem_.rows, ceil_div(tiling_.row_tiles(), row_parts_) * tiling_.tile_rows);
  }
  int64_t most_columns() const { return ceil_div(tiling_.column_tiles(), column_parts_) * tiling_.tile_columns(); }

  Tiling choose_tiling(int threads) const {
    if (MatrixTile::suits(problem_.layout, problem_.rows, problem_.depth))
      return Tiling::for_matrices(problem_.rows, problem_.columns, arithmetic());
    if (problem_.reading == Reading::turned || problem_.reading == Reading::dots)
      return Tiling::for_transposed(problem_.rows, problem_.columns, problem_.layout);
    if (problem_.layout.takes_turns) return {1, problem_.columns, 1, 1, arithmetic()};
    return Tiling::choose(problem_.rows, problem_.columns, lists_, ceil_div(threads, outer_count_ * problem_.groups),
                          widens_strips_ || copies_strips_ ? arithmetic().widened() : arithmetic());
  }

  /// How far each block is from the last. One of the two is 0.
  int64_t taps_a_block() const { return block_taps_ < problem_.layout.tap_count ? block_taps_ : 0; }
  int64_t depth_a_block() const { return taps_a_block() ? 0 : block_depth_; }

  /// In a block of the depth.
  int64_t most_block_terms() const {
    const Machine& cpu = machine();
    // A large B that is read in place is read a few whole rows at a time, which the hardware can prefetch.
    if (problem_.reading == Reading::in_place &&
        problem_.depth * std::abs(problem_.layout.b_bytes(problem_.layout.b_depth_stride)) > cpu.l1_bytes)
      return TileKernelSpec::most_fixed_depth;
    // A tile's rows stay in the first cache while its columns, and those that it fetches, go by.
    if (problem_.reading == Reading::dots)
      return cpu.l1_bytes / (tiling_.row_tiles() > 1 ? 4 : 2) / tiling_.tile_rows / step_bytes();
    // All the rows stay in the second, with the strip and the source of the next one.
    if (copies_strips_)
      return cpu.l2_bytes * 3 / 4 / (problem_.rows + 8 * int64_t{arithmetic().lanes()}) / step_bytes();
    // Codes are small, and are summed chunk by chunk anyway, but their widened strips are not.
    // A few rows take turns to fetch the next strip, which is best kept short.
    // A loop's rows are cut by the number of threads.
    const int64_t plain_share =
        !step_.is_repeated && problem_.rows > 8 && problem_.rows <= 24 ? 8 * cpu.vector_bytes : 112;
    return cpu.l2_bytes / (!arithmetic().chunk ? plain_share : widens_strips_ ? 256 : 16) / step_bytes();
  }

  /// The blocks fix the order of the sums, so they depend on the problem alone.
  void choose_depth_blocks() {
    const int64_t most_terms = std::max<int64_t>(most_block_terms(), 1);
    const int64_t blocks = ceil_div(problem_.depth * problem_.layout.tap_count, most_terms);
    block_taps_ = problem_.layout.tap_count;
    if (problem_.depth <= most_terms && block_taps_ > 1 &&
        problem_.layout.b_tap_stride >= problem_.layout.b_depth_stride) {
      // Whole taps keep each block's weights contiguous.
      block_depth_ = problem_.depth;
      block_taps_ = ceil_div(block_taps_, blocks);
      depth_blocks_ = ceil_div(problem_.layout.tap_count, block_taps_);
      return;
    }
    block_depth_ = std::min(problem_.depth,
                            round_up(ceil_div(problem_.depth, blocks), blocks > 1 && !arithmetic().chunk ? 16 : 1));
    depth_blocks_ = ceil_div(problem_.depth, block_depth_);
  }

  void choose_tasks(int threads) {
    const Machine& cpu = machine();
    const int64_t terms = problem_.depth * problem_.layout.tap_count, matrices = outer_count_ * problem_.groups;
    const int64_t b_bytes =
        terms * problem_.columns * problem_.layout.b_bytes(arithmetic().panel_step()) / arithmetic().lanes();
    const double cycles =
        (tiling_.cycles() * static_cast<double>(terms * (widens_strips_ ? arithmetic().step_products() : 1) + 4) +
         static_cast<double>(b_bytes) / 16) *
        static_cast<double>(matrices);
    int64_t wanted = wanted_tasks(cycles, threads);
    threaded = wanted > 1;

    repeats_ = problem_.layout.taps == Taps::none && problem_.groups == 1 && outer_count_ > 1 && depth_blocks_ == 1 &&
               !widens_strips_ && !copies_strips_ &&
               (problem_.rows + problem_.columns) * terms * step_bytes() <= cpu.l1_bytes / 2;
    // One row of bytes leaves the loads so free that the hardware keeps ahead of them by itself.
    const bool fetches_b = tiling_.row_tiles() > 1 || (b_bytes > cpu.l3_bytes / (step_.is_repeated ? 1 : 8) &&
                                                       (problem_.rows > 1 || arithmetic().word_terms() < 4));
    order_ = repeats_ || widens_strips_ || copies_strips_ || arithmetic().chunk   ? Product::Order::columns_first
             : b_bytes <= cpu.l1_bytes / 2 && depth_blocks_ == 1                  ? Product::Order::rows_first
             : (problem_.layout.b_padded || problem_.layout.as_dots) && fetches_b ? Product::Order::streaming
                                                                                  : Product::Order::columns_first;

    // A block of A stays in the second cache while the strips of B go by.
    const int64_t row_bytes =
        (block_depth_ * (problem_.groups > 1 ? problem_.groups : 1) * std::min<int64_t>(problem_.layout.tap_count, 2) +
         (lists_ ? 2 * problem_.layout.tap_count : 0)) *
        step_bytes();
    const int64_t most_block_rows =
        std::clamp<int64_t>(cpu.l2_bytes * 5 / 8 / row_bytes, 48, order_ == Product::Order::rows_first ? 1024 : 192);
    row_parts_ = copies_strips_ ? 1 : std::min(tiling_.row_tiles(), ceil_div(problem_.rows, most_block_rows));
    const int64_t least_row_parts = row_parts_;
    if (depth_blocks_ > 1) column_parts_ = std::min(tiling_.column_tiles(), ceil_div(problem_.columns, 768));

    // A loop runs tasks in the opposite order at every other turn, so of weights that overflow a cache, it keeps some.
    if (step_.is_repeated && b_bytes > cpu.l2_bytes / 2 * threads)
      column_parts_ =
          std::clamp(round_up(ceil_div(b_bytes, cpu.l2_bytes / 4), threads), column_parts_, tiling_.column_tiles());

    // Threads split the larger operand, so that each reads only its share of it.
    outer_parts_ = std::min(outer_count_, wanted);
    columns_outside_ = copies_strips_ || problem_.columns * problem_.layout.tap_count > problem_.rows * 4;
    const auto split = [&](int64_t& parts, int64_t most) {
      const int64_t others = outer_parts_ * group_parts_ * row_parts_ * column_parts_ / parts;
      if (others * parts < wanted)
        parts = std::clamp(round_up(ceil_div(wanted, others), others % threads ? threads : 1), parts,
                           std::max(most, parts));
    };
    if (problem_.groups > 1 && !columns_outside_) split(row_parts_, tiling_.row_tiles() / 4);
    split(group_parts_, problem_.groups);
    // Each part of the rows reads all of B again, while a thread's parts of the columns find their A in its cache.
    const bool rereads_b = b_bytes > cpu.l2_bytes / 2;
    if (!columns_outside_) split(row_parts_, std::min(tiling_.row_tiles() / 4, rereads_b ? threads : wanted));
    split(column_parts_, tiling_.column_tiles());
    if (copies_strips_ || rereads_b) wanted = std::min<int64_t>(wanted, copies_strips_ ? threads : 2 * threads);
    split(row_parts_, tiling_.row_tiles() / 2);
    if (group_parts_ * row_parts_ * column_parts_ > 1) outer_parts_ = outer_count_;
    const int64_t others = outer_parts_ * group_parts_ * column_parts_;
    if (threaded && outer_parts_ == outer_count_)
      row_parts_ = balanced_parts(row_parts_, {least_row_parts, tiling_.row_tiles() + 1}, others, threads);
    tasks = others * row_parts_;
  }

  /// Where B stays in the cache, it is A that has to be fetched ahead.
  Product::Options options() const {
    const bool fetches_a = order_ == Product::Order::rows_first && problem_.layout.taps == Taps::none &&
                           problem_.layout.a_row_stride == problem_.depth;
    Product::Options options{order_,         repeats_, fetches_a ? problem_.rows * problem_.depth * step_bytes() : 0,
                             widens_strips_, {},       copies_strips_};
    options.is_brief =
        outer_count_ == 1 && !step_.is_repeated && tiling_.cycles() * static_cast<double>(problem_.depth) < 1000;
    // Tiles cross a matrix of many lines in an order that the hardware can't foresee.
    const int64_t bytes = (problem_.rows + problem_.columns) * problem_.depth * step_bytes() +
                          problem_.rows * problem_.columns * float_bytes;
    if (repeats_ && bytes >= 12 * cache_line && bytes * outer_count_ > machine().l2_bytes / 2)
      for (const Dims& steps : problem_.outer_steps) options.repeat_bytes.push_back(std::max<int64_t>(steps.back(), 0));
    return options;
  }

  void make_products() {
    if (depth_blocks_ == 1) {
      // Tiles of whole rows write memory in order.
      ProductLayout layout = problem_.layout;
      const Stream& output = layout.epilogue.streams.back();
      layout.epilogue.bypasses_cache = step_.may_bypass_cache && repeats_ && arithmetic().a != f64 &&
                                       tiling_.column_tiles() == 1 && output.lane_stride == 1 &&
                                       output.row_stride == problem_.columns &&
                                       problem_.columns % machine().lanes() == 0 && problem_.outer_extents.back() >= 64;
      whole_ = Product(layout, tiling_, problem_.depth, options());
      return;
    }
    // Sums wait in scratch between blocks. Each block starts from zero, which keeps long sums accurate.
    const DType type = arithmetic().sum_type();
    const Stream sums{type, odd_lines(most_columns() * size_of(type)) / size_of(type), 1};
    sums_at_ = reserve_scratch(most_rows() * sums.row_bytes());
    const auto product = [&](const Epilogue& epilogue, int64_t index) {
      ProductLayout layout = problem_.layout;
      layout.tap_count = std::min(block_taps_, layout.tap_count - index * taps_a_block());
      const int64_t depth = std::min(block_depth_, problem_.depth - index * depth_a_block());
      layout.epilogue = epilogue;
      return Product(layout, tiling_, depth,
                     {.order = order_, .widens_strips = widens_strips_, .copies_strips = copies_strips_});
    };

    first_ = product(Epilogue::plain(sums, type), 0);
    if (depth_blocks_ > 2) middle_ = product(continuing(Epilogue::plain(sums, type), sums), 1);
    last_ = product(continuing(problem_.layout.epilogue, sums), depth_blocks_ - 1);
  }

  void run_in_depth_blocks(const Product::Addresses& start, Product::Block block, Pointer sums) const {
    Product::Addresses at = start;
    at[Operand::first_stream] = at[Operand::first_stream + 1] = sums;
    for (int64_t index = 0; index < depth_blocks_; ++index) {
      const bool is_last = index + 1 == depth_blocks_;
      const Pointer next_b = at[Operand::b] + problem_.layout.b_bytes(depth_a_block() * problem_.layout.b_depth_stride +
                                                                      taps_a_block() * problem_.layout.b_tap_stride);
      block.prefetch =
          is_last ? start[Operand::b] + block.column_tiles.size() * tiling_.tile_vectors * steps_[Operand::b].vector
                  : next_b;
      if (is_last) std::copy(&start[Operand::first_stream], &start[steps_.size()], &at[Operand::first_stream + 1]);
      (index == 0 ? first_ : is_last ? last_ : middle_).run(at, block);
      at[Operand::a] += problem_.layout.a_bytes(depth_a_block() * problem_.layout.a_depth_stride);
      at[Operand::table] += taps_a_block() * int64_t{sizeof(Pointer)};
      at[Operand::b] = next_b;
    }
  }

  const ops::Step step_;
  const ContractionProblem problem_;
  const bool lists_;
  const int64_t outer_count_;
  const bool widens_strips_, copies_strips_;
  const Tiling tiling_;
  const std::vector<OperandSteps> steps_ = operand_steps(problem_.layout);
  Product::Order order_ = Product::Order::columns_first;
  Product whole_, first_, middle_, last_;
  int64_t block_depth_ = 0, block_taps_ = 1, depth_blocks_ = 1;
  int64_t outer_parts_ = 1, group_parts_ = 1, row_parts_ = 1, column_parts_ = 1;
  bool repeats_ = false;  ///< Whether one call does many tiny products.
  bool columns_outside_ = false;
  int64_t list_at_ = 0, zeros_at_ = 0, sums_at_ = 0, strip_at_ = 0;
};

}  // namespace

std::unique_ptr<TaskRoutine> make_contraction(const ops::Step& step, int threads) {
  return std::make_unique<Contraction>(step, threads);
}

}  // namespace kiln::cpu

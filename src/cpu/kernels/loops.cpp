#include "cpu/kernels/loops.hpp"

#include <cstring>

#include "base/errors.hpp"
#include "expr/codes.hpp"

namespace kiln::cpu {
namespace {

using Spec = LoopsKernelSpec;
using Lanes = Spec::Lanes;

constexpr int most_fixed_vectors = 8;
constexpr int64_t transposed_tile = 128;  // Elements along each side of the tiles in which a transpose walks.
// Lines that are about a multiple of this apart share a set of the first cache, which has too few ways for a group of
// rows. Such a group is transposed into a stage, with room for a task's share of each row, and copied from there.
constexpr int64_t cache_way = 4096, near_bytes = 16, staged_bytes = 512, stage_pitch = staged_bytes + 3 * cache_line;

/// The axis along which a map's plainly loaded operand is contiguous, if that is not the swept one.
int transposed_axis(const ops::Step& step) {
  const int swept = step.extents.size() - 1;
  if (step.formula.has(expr::Op::reduce) || step.formula.has(expr::Op::load_at) || step.reduced()) return -1;
  for (const ops::Access& input : step.inputs) {
    if (input.buffer == ops::Access::no_buffer || std::abs(input.strides[swept]) <= 1) continue;
    for (int axis = 0; axis < swept; ++axis)
      if (input.strides[axis] == 1) return axis;
  }
  return -1;
}

}  // namespace

LoopsRoutine::LoopsRoutine(ops::Step step, int threads) {
  simplify_axes(step);
  std::vector<ops::Access> operands = step.inputs;
  operands.insert(operands.end(), step.outputs.begin(), step.outputs.end());
  const int swept = step.extents.size() - 1, row_axis = choose_kernel(step, operands);
  const Dims reduced_axes = without(identity_order(swept), ~step.reduced());
  const AxisSet inner = step.reduced() | 1U << swept | (row_axis < 0 ? 0 : 1U << row_axis);
  outer_extents_ = without(step.extents, inner);
  outer_count_ = element_count(outer_extents_);

  arguments_.resize(spec_.argument(operands.size(), 0));
  arguments_[Spec::row_length] = element_count(without(step.extents, ~step.reduced()));
  std::ranges::copy(permuted(step.extents, reduced_axes), arguments_.begin() + Spec::first_reduced_extent);
  for (size_t i = 0; i < operands.size(); ++i) {
    const Dims steps = in_bytes(operands[i].strides, operands[i].dtype);
    arguments_[spec_.argument(i, Spec::row_step)] = row_axis < 0 ? 0 : steps[row_axis];
    arguments_[spec_.argument(i, Spec::lane_step)] = steps[swept];
    std::ranges::copy(permuted(steps, reduced_axes), arguments_.begin() + spec_.argument(i, Spec::first_reduced_step));
    outer_steps_.push_back(without(steps, inner));
  }
  if (arguments_.size() > max_arguments) unsupported("a reduction has too many separate axes and operands");
  choose_tasks(step, threads);
  works_in_place = !spec_.bypasses_cache;
}

int LoopsRoutine::choose_kernel(const ops::Step& step, const std::vector<ops::Access>& operands) {
  const int swept = step.extents.size() - 1, transposed = transposed_axis(step);
  int row_axis = transposed;
  for (int axis = 0; axis < swept && transposed < 0; ++axis)
    if (!has_axis(step.reduced(), axis)) row_axis = axis;
  rows_ = row_axis < 0 ? 1 : step.extents[row_axis];
  columns_ = step.extents[swept];

  spec_.formula = step.formula;
  spec_.summed_outputs = step.as<ops::Loops>()->summed_outputs;
  spec_.along = has_axis(step.reduced(), swept);
  spec_.reduced_loops = std::popcount(step.reduced()) - spec_.along;
  bool strided = false;
  for (size_t i = 0; i < operands.size(); ++i) {
    const ops::Access& operand = operands[i];
    const int64_t stride = operand.strides[swept];
    const bool turns = transposed >= 0 && i < step.inputs.size() && operand.buffer != ops::Access::no_buffer &&
                       operand.strides[transposed] == 1;
    const Lanes lanes = stride == 0   ? Lanes::same
                        : stride == 1 ? Lanes::contiguous
                        : turns       ? Lanes::transposed
                                      : Lanes::strided;
    strided |= lanes == Lanes::strided;
    spec_.operands.push_back({operand.dtype, lanes, replaced(operand.strides, step.reduced(), 0) != operand.strides,
                              row_axis >= 0 && operand.strides[row_axis] != 0,
                              distinct_bytes(operand, step.extents) > machine().l2_bytes / 2});
  }

  const int lanes = lanes_ = spec_.lanes();
  const int64_t row_length = element_count(without(step.extents, ~step.reduced()));
  const bool few_values = step.formula.cost() <= 2 && step.formula.results.size() == 1;
  spec_.unroll = strided || step.formula.results.size() > 8     ? 1
                 : transposed >= 0                              ? 2
                 : step.reduced() && !spec_.along && few_values ? 8
                                                                : 4;
  // Light work on longer rows is bound by memory, which is quicker one row at a time.
  const bool is_light = step.formula.cost() < 20 && spec_.operands[step.inputs.size()].varies_in_row;
  // Grouping changes the order of the sums, so it looks at sizes alone, and not at whether the output is aligned.
  const bool is_streamed = distinct_bytes(step.outputs[0], step.extents) > machine().l3_bytes / 8;
  const bool groups_rows = spec_.along && spec_.reduced_loops == 0 && !strided && rows_ >= 8 &&
                           columns_ <= (is_light ? 20 : 48) * lanes && !(is_light && is_streamed && columns_ >= lanes);
  if (groups_rows) spec_.unroll = 2;

  spec_.tail = static_cast<int>(columns_ % lanes);
  if (ceil_div(columns_, lanes) <= (strided || transposed >= 0 || groups_rows ? spec_.unroll : most_fixed_vectors))
    spec_.fixed_vectors = static_cast<int>(columns_ / lanes);
  spec_.long_sums = spec_.along && !groups_rows && row_length > 2 * Spec::blocks_a_stretch * spec_.unroll * lanes;
  const int64_t stash_vectors =
      spec_.along ? (groups_rows ? 4 : row_length / columns_) * ceil_div(columns_, lanes) : row_length * spec_.unroll;
  spec_.may_stash =
      step.reduced() && step.formula.cost() > 4 && stash_vectors * machine().vector_bytes <= machine().l2_bytes;
  if (spec_.may_stash) reserve_scratch(stash_vectors * machine().vector_bytes);

  // Each call ends with a fence, so it has to write a good deal.
  spec_.bypasses_cache =
      step.may_bypass_cache && lanes == machine().lanes() && step.outputs[0].strides[swept] == 1 && spec_.unroll > 1 &&
      (swept == 0 || columns_ * float_bytes % cache_line == 0) && rows_ * std::max(columns_, row_length) >= 4096 &&
      (transposed < 0 || (rows_ >= 256 && distinct_bytes(step.outputs[0], step.extents) > machine().l3_bytes / 4));
  // Cheap work on data from memory is left to the hardware's prefetcher, which keeps more lines in flight, but would
  // idle during the later passes over a long row.
  const bool has_long_rows = spec_.along && row_length >= 1024;
  for (Spec::Operand& operand : spec_.operands)
    operand.is_large &= has_long_rows || !(spec_.bypasses_cache && (step.reduced() || step.formula.cost() <= 12));
  // So is an output with only small inputs.
  if (std::ranges::none_of(std::span(spec_.operands).first(step.inputs.size()), &Spec::Operand::is_large))
    for (Spec::Operand& operand : spec_.operands) operand.is_large = false;
  transposes_ = transposed >= 0;
  // Rows that are only read are best taken from far apart: the hardware prefetches several streams faster than one.
  spreads_groups_ = groups_rows && !spec_.operands[step.inputs.size()].varies_in_row;
  const int64_t line_rows = cache_line / step.formula.width();
  stages_ = transposes_ && !spec_.bypasses_cache && step.outputs.size() == 1 && rows_ > 2 * line_rows &&
            spec_.fixed_vectors < 0 && step.outputs[0].strides[swept] == 1 &&
            columns_ * size_of(step.outputs[0].dtype) >= staged_bytes &&
            (std::abs(step.outputs[0].strides[row_axis]) * size_of(step.outputs[0].dtype) + near_bytes) % cache_way <=
                2 * near_bytes;
  if (stages_ && machine().vector_bytes >= cache_line) spec_.unroll = 1;
  if (transposes_ || groups_rows) {
    spec_.row_group =
        static_cast<int>(std::min<int64_t>(rows_, transposes_ ? line_rows * (1 + stages_) : std::min(4, lanes)));
    Spec last = spec_;
    last.row_group = static_cast<int>(rows_ % spec_.row_group);
    // A lone row has no neighbours to be transposed with.
    for (auto& operand : last.operands)
      if (last.row_group == 1 && operand.lanes == Lanes::transposed) operand.lanes = Lanes::strided;
    if (last.row_group > 0) last_rows_kernel_ = loops_kernel(last);
  }
  kernel_ = loops_kernel(spec_);
  return row_axis;
}

void LoopsRoutine::choose_tasks(const ops::Step& step, int threads) {
  const int64_t vectors = element_count(step.extents) / columns_ * ceil_div(columns_, lanes_);
  const int64_t wanted = wanted_tasks(
      static_cast<double>(vectors) * (static_cast<double>(spec_.operands.size()) + step.formula.cost() / 3.0), threads);
  const int64_t row_groups = spec_.summed_outputs ? 1 : ceil_div(rows_, spec_.row_group);
  const int64_t blocks =
      spec_.along || spec_.fixed_vectors >= 0 ? 1 : std::max<int64_t>(columns_ / (spec_.unroll * spec_.lanes()), 1);
  if (transposes_ && spec_.bypasses_cache) {
    column_parts_ = blocks;  // Lines can be written anywhere, so a few inputs at a time are read from end to end.
  } else if (transposes_) {
    row_parts_ = ceil_div(rows_, transposed_tile * std::max<int64_t>(transposed_tile / columns_, 1));
    // Threads that shared a row would share some of the output's lines.
    if (wanted > 1 && outer_count_ == 1) row_parts_ = round_up(row_parts_, threads);
    column_parts_ =
        std::min(blocks, ceil_div(columns_, transposed_tile * std::max<int64_t>(transposed_tile / rows_, 1)));
    if (stages_) column_parts_ = std::min(blocks, ceil_div(columns_ * size_of(step.outputs[0].dtype), staged_bytes));
  }
  outer_parts_ = std::min(outer_count_, wanted);
  row_parts_ = std::clamp(ceil_div(wanted, outer_parts_ * column_parts_), std::min(row_parts_, row_groups), row_groups);
  column_parts_ = std::clamp(ceil_div(wanted, outer_parts_ * row_parts_), column_parts_, blocks);
  if (row_parts_ * column_parts_ > 1) outer_parts_ = outer_count_;
  tasks = outer_parts_ * row_parts_ * column_parts_;
  threaded = wanted > 1;
}

void LoopsRoutine::run_task(int64_t task, const Pointer* operands, Pointer scratch) const {
  int64_t arguments[max_arguments];
  std::memcpy(arguments, arguments_.data(), arguments_.size() * sizeof(int64_t));
  const int lanes = lanes_, block = spec_.unroll * lanes;
  Range outer{0, outer_count_}, rows{0, rows_}, columns{0, columns_};
  if (tasks > 1) {
    outer = part_of(outer_count_, outer_parts_, task / (row_parts_ * column_parts_));
    rows = part_of(ceil_div(rows_, spec_.row_group), row_parts_, task / column_parts_ % row_parts_);
    rows = {rows.first * spec_.row_group, std::min(rows.end * spec_.row_group, rows_)};
    columns = part_of(columns_ / block, column_parts_, task % column_parts_);
    columns = {columns.first * block, task % column_parts_ + 1 == column_parts_ ? columns_ : columns.end * block};
  }
  arguments[Spec::blocks] = columns.size() / block;
  arguments[Spec::single_vectors] =
      (columns.size() - arguments[Spec::blocks] * block) >> std::countr_zero<unsigned>(lanes);
  arguments[Spec::has_tail] = columns.end == columns_;
  arguments[Spec::stretches] = ceil_div(arguments[Spec::blocks], Spec::blocks_a_stretch);
  arguments[Spec::stash] = scratch;

  const int64_t groups = spec_.row_group == 1 ? rows.size() : rows.size() / spec_.row_group;
  // Where one group holds all the rows, the kernel's loop over groups can take the innermost outer axis.
  const bool repeats = transposes_ && rows_ == spec_.row_group && !outer_extents_.empty();
  Dims index = index_at(outer.first, outer_extents_);
  const uint64_t summed_operands = uint64_t{spec_.summed_outputs}
                                   << (outer_steps_.size() - spec_.formula.results.size());
  const auto call = [&](const Kernel& kernel, int64_t first_row, int64_t count) {
    const int64_t spacing = spreads_groups_ ? count : 1, advance = spreads_groups_ ? 1 : spec_.row_group;
    for (size_t i = 0; i < outer_steps_.size(); ++i) {
      int64_t* own = arguments + spec_.argument(i, 0);
      const int64_t row_step = arguments_[spec_.argument(i, Spec::row_step)];
      own[Spec::address] =
          operands[i] + offset_of(index, outer_steps_[i]) + first_row * row_step + columns.first * own[Spec::lane_step];
      own[Spec::row_step] = spacing * row_step;
      own[Spec::group_step] = repeats ? outer_steps_[i].back() : advance * row_step;
      if (first_row == 0 && summed_operands >> i & 1)
        std::memset(reinterpret_cast<void*>(own[Spec::address]), 0, columns_ * own[Spec::lane_step]);
    }
    arguments[Spec::rows] = stages_ ? 1 : count;
    if (stages_)
      return run_staged(kernel, arguments, count, std::min<int64_t>(spec_.row_group, rows_ - first_row),
                        columns.size());
    kernel(arguments);
  };
  for (int64_t position = outer.first; position < outer.end; ++position, next_index(index, outer_extents_)) {
    const int64_t count = repeats ? std::min(outer.end - position, outer_extents_.back() - index.back()) : groups;
    call(*kernel_, rows.first, count);
    if (repeats) position += count - 1, index.back() += count - 1;
    if (last_rows_kernel_ && rows.end == rows_) call(*last_rows_kernel_, rows.first + groups * spec_.row_group, 1);
  }
}

void LoopsRoutine::run_staged(const Kernel& kernel, int64_t* arguments, int64_t groups, int64_t rows,
                              int64_t columns) const {
  alignas(cache_line) std::byte stage[2 * vir::max_lanes * stage_pitch];
  const size_t inputs = outer_steps_.size() - 1;
  int64_t* output = arguments + spec_.argument(inputs, 0);
  auto* target = reinterpret_cast<std::byte*>(std::exchange(output[Spec::address], reinterpret_cast<Pointer>(stage)));
  const int64_t pitch = std::exchange(output[Spec::row_step], stage_pitch);
  for (int64_t group = 0; group < groups; ++group) {
    kernel(arguments);
    for (int64_t row = 0; row < rows; ++row, target += pitch)
      std::memcpy(target, stage + row * stage_pitch, columns * output[Spec::lane_step]);
    for (size_t i = 0; i < inputs; ++i)
      arguments[spec_.argument(i, Spec::address)] += arguments[spec_.argument(i, Spec::group_step)];
  }
}

std::string LoopsRoutine::plan() const {
  const std::string_view kind = transposes_           ? "transposing"
                                : spec_.along         ? "along"
                                : spec_.reduced_loops ? "across"
                                                      : "sweeping";
  return text("{} {} rows of {}, {} vectors at a time", kind, outer_count_ * rows_, columns_, spec_.unroll);
}

Copier copier(const Dims& extents, const ops::Access& from, const ops::Access& to, std::optional<int64_t> scale_stride,
              DType format) {
  ops::Step step{ops::Loops{}, extents, {}, {}, {from}, {to}};
  expr::Expr element = decode(step.formula.load(0, from.dtype), format);
  if (from.dtype != to.dtype) element = convert(element, to.dtype);
  if (scale_stride) {
    step.inputs.push_back(in_memory(f32, {*scale_stride, 0}));
    element = element * step.formula.load(1, f32);
  }
  step.formula.results = {element.id};
  return std::make_unique<const LoopsRoutine>(std::move(step), 1);
}

}  // namespace kiln::cpu

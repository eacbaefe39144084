#include "cpu/kernels/split.hpp"

#include "cpu/kernels/emit.hpp"
#include "cpu/machine.hpp"
#include "graph/split.hpp"

namespace kiln::cpu {
namespace {

using expr::Op;
using graph::Split;
using ops::Step;

std::optional<Split> choose_split(const Step& step) {
  if (!step.reduced() || !step.formula.has(Op::reduce)) return std::nullopt;
  const int swept = step.extents.size() - 1, axis = std::countr_zero(step.reduced());
  const int64_t length = element_count(without(step.extents, ~step.reduced())),
                rows = element_count(step.extents) / length;
  const int64_t run = step.extents[swept];
  const bool along = has_axis(step.reduced(), swept);
  const bool keeps_swept = along && axis < swept && run < 8 * machine().lanes() && length / run > 32 &&
                           !has_axis(step.reduced(), swept - 1) && !step.formula.has(Op::load_at);
  const int64_t inside = length / step.extents[axis] / (keeps_swept ? run : 1);
  int64_t wanted = 0;  // Elements of a row in each chunk.
  if (along && graph::is_combining(step)) return std::nullopt;
  if (along && !keeps_swept) {
    const bool too_long = length >= (rows < 16 ? 1 << 16 : 1 << 20), too_many_runs = length / run > 2048;
    if (!too_long && !too_many_runs) return std::nullopt;
    wanted = std::min<int64_t>(8192, 256 * run);
  } else {
    // Lanes walk down columns, which is quick only for as many rows as the hardware can prefetch at once.
    const int64_t row_bytes = run * (keeps_swept ? step.extents[swept - 1] : 1) * float_bytes;
    const bool one_pass = step.formula.results.size() == 1 && std::ranges::max(step.formula.reduction_depths()) == 1 &&
                          step.outputs[0].strides[axis] == 0;
    if (!keeps_swept && length <= (one_pass && length * row_bytes > machine().l2_bytes ? 32 : 512)) return std::nullopt;
    wanted = std::clamp<int64_t>((one_pass ? machine().l1_bytes * 3 / 4 : machine().l2_bytes / 8) / row_bytes,
                                 one_pass ? 16 : 32, 256);
  }
  const int64_t chunk = std::clamp<int64_t>(wanted / inside, 1, step.extents[axis]);
  if (chunk == step.extents[axis] && !keeps_swept) return std::nullopt;
  return Split{axis, chunk, keeps_swept};
}

/// Each chunk of rows adds into sums of its own, which stay in the cache, and a second step adds those up.
void add_with_summed_outputs(ops::Schedule& schedule, Step step) {
  simplify_axes(step);
  const int64_t rows = step.extents[0], columns = step.extents[1];
  const int64_t chunk = std::min(rows, std::clamp<int64_t>(round_up(rows / 16, 4), 16, 128)),
                chunks = ceil_div(rows, chunk);
  ops::Loops& nest = std::get<ops::Loops>(step.nest);
  Step total{.nest = ops::Loops{1}, .extents = {chunks, columns}, .nodes = step.nodes};
  for (int i = 0; i < std::ssize(step.outputs); ++i) {
    if (!has_axis(nest.summed_outputs, i)) continue;
    const ops::Access parts =
        schedule.temporary(step.formula.nodes[step.formula.results[i]].type, total.extents, {0, 1});
    const expr::Expr part = total.formula.load(operand_number(total.inputs, parts), parts.dtype);
    total.formula.results.push_back(reduce(expr::Reducer::sum, part).id);
    total.outputs.push_back(std::exchange(step.outputs[i], parts));
  }
  nest.reduced = 4;
  for (auto* accesses : {&step.inputs, &step.outputs})
    for (ops::Access& access : *accesses) {
      const bool is_part = std::ranges::count(total.inputs, access) > 0;
      access.strides = is_part ? Dims{columns, 0, 1} : joined({chunk * access.strides[0]}, access.strides);
    }
  step.extents = {rows / chunk, chunk, columns};
  schedule.add(step);
  if (rows % chunk) {
    step.extents = {1, rows % chunk, columns};
    for (auto* accesses : {&step.inputs, &step.outputs})
      for (ops::Access& access : *accesses) slice_access(access, 0, rows / chunk);
    schedule.add(std::move(step));
  }
  add_loops(schedule, std::move(total));
}

}  // namespace

bool can_sum_over_rows(Step step) {
  simplify_axes(step);
  return step.extents.size() == 2 && step.reduced() == 2 && !choose_split(step);
}

void add_loops(ops::Schedule& schedule, Step step) {
  if (step.as<ops::Loops>()->summed_outputs) return add_with_summed_outputs(schedule, std::move(step));
  if (step.reduced()) {
    Step simple = step;
    simplify_axes(simple);
    if (const std::optional<Split> split = choose_split(simple))
      return graph::split_reduction(schedule, simple, *split, [&](Step part) { add_loops(schedule, std::move(part)); });
  }
  schedule.add(std::move(step));
}

}  // namespace kiln::cpu

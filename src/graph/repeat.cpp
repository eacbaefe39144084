#include "graph/repeat.hpp"

#include <bit>

namespace kiln::graph {
namespace {

using Kind = ops::Buffer::Kind;

/// The body, with the alignment that its operands have at every turn.
ops::Schedule placed_body(const ops::Schedule& outer, const ops::Step& step) {
  ops::Schedule body = *step.as<ops::Repeat>()->body;
  for (ops::Buffer& buffer : body.buffers) {
    if (buffer.kind != Kind::input && buffer.kind != Kind::output) continue;
    const ops::Access& access = buffer.kind == Kind::input ? step.sources[buffer.port] : step.outputs[buffer.port];
    buffer.is_aligned = false;
    buffer.alignment = 1 << std::countr_zero<uint64_t>(outer.buffers[access.buffer].alignment |
                                                       (access.offset | access.strides[0]) * size_of(access.dtype));
  }
  return body;
}

}  // namespace

RepeatRoutine::RepeatRoutine(const ops::Schedule& outer, const ops::Step& step, const Target& target, int threads)
    : body(placed_body(outer, step), target, threads, step.as<ops::Repeat>()->network),
      turns_(step.extents[0]),
      inputs_(step.sources.size()),
      alternating_(step.as<ops::Repeat>()->alternating) {
  step.for_each_access(
      [&](const ops::Access& access) { strides_.push_back(access.strides[0] * size_of(access.dtype)); });
  scratch_bytes = round_up(ceil_div(body.workspace_bytes(), threads), cache_line);  // It takes all the threads' as one.
  for (size_t index = 0; index < body.steps().size(); ++index) threaded |= body.routine(index).threaded;
}

void RepeatRoutine::run(const int64_t* operands, const RunContext& context) const {
  Address addresses[max_operands];
  for (size_t i = 0; i < strides_.size(); ++i) addresses[i].offset = operands[i];
  for_each_step(addresses, [&](size_t step, Views inputs, Views outputs, int64_t turn) {
    body.run_step(step, inputs, outputs, context.scratch, context.executor, turn % 2 == 1);
  });
}

std::string RepeatRoutine::plan() const {
  std::string list;
  for (const StepInfo& step : body.explain())
    list += text("{}{} {} ({})", list.empty() ? "" : "; ", step.nest, step.problem, step.plan);
  return list;
}

void RepeatRoutine::describe(StepInfo& info) const {
  info.nest = "repeat";
  info.problem = text("{} turns of {} steps", turns_, body.steps().size());
  for (const StepInfo& step : body.explain()) {
    info.flops += step.flops * static_cast<double>(turns_);
    info.bytes += step.bytes;
  }
}

}  // namespace kiln::graph

#include "graph/repeat.hpp"

#include <algorithm>
#include <bit>

namespace kiln::graph {
namespace {

using Kind = ops::Buffer::Kind;

/// Whether one of the steps writes what the other uses.
bool conflict(const ops::Step& a, const ops::Step& b) {
  bool found = false;
  for (const auto& [writer, user] : {std::pair(&a, &b), std::pair(&b, &a)})
    for (const ops::Access& output : writer->outputs)
      user->for_each_access([&](const ops::Access& access) { found |= access.buffer == output.buffer; });
  return found;
}

ops::Step group_of(std::vector<ops::Step> members, const ops::Network& network) {
  const auto body = std::make_shared<ops::Schedule>();
  ops::Step group{ops::Repeat{body, &network}, {1}};
  const auto pass_on = [&](auto& accesses, auto& outer, Kind kind) {
    for (auto& access : accesses) {
      outer.push_back(access);
      access.buffer = body->add_buffer({.kind = kind, .port = static_cast<int>(outer.size()) - 1}, u8, {}).buffer;
      access.offset = 0;
    }
  };
  for (ops::Step& member : members) {
    pass_on(member.sources, group.sources, Kind::input);
    pass_on(member.outputs, group.outputs, Kind::output);
    group.nodes.push_back(member.nodes[0]);
  }
  body->steps = std::move(members);
  return group;
}

}  // namespace

void place_body(const ops::Schedule& outer, ops::Step& step) {
  std::shared_ptr<const ops::Schedule>& shared = std::get<ops::Repeat>(step.nest).body;
  const auto body = std::make_shared<ops::Schedule>(*shared);
  for (ops::Buffer& buffer : body->buffers) {
    if (buffer.kind != Kind::input && buffer.kind != Kind::output) continue;
    const ops::Access& access = buffer.kind == Kind::input ? step.sources[buffer.port] : step.outputs[buffer.port];
    buffer.is_aligned = false;
    buffer.alignment = 1 << std::countr_zero<uint64_t>(outer.buffers[access.buffer].alignment |
                                                       (access.offset | access.strides[0]) * size_of(access.dtype));
  }
  shared = body;
}

void group_loops(ops::Schedule& schedule, const ops::Network& network) {
  std::vector<ops::Step>& steps = schedule.steps;
  const auto is_loop = [](const ops::Step& step) {
    return step.as<ops::Repeat>() && step.sources.size() + step.outputs.size() <= max_operands / 2;
  };
  for (auto first = std::ranges::find_if(steps, is_loop); first != steps.end();) {
    auto second = std::find_if(first + 1, steps.end(), is_loop);
    if (second != steps.end() && std::none_of(first + 1, second + 1, std::bind_front(conflict, std::cref(*first)))) {
      *second = group_of({*first, *second}, network);
      const auto next = second - steps.begin();
      steps.erase(first);
      second = std::find_if(steps.begin() + next, steps.end(), is_loop);
    }
    first = second;
  }
}

bool is_group(const ops::Step& step) {
  const ops::Schedule& body = *step.as<ops::Repeat>()->body;
  const auto is_given = [&](const ops::Source& source) { return body.buffers[source.buffer].kind == Kind::input; };
  return step.extents[0] == 1 && std::ranges::all_of(body.steps, [&](const ops::Step& member) {
           return member.as<ops::Repeat>() && std::ranges::all_of(member.sources, is_given);
         });
}

RepeatRoutine::RepeatRoutine(const ops::Step& step, const Target& target, int threads)
    : body(*step.as<ops::Repeat>()->body, target, threads, step.as<ops::Repeat>()->network),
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

}  // namespace kiln::graph

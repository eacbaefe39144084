#include "cpu/kernels/lanes.hpp"

#include <map>

#include "base/errors.hpp"
#include "base/executor.hpp"
#include "cpu/machine.hpp"
#include "graph/describe.hpp"
#include "graph/repeat.hpp"

namespace kiln::cpu {
namespace {

using Kind = ops::Buffer::Kind;
using ops::Step;

const ops::Schedule& body_of(const Step& step) { return *step.as<ops::Repeat>()->body; }

class Lanes final : public TaskRoutine {
 public:
  Lanes(const Step& step, const std::vector<std::vector<Step>>& lanes, const graph::Target& target) {
    for (const std::vector<Step>& steps : lanes) {
      const auto body = std::make_shared<ops::Schedule>(body_of(step));
      body->steps = steps;
      Step lane = step;
      std::get<ops::Repeat>(lane.nest).body = body;
      scratch_bytes = std::max(scratch_bytes, loops_.emplace_back(lane, target, 1).scratch_bytes);
    }
    tasks = std::ssize(lanes);
    threaded = true;
  }

  void run_task(int64_t task, const Pointer* operands, Pointer scratch) const override {
    loops_[task].run(operands, {default_executor(), 1, reinterpret_cast<std::byte*>(scratch)});
  }
  std::string plan() const override { return text("{} lanes, the first: {}", tasks, loops_[0].plan()); }

 private:
  std::vector<graph::RepeatRoutine> loops_;
};

int64_t weights_bytes(const Step& loop) {
  int64_t bytes = 0;
  for (const Step& step : body_of(loop).steps)
    if (step.as<ops::Matmul>()) bytes += element_count(step.sources[1].shape) * size_of(step.sources[1].dtype);
  return bytes;
}

/// The size of the body's first axis, if each position on it depends only on itself at earlier turns; otherwise 0.
int64_t independent_rows(const Step& loop) {
  const ops::Schedule& body = body_of(loop);
  // A state comes in and goes out as two buffers of the body, but they are one outside.
  const auto identity_of = [&](int buffer) {
    const auto& [kind, port] = std::tie(body.buffers[buffer].kind, body.buffers[buffer].port);
    return kind == Kind::input    ? ~loop.sources[port].buffer
           : kind == Kind::output ? ~loop.outputs[port].buffer
                                  : buffer;
  };
  std::map<int, int64_t> pitches;  // Of the buffers that are written.
  for (const Step& step : body.steps)
    for (const ops::Access& output : step.outputs) pitches[identity_of(output.buffer)] = output.strides[0];

  bool fits = !body.steps.empty();
  for (const Step& step : body.steps) {
    const auto keeps_to_its_row = [&](const ops::Access& access, const Dims& shape) {
      if (access.buffer == ops::Access::no_buffer || !pitches.contains(identity_of(access.buffer))) return true;
      const Range reach = reach_of(replaced(shape, 1, 1), access.strides);
      return access.strides[0] == pitches[identity_of(access.buffer)] && access.offset + reach.first >= 0 &&
             access.offset + reach.end <= access.strides[0];
    };
    // Narrower products choose their instructions, and so their rounding, by the number of rows.
    const bool is_product = step.as<ops::Matmul>() && step.extents.size() == 2 && step.sources[1].packed &&
                            step.sources[0].dtype == f32 && step.sources[1].dtype == f32 &&
                            keeps_to_its_row(step.sources[0], step.sources[0].shape);
    const bool is_map = step.as<ops::Loops>() && !step.reduced() && !step.formula.has(expr::Op::load_at);
    if (!step.is_repeated || (!is_product && !is_map) || step.extents.empty()) return 0;
    fits &= step.extents[0] == body.steps[0].extents[0];
    for (const auto* accesses : {&step.inputs, &step.outputs})
      for (const ops::Access& access : *accesses) fits &= keeps_to_its_row(access, step.extents);
  }
  return fits ? body.steps[0].extents[0] : 0;
}

/// Each lane reads all the weights, so it needs more rows the further away they are. A single row sums in another
/// order.
int64_t row_lanes(const Step& loop, int threads) {
  const int64_t rows = independent_rows(loop), bytes = weights_bytes(loop);
  const int64_t least_rows = bytes <= machine().l2_bytes ? 2 : bytes <= 4 * machine().l2_bytes ? 12 : 48;
  const int64_t lanes = std::min<int64_t>(threads, rows / least_rows);
  return 2 * lanes <= threads && has_long_turns(loop) ? 1 : lanes;
}

std::vector<Step> on_rows(std::vector<Step> steps, Range rows) {
  for (Step& step : steps) {
    step.extents[0] = rows.size();
    for (auto* accesses : {&step.inputs, &step.outputs})
      for (ops::Access& access : *accesses) slice_access(access, 0, rows.first);
    if (step.sources.empty()) continue;
    step.sources[0].shape[0] = rows.size();
    slice_access(step.sources[0], 0, rows.first);
  }
  return steps;
}

bool is_cached(const Step& loop) { return weights_bytes(loop) <= machine().l2_bytes * 5 / 4; }

}  // namespace

bool has_long_turns(const Step& step) {
  // Handing a turn over and getting its results back takes some microseconds.
  constexpr double least_flops = 2e6;
  double flops = 0;
  for (const Step& inner : body_of(step).steps) flops += graph::describe(inner, *step.as<ops::Repeat>()->network).flops;
  return !is_cached(step) || flops > least_flops;
}

std::unique_ptr<TaskRoutine> make_lanes(const Step& step, const graph::Target& target, int threads) {
  const std::vector<Step>& steps = body_of(step).steps;
  std::vector<std::vector<Step>> lanes;
  if (graph::is_group(step)) {
    // Side by side, unless a member could keep more threads busy by itself, or needs their caches.
    for (const Step& loop : steps) {
      const int64_t own = has_long_turns(loop) ? threads : row_lanes(loop, threads);
      if (!is_cached(loop) || own > std::ssize(steps)) return nullptr;
      lanes.push_back({loop});
    }
  } else {
    const int64_t count = row_lanes(step, threads);
    for (int64_t lane = 0; lane < count; ++lane)
      lanes.push_back(on_rows(steps, part_of(steps[0].extents[0], count, lane)));
  }
  return lanes.size() < 2 ? nullptr : std::make_unique<Lanes>(step, lanes, target);
}

}  // namespace kiln::cpu

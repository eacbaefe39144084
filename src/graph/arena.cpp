#include "graph/arena.hpp"

#include <map>

namespace kiln::graph {
namespace {

using ops::Access;

/// The input whose memory the step's output can take.
int overwritable_input(const ops::Schedule& schedule, int index, const std::vector<int>& last_step) {
  const ops::Step& step = schedule.steps[index];
  const Access& output = step.outputs[0];
  const int64_t bytes = schedule.buffers[output.buffer].bytes;
  if (step.outputs.size() > 1 || bytes != element_count(step.extents) * size_of(output.dtype) ||
      step.formula.has(expr::Op::load_at))
    return Access::no_buffer;
  for (const Access& input : step.inputs) {
    if (input.buffer == Access::no_buffer || last_step[input.buffer] != index ||
        schedule.buffers[input.buffer].bytes != bytes)
      continue;
    int reads = 0;
    step.for_each_read([&](const Access& other) { reads += other.buffer == input.buffer; });
    const auto plain = [&](const Access& access) {
      return broadcast_strides(step.extents, access.strides, step.extents);
    };
    if (reads == 1 && input.dtype == output.dtype && input.offset == output.offset && plain(input) == plain(output))
      return input.buffer;
  }
  return Access::no_buffer;
}

}  // namespace

ArenaLayout lay_out_arena(const ops::Schedule& schedule, const std::vector<bool>& in_place, int64_t alignment) {
  constexpr int64_t unplaced = -1;
  const auto is_temporary = [&](const Access& access) {
    return access.buffer != Access::no_buffer && schedule.buffers[access.buffer].kind == ops::Buffer::Kind::temporary;
  };
  std::vector<int> last_step(schedule.buffers.size(), -1);
  for (int index = 0; index < std::ssize(schedule.steps); ++index)
    schedule.steps[index].for_each_access([&](const Access& access) {
      if (is_temporary(access)) last_step[access.buffer] = index;
    });

  // The lowest gap that fits keeps the arena small, and so mostly in cache.
  ArenaLayout layout{std::vector(schedule.buffers.size(), unplaced)};
  std::map<int64_t, int> live;
  const auto end_of = [&](int buffer) {
    return layout.offsets[buffer] + round_up(schedule.buffers[buffer].bytes + 1, alignment);
  };
  for (int index = 0; index < std::ssize(schedule.steps); ++index) {
    const ops::Step& step = schedule.steps[index];
    for (const Access& output : step.outputs) {
      if (!is_temporary(output) || layout.offsets[output.buffer] != unplaced) continue;
      int64_t& offset = layout.offsets[output.buffer] = 0;
      if (const int reused = in_place[index] ? overwritable_input(schedule, index, last_step) : Access::no_buffer;
          reused != Access::no_buffer) {
        offset = layout.offsets[reused];
      } else {
        for (auto next = live.begin(); next != live.end() && end_of(output.buffer) > next->first; ++next)
          offset = end_of(next->second);
      }
      live[offset] = output.buffer;
      layout.bytes = std::max(layout.bytes, end_of(output.buffer));
    }
    step.for_each_access([&](const Access& access) {
      if (!is_temporary(access) || last_step[access.buffer] != index) return;
      if (const auto found = live.find(layout.offsets[access.buffer]);
          found != live.end() && found->second == access.buffer)
        live.erase(found);
    });
  }
  return layout;
}

}  // namespace kiln::graph

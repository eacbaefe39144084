#include "ops/weights.hpp"

#include <algorithm>
#include <utility>

#include "base/cache.hpp"
#include "base/memory.hpp"

namespace kiln::ops {
namespace {

using Kind = Buffer::Kind;

bool touches(const Step& step, const std::vector<bool>& buffers) {
  bool found = false;
  step.for_each_access(
      [&](const Access& access) { found |= access.buffer != Access::no_buffer && buffers[access.buffer]; });
  return found;
}

/// The buffers that differ from run to run.
std::vector<bool> varying_buffers(const Schedule& schedule) {
  std::vector<bool> varies, before;
  for (const Buffer& buffer : schedule.buffers)
    varies.push_back(buffer.kind == Kind::input || buffer.kind == Kind::output);
  for (int buffer : schedule.weights) varies[buffer] = false;
  // A buffer may have several writers, and the last of them may be the one that makes it vary.
  while (varies != before) {
    before = varies;
    for (const Step& step : schedule.steps)
      if (touches(step, varies))
        for (const Access& output : step.outputs) varies[output.buffer] = true;
  }
  return varies;
}

void add_to_key(Key& key, const Schedule& schedule, const Step& step, std::vector<int>& seen) {
  key << static_cast<int64_t>(step.nest.index()) << step.extents << step.reduced();
  if (const Geometry* geometry = step.geometry())
    key << geometry->strides << geometry->dilations << geometry->pad_before;
  for (const expr::Node& node : step.formula.nodes)
    key << static_cast<int>(node.op) << static_cast<int>(node.type) << Dims(node.args.begin(), node.args.end())
        << static_cast<int64_t>(node.bits);
  step.for_each_access([&](const Access& access) {
    key << static_cast<int>(access.dtype) << access.offset << access.strides;
    if (access.buffer == Access::no_buffer) return;
    if (std::ranges::find(seen, access.buffer) == seen.end()) seen.push_back(access.buffer);
    key << std::ranges::find(seen, access.buffer) - seen.begin();
    const Buffer& buffer = schedule.buffers[access.buffer];
    key << buffer.tensor.view().offset;
    if (buffer.kind != Kind::constant) return;
    const Tensor dense = Tensor::copy_of(buffer.tensor);
    const std::string_view bytes(static_cast<const char*>(dense.data()), dense.size() * size_of(dense.dtype()));
    key << static_cast<int64_t>(std::hash<std::string_view>()(bytes));
  });
}

}  // namespace

bool follows_from_weights(const Schedule& schedule, const Access& access) {
  return !schedule.weights.empty() && !varying_buffers(schedule)[access.buffer];
}

PackingSteps separate_packing(Schedule& schedule) {
  if (schedule.weights.empty()) return {};
  const std::vector<bool> varies = varying_buffers(schedule);
  const auto is_packing = [&](const Step& step) { return !touches(step, varies); };
  const std::span<const Step> later(std::stable_partition(schedule.steps.begin(), schedule.steps.end(), is_packing),
                                    schedule.steps.end());
  PackingSteps packing{schedule.steps.size() - later.size()};
  const auto port = static_cast<int>(std::ranges::count(schedule.buffers, Kind::input, &Buffer::kind));
  for (const Step& step : later)
    step.for_each_read([&](const Access& access) {
      if (access.buffer == Access::no_buffer || varies[access.buffer]) return;
      Buffer& buffer = schedule.buffers[access.buffer];
      if (buffer.kind != Kind::temporary) return;
      const int64_t start = std::exchange(packing.bytes, packing.bytes + round_up(buffer.bytes + 1, cache_line));
      buffer = {.kind = Kind::input, .port = port, .tensor = {View{.offset = start}, nullptr}};
    });

  Key key;
  std::vector<int> seen;
  for (const Step& step : std::span(schedule.steps).first(packing.steps)) add_to_key(key, schedule, step, seen);
  packing.format = std::hash<std::string_view>()(key.bytes());
  return packing;
}

}  // namespace kiln::ops

#include "graph/relocation.hpp"

namespace kiln::graph {
namespace {

using ops::Access;
using ops::Step;

struct Use {
  Access* access;
  const Dims* shape;
  bool is_pinned;  ///< Its formula, or its body, may compute offsets from the strides that it has now.
};

/// An access to the copy's dense source, as an access to its target; if none of its axes runs over several of the
/// copy's.
std::optional<Access> moved(const Use& use, const Step& copy) {
  const Dims &sizes = copy.extents, &from = copy.inputs[0].strides, &to = copy.outputs[0].strides;
  Access result = copy.outputs[0];
  if (use.is_pinned || use.access->dtype != result.dtype || use.access->offset < 0) return std::nullopt;
  Dims last = index_at(use.access->offset, sizes);
  result.offset += offset_of(last, to);
  result.strides = Dims::filled(use.shape->size(), 0);
  for (int axis = 0; axis < use.shape->size(); ++axis) {
    const int64_t stride = use.access->strides[axis], size = (*use.shape)[axis];
    if (stride == 0 || size == 1) continue;
    const auto along = std::ranges::find_if(from, [&](int64_t step) { return step <= stride; }) - from.begin();
    if (stride < 0 || stride % from[along] != 0) return std::nullopt;
    if ((last[along] += stride / from[along] * (size - 1)) >= sizes[along]) return std::nullopt;
    result.strides[axis] = stride / from[along] * to[along];
  }
  return result;
}

/// The step with its axes simplified, if it copies all of a temporary and keeps its contiguous runs.
std::optional<Step> as_whole_copy(const ops::Schedule& schedule, const Step& step) {
  if (!step.as<ops::Loops>() || step.reduced() || step.formula.nodes.size() != 1 ||
      step.formula.nodes[0].op != expr::Op::load)
    return std::nullopt;
  const ops::Buffer& buffer = schedule.buffers[step.inputs[0].buffer];
  if (buffer.kind != ops::Buffer::Kind::temporary || buffer.is_kept || step.inputs[0].dtype != step.outputs[0].dtype ||
      buffer.bytes != element_count(step.extents) * size_of(step.inputs[0].dtype))
    return std::nullopt;
  Step copy = step;
  simplify_axes(copy);
  const bool keeps_runs =
      copy.inputs[0].strides == row_major_strides(copy.extents) && copy.outputs[0].strides.back() == 1;
  return keeps_runs ? std::optional(std::move(copy)) : std::nullopt;
}

}  // namespace

void relocate_copied_buffers(ops::Schedule& schedule) {
  std::vector<Step>& steps = schedule.steps;
  std::vector<std::vector<Use>> uses(schedule.buffers.size());
  for (Step& step : steps) {
    const bool repeats = step.as<ops::Repeat>();
    for (ops::Source& source : step.sources) uses[source.buffer].push_back({&source, &source.shape, repeats});
    for (size_t i = 0; i < step.outputs.size(); ++i)
      uses[step.outputs[i].buffer].push_back({&step.outputs[i], &step.output_shape(i), repeats});
    for (Access& input : step.inputs)
      if (input.buffer != Access::no_buffer)
        uses[input.buffer].push_back({&input, &step.extents, step.formula.has(expr::Op::load_at)});
  }

  // Backwards, so that a concat is in its final place before its parts move into it.
  for (size_t index = steps.size(); index-- > 0;) {
    const std::optional<Step> copy = as_whole_copy(schedule, steps[index]);
    if (!copy) continue;
    std::vector<Use>& affected = uses[copy->inputs[0].buffer];
    if (!std::ranges::all_of(affected, [&](const Use& use) { return moved(use, *copy).has_value(); })) continue;
    for (const Use& use : std::exchange(affected, {})) {
      *use.access = *moved(use, *copy);
      uses[use.access->buffer].push_back(use);
    }
  }
  const auto copies_onto_itself = [](const Step& step) {
    return step.as<ops::Loops>() && step.formula.nodes.size() == 1 && step.inputs.size() == 1 &&
           step.inputs[0].buffer == step.outputs[0].buffer && step.inputs[0].offset == step.outputs[0].offset;
  };
  std::erase_if(steps, copies_onto_itself);
}

}  // namespace kiln::graph

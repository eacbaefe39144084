#include "graph/fusion.hpp"

#include <algorithm>

namespace kiln::graph {
namespace {

using expr::Expr;
using ops::Access;
using ops::Step;

constexpr size_t max_epilogue_operands = 12;
constexpr int sibling_distance = 6;

bool has_epilogue(const Step& step) {
  return !step.sources.empty() && !step.formula.results.empty() && step.outputs.size() == 1;
}

void append_nodes(Step& step, const std::vector<int>& nodes) {
  for (int node : nodes)
    if (std::ranges::find(step.nodes, node) == step.nodes.end()) step.nodes.push_back(node);
}

/// A map's inputs and its output over other extents, if it reads each element that was `written` over those once,
/// through input `link`.
std::optional<std::vector<Access>> operands_over(const Dims& extents, const Access& written, const Step& map,
                                                 int link) {
  const Access& read = map.inputs[link];
  if (read.offset != written.offset || read.dtype != written.dtype || !is_dense(extents, written.strides) ||
      !is_dense(map.extents, read.strides) || element_count(map.extents) != element_count(extents))
    return std::nullopt;

  // Both walk the same memory, so listing each one's axes in its order turns the map's axes into the others.
  const Dims map_order = memory_order(map.extents, read.strides), order = memory_order(extents, written.strides);
  std::vector<Access> operands = map.inputs;
  operands.push_back(map.outputs[0]);
  for (Access& operand : operands) {
    const auto strides = reshaped_strides(permuted(map.extents, map_order), permuted(operand.strides, map_order),
                                          permuted(extents, order));
    if (!strides) return std::nullopt;
    operand.strides = permuted(*strides, inverse_order(order));
  }
  return operands;
}

/// The nest with the map as more epilogue, if the map reads each of its results once, through input `link`.
std::optional<Step> with_epilogue(const Step& nest, const Step& map, int link) {
  const Access& written = nest.outputs[0];
  const std::optional<std::vector<Access>> operands = operands_over(nest.extents, written, map, link);
  if (!operands) return std::nullopt;
  Step fused = nest;
  fused.outputs = {operands->back()};
  const Expr result = convert(fused.formula.at(nest.formula.results[0]), written.dtype);
  fused.formula.results = {import_formula(fused.formula, fused.inputs, map.formula, *operands,
                                          [&](int, const expr::Node& node) {
                                            return node.op == expr::Op::load && static_cast<int>(node.bits) == link
                                                       ? result
                                                       : Expr{};
                                          })[0]
                               .id};
  append_nodes(fused, map.nodes);
  return fused;
}

void add_result(Step& step, const Step& other) {
  for (const Expr result : import_formula(step.formula, step.inputs, other.formula, other.inputs))
    step.formula.results.push_back(result.id);
  step.outputs.insert(step.outputs.end(), other.outputs.begin(), other.outputs.end());
  append_nodes(step, other.nodes);
}

/// A reduction of rows with the results of `columns` too, if those are plain sums over all the other axes.
std::optional<Step> with_column_sums(Step rows, Step columns) {
  if ((rows.reduced() ^ columns.reduced()) != axes_between(0, rows.extents.size())) return std::nullopt;
  const std::vector<int> depths = columns.formula.reduction_depths();
  for (size_t i = 0; i < columns.outputs.size(); ++i) {
    int& result = columns.formula.results[i];
    const expr::Node& node = columns.formula.nodes[result];
    if (node.op != expr::Op::reduce || static_cast<expr::Reducer>(node.bits) != expr::Reducer::sum ||
        !is_float(node.type) || depths[result] > 1 ||
        replaced(columns.outputs[i].strides, columns.reduced(), 0) != columns.outputs[i].strides)
      return std::nullopt;
    result = node.args[0];
    std::get<ops::Loops>(rows.nest).summed_outputs |= 1U << (rows.outputs.size() + i);
  }
  add_result(rows, columns);
  return rows;
}

bool is_plain_map(const Step& map) {
  return map.as<ops::Loops>() && !map.formula.has(expr::Op::reduce) && !map.formula.has(expr::Op::load_at);
}

/// A step with a later map's result too, if that map reads the step's results only at their own places.
std::optional<Step> with_map(Step step, const Step& next) {
  if (!is_plain_map(next) || step.extents != next.extents || step.formula.width() != next.formula.width())
    return std::nullopt;
  const auto source_of = [&](const Access& input) {
    return std::ranges::find(step.outputs, input) - step.outputs.begin();
  };
  for (const Access& input : next.inputs)
    if (std::ranges::count(step.outputs, input.buffer, &Access::buffer) > 0 &&
        (source_of(input) == std::ssize(step.outputs) || !is_float(input.dtype)))
      return std::nullopt;
  const Expr result =
      import_formula(step.formula, step.inputs, next.formula, next.inputs, [&](int, const expr::Node& node) {
        if (node.op != expr::Op::load || source_of(next.inputs[node.bits]) == std::ssize(step.outputs)) return Expr{};
        const Access& input = next.inputs[node.bits];
        return convert(step.formula.at(step.formula.results[source_of(input)]), input.dtype);
      })[0];
  step.formula.results.push_back(result.id);
  step.outputs.push_back(next.outputs[0]);
  append_nodes(step, next.nodes);
  return step.inputs.size() + step.outputs.size() <= 2 * max_epilogue_operands ? std::optional(step) : std::nullopt;
}

/// The same for a reduction and a map of its values for each row, such as a norm's running statistics.
std::optional<Step> with_map_of_rows(const Step& step, Step map, int link) {
  constexpr int64_t least_length = 256;  // Rows are finished one at a time, which only long ones hide.
  const Dims rows = replaced(step.extents, step.reduced(), 1);
  const auto spread = [&](Access access) {
    access.strides = broadcast_strides(rows, access.strides, step.extents);
    return access;
  };
  const auto is_per_row = [&](const Access& output) {
    return replaced(output.strides, step.reduced(), 0) == output.strides;
  };
  const auto written = std::ranges::find(step.outputs, map.inputs[link].buffer, &Access::buffer);
  if (written == step.outputs.end() || element_count(step.extents) < least_length * element_count(rows))
    return std::nullopt;
  std::optional<std::vector<Access>> operands = operands_over(rows, *written, map, link);
  if (!operands) return std::nullopt;
  for (Access& operand : *operands) {
    operand = spread(operand);
    for (const Access& output : step.outputs)
      if (is_per_row(output) && spread(output) == operand) operand = output;
  }
  map.extents = step.extents;
  map.outputs = {operands->back()};
  map.inputs.assign(operands->begin(), operands->end() - 1);
  return with_map(step, map);
}

class Fuser {
 public:
  Fuser(ops::Schedule& schedule, const Target& target)
      : schedule_(schedule),
        steps_(schedule.steps),
        target_(target),
        uses_(schedule.buffers.size()),
        gone_(steps_.size()) {
    for (const Step& step : steps_) {
      step.for_each_read([&](const Access& access) {
        if (access.buffer != Access::no_buffer) ++uses_[access.buffer].reads;
      });
      for (const Access& output : step.outputs) ++uses_[output.buffer].writes;
    }
  }

  void run() {
    for (int index = 0; index < std::ssize(steps_); ++index) {
      int final_place = index;
      if (steps_[index].reduced())
        final_place = join_sibling(index);
      else if (steps_[index].as<ops::Loops>())
        final_place = absorb_into_reduction(index);
      if (final_place == index && steps_[index].as<ops::Loops>() && !steps_[index].reduced()) absorb_into_nest(index);
      for (const Access& output : steps_[final_place].outputs)
        uses_[output.buffer].writer = std::max(uses_[output.buffer].writer, final_place);
    }
    std::vector<Step> kept;
    kept.reserve(steps_.size());
    for (size_t index = 0; index < steps_.size(); ++index)
      if (!gone_[index]) kept.push_back(std::move(steps_[index]));
    steps_ = std::move(kept);
  }

 private:
  struct Use {
    int reads = 0, writes = 0;
    int writer = -1;  ///< The last so far.
  };

  int writer_of(const Access& access) const {
    return access.buffer == Access::no_buffer ? -1 : uses_[access.buffer].writer;
  }

  /// The map moves up into the last of the steps that it waits for. Returns where it ends up.
  int absorb_into_reduction(int index) {
    const Step& map = steps_[index];
    const auto link = std::ranges::max_element(map.inputs, {}, [&](const Access& input) { return writer_of(input); });
    const int writer = link == map.inputs.end() ? -1 : writer_of(*link);
    if (writer < 0 || !steps_[writer].reduced()) return index;
    std::optional<Step> fused = with_map_of_rows(steps_[writer], map, static_cast<int>(link - map.inputs.begin()));
    if (!fused) return index;
    steps_[writer] = std::move(*fused);
    gone_[index] = true;
    return writer;
  }

  /// The nest moves down to the map's place, where all of the map's other inputs are ready.
  void absorb_into_nest(int index) {
    const Step& map = steps_[index];
    for (const expr::Op op : {expr::Op::load_at, expr::Op::position, expr::Op::reduce})
      if (map.formula.has(op)) return;
    std::optional<Step> best;
    std::pair best_rank = {0, 0};
    for (int link = 0; link < std::ssize(map.inputs); ++link) {
      const int writer = writer_of(map.inputs[link]), buffer = map.inputs[link].buffer;
      // The widest result saves the most by never being stored.
      const std::pair rank = {size_of(map.inputs[link].dtype), writer};
      if (writer < 0 || rank <= best_rank || !has_epilogue(steps_[writer]) || uses_[buffer].reads != 1 ||
          uses_[buffer].writes != 1 || schedule_.buffers[buffer].kind != ops::Buffer::Kind::temporary ||
          schedule_.buffers[buffer].is_kept)
        continue;
      std::optional<Step> fused = with_epilogue(steps_[writer], map, link);
      if (!fused || fused->inputs.size() > max_epilogue_operands || !target_.can_fuse(steps_[writer], *fused)) continue;
      best = std::move(fused);
      best_rank = rank;
    }
    if (!best) return;
    gone_[best_rank.second] = true;
    steps_[index] = std::move(*best);
  }

  /// Moves a reduction up into a recent one over the same rows of the same tensor. Statistics, which a gradient asks
  /// for long after the norm, may also go up to where their tensor was written. Returns where it ends up.
  int join_sibling(int index) {
    const Step& step = steps_[index];
    int ready = -1;
    for (const Access& input : step.inputs) ready = std::max(ready, writer_of(input));
    if (step.formula.has(expr::Op::load_at)) return index;  // It must stay behind the check of its indices.
    const bool is_statistic = replaced(step.outputs[0].strides, step.reduced(), 0) == step.outputs[0].strides &&
                              schedule_.buffers[step.outputs[0].buffer].kind == ops::Buffer::Kind::temporary;
    for (int earlier = index - 1; earlier > ready; --earlier) {
      if (earlier < index - sibling_distance) {
        if (!is_statistic) break;
        earlier = std::min(earlier, ready + sibling_distance);
      }
      Step& sibling = steps_[earlier];
      const auto is_shared = [&](const Access& input) {
        return input.buffer != Access::no_buffer && std::ranges::find(sibling.inputs, input) != sibling.inputs.end();
      };
      if (gone_[earlier] || !sibling.reduced() || sibling.extents != step.extents ||
          sibling.formula.width() != step.formula.width() || std::ranges::none_of(step.inputs, is_shared) ||
          sibling.inputs.size() + sibling.outputs.size() + step.inputs.size() > 2 * max_epilogue_operands)
        continue;
      if (sibling.reduced() == step.reduced()) {
        add_result(sibling, step);
      } else {
        std::optional<Step> crossed = with_column_sums(sibling, step);
        if (!crossed || !target_.sums_over_rows(*crossed)) crossed = with_column_sums(step, sibling);
        if (!crossed || !target_.sums_over_rows(*crossed)) continue;
        sibling = std::move(*crossed);
      }
      gone_[index] = true;
      return earlier;
    }
    return index;
  }

  ops::Schedule& schedule_;
  std::vector<Step>& steps_;
  const Target& target_;
  std::vector<Use> uses_;
  std::vector<bool> gone_;
};

}  // namespace

void fuse_steps(ops::Schedule& schedule, const Target& target) { Fuser(schedule, target).run(); }

void join_maps(ops::Schedule& schedule) {
  std::vector<Step> steps;
  for (Step& step : schedule.steps) {
    std::optional<Step> joined = steps.empty() || !is_plain_map(steps.back()) || step.outputs.size() != 1
                                     ? std::nullopt
                                     : with_map(steps.back(), step);
    if (joined) steps.pop_back();
    steps.push_back(joined ? std::move(*joined) : std::move(step));
  }
  std::vector<bool> is_needed;
  for (const ops::Buffer& buffer : schedule.buffers) is_needed.push_back(buffer.kind != ops::Buffer::Kind::temporary);
  for (const Step& step : steps)
    step.for_each_read([&](const Access& access) {
      if (access.buffer != Access::no_buffer) is_needed[access.buffer] = true;
    });
  for (Step& step : steps)
    for (auto i = std::ssize(step.outputs) - 1; i >= 0 && step.outputs.size() > 1; --i) {
      if (is_needed[step.outputs[i].buffer] || !step.as<ops::Loops>() || step.reduced()) continue;
      step.outputs.erase(step.outputs.begin() + i);
      step.formula.results.erase(step.formula.results.begin() + i);
      prune(step);
    }
  schedule.steps = std::move(steps);
}

}  // namespace kiln::graph

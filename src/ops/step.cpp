#include "ops/step.hpp"

#include <algorithm>

#include "base/errors.hpp"

namespace kiln::ops {
namespace {

/// The operand that moves with the most elements: for a map its output, for a reduction its largest input.
const Access& main_operand(const Step& step) {
  const Access* main = &step.outputs.front();
  if (!step.reduced()) return *main;
  int64_t most = 0;
  for (const Access& input : step.inputs) {
    const int64_t count = distinct_bytes(input, step.extents) / size_of(input.dtype);
    if (count > most) most = count, main = &input;
  }
  return *main;
}

}  // namespace

void IndexCheck::check(int64_t index) const {
  require(index >= -size && index < size, "index {} is out of range for an axis of size {}", index, size);
}

int64_t distinct_bytes(const Access& access, const Dims& extents) {
  int64_t bytes = access.buffer == Access::no_buffer ? 0 : size_of(access.dtype);
  for (int axis = 0; axis < extents.size(); ++axis) bytes *= access.strides[axis] ? extents[axis] : 1;
  return bytes;
}

int operand_number(std::vector<Access>& operands, const Access& access) {
  const auto number = static_cast<size_t>(std::ranges::find(operands, access) - operands.begin());
  if (number == operands.size()) operands.push_back(access);
  return static_cast<int>(number);
}

std::vector<expr::Expr> import_formula(expr::Formula& into, std::vector<Access>& into_operands,
                                       const expr::Formula& formula, const std::vector<Access>& operands) {
  return import_formula(into, into_operands, formula, operands, [](int, const expr::Node&) { return expr::Expr{}; });
}

void prune(Step& step) {
  const std::vector<bool> needed = step.formula.needed_nodes();
  const auto loads = std::ranges::count_if(step.formula.nodes, &expr::Node::has_operand);
  if (std::ranges::count(needed, false) == 0 && loads == std::ssize(step.inputs) &&
      !step.formula.has(expr::Op::load_at))
    return;
  expr::Formula formula;
  std::vector<Access> inputs;
  for (expr::Expr result : import_formula(formula, inputs, step.formula, step.inputs))
    formula.results.push_back(result.id);
  step.formula = std::move(formula);
  step.inputs = std::move(inputs);
}

void simplify_axes(Step& step) {
  std::vector<Access*> accesses;
  for (Access& access : step.inputs) accesses.push_back(&access);
  for (Access& access : step.outputs) accesses.push_back(&access);

  Dims kept, extents;  // For each merged axis, its innermost part and its size.
  AxisSet reduced = 0;
  for (int64_t axis : memory_order(step.extents, main_operand(step).strides)) {
    const int64_t size = step.extents[axis];
    if (size == 1) continue;
    const auto continues = [&](const Access* access) {
      return access->strides[kept.back()] == access->strides[axis] * size;
    };
    if (!kept.empty() && has_axis(step.reduced(), axis) == has_axis(step.reduced(), kept.back()) &&
        std::ranges::all_of(accesses, continues)) {
      kept.back() = axis;
      extents.back() *= size;
      continue;
    }
    reduced |= AxisSet{has_axis(step.reduced(), axis)} << kept.size();
    kept.push_back(axis);
    extents.push_back(size);
  }
  for (Access* access : accesses) access->strides = kept.empty() ? Dims{0} : permuted(access->strides, kept);
  step.extents = kept.empty() ? Dims{1} : extents;
  std::get<Loops>(step.nest).reduced = reduced;
}

bool same_work(const Step& a, const Step& b) {
  const auto same_layout = [](const Access& x, const Access& y) {
    return x.dtype == y.dtype && x.strides == y.strides;
  };
  const auto same_source = [&](const Source& x, const Source& y) {
    return same_layout(x, y) && x.shape == y.shape && x.packed == y.packed && x.zero_point == y.zero_point;
  };
  return a.extents == b.extents && a.nest == b.nest && a.may_bypass_cache == b.may_bypass_cache &&
         a.alignments == b.alignments && std::ranges::equal(a.sources, b.sources, same_source) &&
         a.formula == b.formula && std::ranges::equal(a.inputs, b.inputs, same_layout) &&
         std::ranges::equal(a.outputs, b.outputs, same_layout);
}

}  // namespace kiln::ops

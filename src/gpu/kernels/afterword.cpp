#include "gpu/kernels/afterword.hpp"

#include <numeric>

#include "gpu/kernels/loops.hpp"
#include "gpu/source/memory.hpp"

namespace kiln::gpu {

using expr::Expr;

Expr Afterword::read_scratch(Routine& routine, DType dtype, const Dims& strides, std::optional<int64_t> start) {
  const int64_t first = start.value_or(routine.scratch_bytes),
                bytes = reach_of(step_.extents, strides).size() * size_of(dtype);
  const auto number = std::ssize(step_.inputs);  // Inputs come before any outputs that it has already.
  places_.emplace(places_.begin() + number, scratch_operand(owner_), first);
  routine.scratch_bytes = std::max(routine.scratch_bytes, round_up(first + bytes, widest_access));
  step_.alignments.insert(step_.alignments.begin() + number, static_cast<int>(std::gcd(first, widest_access)));
  step_.inputs.push_back({0, dtype, 0, strides});
  return step_.formula.load(static_cast<int>(number), dtype);
}

void Afterword::write(int number, const ops::Access& access, Expr value) {
  places_.emplace_back(number, 0);
  step_.alignments.push_back(owner_.alignments[number]);
  step_.outputs.push_back(access);
  step_.formula.results.push_back(value.id);
}

void Afterword::write_epilogue(Expr sum) {
  const size_t first_input = step_.inputs.size();
  int number = static_cast<int>(owner_.sources.size());
  for (ops::Access input : owner_.inputs) {
    input.strides.insert(0, 0);
    step_.inputs.push_back(input);
    step_.alignments.push_back(owner_.alignments[number]);
    places_.emplace_back(number++, 0);
  }
  const std::vector<Expr> results = step_.formula.import(owner_.formula, [&](int, expr::Node node) {
    if (node.op == expr::Op::load && node.bits == 0) return sum;
    if (node.has_operand()) node.bits += first_input;
    return step_.formula.add(node);
  });
  for (size_t i = 0; i < results.size(); ++i) {
    ops::Access output = owner_.outputs[i];
    output.strides.insert(0, 0);
    write(number++, output, results[i]);
  }
}

void Afterword::add_to(Routine& routine, const Driver& driver) {
  simplify_axes(step_);
  cheapest(loops_candidates(driver, step_)).write(routine);
  for (Parameter& parameter : routine.launches.back().parameters)
    if (parameter.kind == Parameter::Kind::memory || parameter.kind == Parameter::Kind::position)
      std::tie(parameter.operand, parameter.value) = places_[parameter.operand];
}

void add_sum_of_parts(Routine& routine, const Driver& driver, const ops::Step& step, int64_t parts, const Dims& order) {
  Afterword sum(step, parts);
  const Dims strides = joined({element_count(step.extents)}, dense_strides(step.extents, order));
  const Expr part = sum.read_scratch(routine, step.sum_type(), strides);
  sum.write_epilogue(parts > 1 ? reduce(expr::Reducer::sum, part) : part);
  sum.add_to(routine, driver);
}

}  // namespace kiln::gpu

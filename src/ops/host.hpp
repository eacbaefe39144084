// The formulas' interpreter: computes small tensors, such as shapes, with no generated code.
#pragma once

#include "ops/operator.hpp"

namespace kiln::ops {

/// Whether interpreting an operator would be quicker than generating code for it.
bool is_small(Arguments arguments, const TensorType& result);

/// Lowers an operator on arguments whose elements are all known.
Field lower_on_constants(Schedule& schedule, const Operator& op, Arguments arguments, const TensorType& result);

/// The row-major result, unless the operator needs a nest that the interpreter lacks.
std::optional<Tensor> evaluate_on_host(const Operator& op, Arguments arguments, const TensorType& result);

/// The nests that are plain C++ on any CPU.
void check_indices(const Step& step, const std::byte* indices);
void append(const Step& step, const std::byte* source, const std::byte* lengths, std::byte* target);
void scan(const Step& step, const std::byte* source, std::byte* target);
/// Writes one part of the result. The addresses are those of the sources and the output.
void scatter_part(const Step& step, std::span<std::byte* const, 4> operands, int64_t part = 0, int64_t parts = 1);

}  // namespace kiln::ops

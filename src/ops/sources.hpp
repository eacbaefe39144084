// Rewrites that any target may use on a nest whose sources it can't read as they are.
#pragma once

#include "ops/schedule.hpp"

namespace kiln::ops {

/// Replaces a source by a copy of another type, from which its zero point has been subtracted.
void convert_source(Schedule& schedule, Source& source, DType dtype);

/// Turns a product with a coding into a plain one, over temporaries of a float type. Its weights are not packed.
void dequantize_sources(Schedule& schedule, Step& step, DType dtype = f32);

/// Does that for source 0 alone, if it has scales.
void dequantize_rows(Schedule& schedule, Step& step, DType dtype = f32);

/// Replaces an epilogue's operand 0 by `meaning` of it, where it has the given type.
void reinterpret_sum(Step& step, DType type, const std::function<expr::Expr(expr::Expr)>& meaning);

/// (x - zero point) * scale, from x, the scale and any zero point, which is a number. The result has the scale's type.
expr::Expr dequantized(DType format, std::span<const expr::Expr> operands);

/// Applies a formula to a tensor and its parameters. These broadcast, but with a `group` each of their elements serves
/// that many along `axis`.
Field combine_in_groups(Schedule& schedule, std::span<Field* const> fields, int axis, int64_t group, DType dtype,
                        const Schedule::Combine& formula);

}  // namespace kiln::ops

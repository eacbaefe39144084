// oneDNN's algorithms as Kiln's operators. Primitives, post-ops and the graph interface share them.
#pragma once

#include <kiln/ops.hpp>

#include "layout.hpp"

namespace kiln::dnnl {

void check_activation(dnnl_alg_kind_t algorithm, float alpha, float beta);
void check_binary(dnnl_alg_kind_t algorithm);
/// Whether its backward pass is given the forward result, and not the source.
bool uses_result(dnnl_alg_kind_t algorithm);

Value activate(dnnl_alg_kind_t algorithm, const Value& x, float alpha, float beta);
Value activation_backward(dnnl_alg_kind_t algorithm, const Value& dy, const Value& data, float alpha, float beta);
/// Comparisons give 1 or 0. Only a selection has a condition.
Value binary(dnnl_alg_kind_t algorithm, const Value& a, const Value& b, const Value& condition = {});
/// It keeps the axes, of which there may be none.
Value reduction(dnnl_alg_kind_t algorithm, const Value& x, const Dims& axes, float p = 0, float epsilon = 0);

/// These take any type that the primitive does, and give floats or that type.
Value pooling(dnnl_alg_kind_t algorithm, const Value& x, const Dims& kernel, const Window& window);
Value resampling(dnnl_alg_kind_t algorithm, const Value& x, const Dims& shape);

/// Elements in the type that they are computed with: f64 as they are, and all others in f32.
Value widened(const Value& x);
/// Rounds to the nearest, and saturates integers.
Value converted(const Value& x, DType type);
/// The same as `widened` for quantized elements, in a form that lets products and pools read those themselves.
Value unscaled(const Value& x);
/// A list with an element for each channel, shaped to broadcast against an image of this rank.
Value along_channels(const Value& list, int rank);

}  // namespace kiln::dnnl

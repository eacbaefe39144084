// The gradients of convolution and attention, for callers that derive their own backward pass. `dy` is the gradient of
// the forward operator's result, and the other arguments are those that it had.
#pragma once

#include <kiln/ops.hpp>

namespace kiln {

/// Of `conv` by x, of which only the shape is read. For `conv_transpose`, that gradient is `conv(dy, weights)`.
KILN_API Value conv_data_gradient(const Value& dy, const Value& weights, const Value& x, const Window& window = {},
                                  int64_t groups = 1);
/// Of `conv` by its weights, [outputs, inputs / groups, kernel...]. For `conv_transpose`, swap dy and x.
/// The counts of channels must be static.
KILN_API Value conv_weights_gradient(const Value& dy, const Value& x, const Dims& kernel, const Window& window = {},
                                     int64_t groups = 1);

/// The logarithm of each softmax's denominator, as f32 [..., queries]; -infinity for a query that sees no key.
/// Beside an `attention` with the same arguments, it comes from the same pass.
KILN_API Value attention_log_sum_exp(const Value& q, const Value& k, const Value& v,
                                     const AttentionOptions& options = {});

struct AttentionGradients {
  Value q, k, v;
};
/// In linear memory. Each has the shape of its argument: grouped and broadcast heads are summed.
KILN_API AttentionGradients attention_gradients(const Value& q, const Value& k, const Value& v, const Value& output,
                                                const Value& log_sum_exp, const Value& dy,
                                                const AttentionOptions& options = {});

}  // namespace kiln

// What convolutions, inner products and matmuls share.
#pragma once

#include "builder.hpp"

namespace kiln::dnnl {

/// Whether the source and the weights are both s8 or u8, so that their sums are exact.
bool multiplies_bytes(const Builder& b);
/// The source or the weights as floats, in bf16 if the math mode allows that and it is quicker.
Value multiplicand(const Builder& b, const Value& x);
/// Both may be left out.
Value scaled_and_shifted(Value sums, const Value& scale, const Value& bias);
Value times(const Value& a, const Value& b);

/// The backward pass of `product`, for the data or for the weights and the bias, as the primitive's propagation says.
void add_product_backward(Builder& b, const std::function<Value(const Value& x, const Value& weights)>& product);

/// The arguments of these three kinds of pass. A bias is optional.
struct ProductArguments {
  explicit ProductArguments(dnnl_prop_kind_t propagation);
  Request request(dnnl_primitive_kind_t kind, const Layout* source, const Layout* filters, const Layout* shift,
                  const Layout* result, Parameters parameters = {}) const;

  dnnl_prop_kind_t propagation;
  int src = DNNL_ARG_SRC, weights = DNNL_ARG_WEIGHTS, bias = DNNL_ARG_BIAS, dst = DNNL_ARG_DST;
};

}  // namespace kiln::dnnl

// Eltwise, PReLU, binary, sum and reduction.
#include <kiln/training.hpp>

#include "builder.hpp"

using namespace kiln;
using namespace kiln::dnnl;

namespace {

/// The axes on which an operand is broadcast.
Dims broadcast_axes(const Dims& operand, const Dims& whole) {
  require(std::ranges::equal(operand, whole, [](int64_t a, int64_t b) { return a == b || a == 1; }),
          "{} does not broadcast to {}", operand, whole);
  Dims axes;
  for (int axis = 0; axis < whole.size(); ++axis)
    if (operand[axis] != whole[axis]) axes.push_back(axis);
  return axes;
}

Parameters activation_parameters(dnnl_alg_kind_t algorithm, float alpha, float beta) {
  return {{dnnl_query_alg_kind, algorithm}, {dnnl_query_alpha_f32, alpha}, {dnnl_query_beta_f32, beta}};
}

Value slope_of(Builder& b) {
  b.choose_like(DNNL_ARG_WEIGHTS, DNNL_ARG_SRC);
  broadcast_axes(b.dims(DNNL_ARG_WEIGHTS), b.dims(DNNL_ARG_SRC));
  return b.number(DNNL_ARG_WEIGHTS);
}

}  // namespace

dnnl_status_t dnnl_eltwise_forward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                         dnnl_prop_kind_t propagation, dnnl_alg_kind_t algorithm,
                                                         const Layout* src, const Layout* dst, float alpha, float beta,
                                                         const_dnnl_primitive_attr_t attr) {
  const Request request{dnnl_eltwise,
                        propagation,
                        {{DNNL_ARG_SRC, src}, {DNNL_ARG_DST, dst}},
                        activation_parameters(algorithm, alpha, beta)};
  return create(made, engine, attr, request, [&](Builder& b) {
    b.choose_like(DNNL_ARG_DST, DNNL_ARG_SRC);
    b.fold_channel_blocks();
    b.finish(activate(algorithm, widened(b.input(DNNL_ARG_SRC)), alpha, beta), binaries);
  });
}

dnnl_status_t dnnl_eltwise_backward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                          dnnl_alg_kind_t algorithm, const Layout* diff_src,
                                                          const Layout* diff_dst, const Layout* data, float alpha,
                                                          float beta, const_dnnl_primitive_desc_t,
                                                          const_dnnl_primitive_attr_t attr) {
  const int saved = uses_result(algorithm) ? DNNL_ARG_DST : DNNL_ARG_SRC;
  const Request request{dnnl_eltwise,
                        dnnl_backward_data,
                        {{saved, data}, {DNNL_ARG_DIFF_DST, diff_dst}, {DNNL_ARG_DIFF_SRC, diff_src}},
                        activation_parameters(algorithm, alpha, beta)};
  return create(made, engine, attr, request, [&](Builder& b) {
    b.choose_like(DNNL_ARG_DIFF_DST, saved), b.choose_like(DNNL_ARG_DIFF_SRC, saved);
    b.require_alike(saved, DNNL_ARG_DIFF_DST);
    b.fold_channel_blocks();
    b.output(DNNL_ARG_DIFF_SRC,
             activation_backward(algorithm, b.number(DNNL_ARG_DIFF_DST), b.number(saved), alpha, beta));
  });
}

dnnl_status_t dnnl_prelu_forward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                       dnnl_prop_kind_t propagation, const Layout* src,
                                                       const Layout* weights, const Layout* dst,
                                                       const_dnnl_primitive_attr_t attr) {
  const Request request{
      dnnl_prelu, propagation, {{DNNL_ARG_SRC, src}, {DNNL_ARG_WEIGHTS, weights}, {DNNL_ARG_DST, dst}}};
  return create(made, engine, attr, request, [](Builder& b) {
    b.choose_like(DNNL_ARG_DST, DNNL_ARG_SRC);
    const Value slope = slope_of(b);
    b.output(DNNL_ARG_DST, leaky_relu(b.number(DNNL_ARG_SRC), slope));
  });
}

dnnl_status_t dnnl_prelu_backward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                        const Layout* src, const Layout* weights,
                                                        const Layout* diff_src, const Layout* diff_weights,
                                                        const Layout* diff_dst, const_dnnl_primitive_desc_t,
                                                        const_dnnl_primitive_attr_t attr) {
  const Request request{dnnl_prelu,
                        dnnl_backward,
                        {{DNNL_ARG_SRC, src},
                         {DNNL_ARG_WEIGHTS, weights},
                         {DNNL_ARG_DIFF_DST, diff_dst},
                         {DNNL_ARG_DIFF_SRC, diff_src},
                         {DNNL_ARG_DIFF_WEIGHTS, diff_weights}}};
  return create(made, engine, attr, request, [](Builder& b) {
    const Value slope = slope_of(b), x = b.number(DNNL_ARG_SRC);
    b.choose_like(DNNL_ARG_DIFF_DST, DNNL_ARG_SRC), b.choose_like(DNNL_ARG_DIFF_SRC, DNNL_ARG_SRC);
    b.choose_like(DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_WEIGHTS);
    b.require_alike(DNNL_ARG_SRC, DNNL_ARG_DIFF_DST);
    const std::vector<Value> gradients = grad({leaky_relu(x, slope)}, {x, slope}, {b.number(DNNL_ARG_DIFF_DST)});
    b.output(DNNL_ARG_DIFF_SRC, gradients[0]), b.output(DNNL_ARG_DIFF_WEIGHTS, gradients[1]);
  });
}

dnnl_status_t dnnl_binary_primitive_desc_create_v2(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                   dnnl_alg_kind_t algorithm, const Layout* src0, const Layout* src1,
                                                   const Layout* src2, const Layout* dst,
                                                   const_dnnl_primitive_attr_t attr) {
  const bool selects = algorithm == dnnl_binary_select;
  const Request request{
      dnnl_binary,
      dnnl_prop_kind_undef,
      {{DNNL_ARG_SRC_0, src0}, {DNNL_ARG_SRC_1, src1}, {DNNL_ARG_SRC_2, selects ? src2 : nullptr}, {DNNL_ARG_DST, dst}},
      {{dnnl_query_alg_kind, algorithm}}};
  return create(made, engine, attr, request, [&](Builder& b) {
    for (int argument : {DNNL_ARG_SRC_0, DNNL_ARG_SRC_1, selects ? DNNL_ARG_SRC_2 : DNNL_ARG_DST, DNNL_ARG_DST}) {
      broadcast_axes(b.dims(argument), b.dims(DNNL_ARG_DST));
      if (argument != DNNL_ARG_SRC_0) b.choose_like(argument, DNNL_ARG_SRC_0);
    }
    b.fold_channel_blocks();
    const Value first = widened(b.dequantized(DNNL_ARG_SRC_0, 0)), second = widened(b.dequantized(DNNL_ARG_SRC_1, 0));
    b.finish(binary(algorithm, first, second, selects ? b.input(DNNL_ARG_SRC_2) : Value()),
             activations | binaries | sums);
  });
}

dnnl_status_t dnnl_binary_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                dnnl_alg_kind_t algorithm, const Layout* src0, const Layout* src1,
                                                const Layout* dst, const_dnnl_primitive_attr_t attr) {
  return dnnl_binary_primitive_desc_create_v2(made, engine, algorithm, src0, src1, nullptr, dst, attr);
}

dnnl_status_t dnnl_sum_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine, const Layout* dst,
                                             int n, const float* scales, const Layout* const* sources,
                                             const_dnnl_primitive_attr_t attr) {
  if (n <= 0 || !scales || !sources) return dnnl_invalid_arguments;
  return create(made, engine, attr,
                request_of_many(dnnl_sum, dst, n, sources, {{dnnl_query_factors, std::vector(scales, scales + n)}}),
                [&](Builder& b) {
                  const Layout& first = b.layout(DNNL_ARG_MULTIPLE_SRC);
                  if (!b.has(DNNL_ARG_DST)) b.declare(DNNL_ARG_DST, Layout::any(first.dims, first.type));
                  b.choose_like(DNNL_ARG_DST, DNNL_ARG_MULTIPLE_SRC);
                  b.fold_channel_blocks();
                  Value total;
                  for (int i = 0; i < n; ++i) {
                    b.require_alike(DNNL_ARG_MULTIPLE_SRC + i, DNNL_ARG_DST);
                    const Value term = b.number(DNNL_ARG_MULTIPLE_SRC + i) * scales[i];
                    total = total ? total + term : term;
                  }
                  b.output(DNNL_ARG_DST, total);
                });
}

dnnl_status_t dnnl_reduction_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                   dnnl_alg_kind_t algorithm, const Layout* src, const Layout* dst,
                                                   float p, float epsilon, const_dnnl_primitive_attr_t attr) {
  const Request request{dnnl_reduction,
                        dnnl_prop_kind_undef,
                        {{DNNL_ARG_SRC, src}, {DNNL_ARG_DST, dst}},
                        {{dnnl_query_alg_kind, algorithm}, {dnnl_query_p_f32, p}, {dnnl_query_epsilon_f32, epsilon}}};
  return create(made, engine, attr, request, [&](Builder& b) {
    const Dims axes = broadcast_axes(b.dims(DNNL_ARG_DST), b.dims(DNNL_ARG_SRC));
    require(!axes.empty(), "the source and the result are both {}, so nothing is reduced", b.dims(DNNL_ARG_DST));
    const Value x = b.number(DNNL_ARG_SRC);
    b.choose(DNNL_ARG_DST, src->order());
    b.finish(reduction(algorithm, x, axes, p, epsilon), activations | binaries | sums);
  });
}

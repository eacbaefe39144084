// Pooling, resampling and LRN.
#include <cmath>
#include <kiln/training.hpp>

#include "builder.hpp"

using namespace kiln;
using namespace kiln::dnnl;

namespace {

dnnl_alg_kind_t algorithm_of(const Builder& b) {
  return static_cast<dnnl_alg_kind_t>(b.primitive().parameter<int>(dnnl_query_alg_kind));
}

/// Checks and chooses the layouts of a pass from images to images, and gives the source's and the result's arguments.
std::pair<int, int> images_of(Builder& b) {
  const int src = b.is_forward() ? DNNL_ARG_SRC : DNNL_ARG_DIFF_SRC,
            dst = b.is_forward() ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST;
  const Dims from = b.dims(src), to = b.dims(dst);
  require(from.size() >= 3 && from.size() <= 5 && from.size() == to.size() && part_of(from, 0, 2) == part_of(to, 0, 2),
          "a source of {} and a result of {} are not images with the same channels", from, to);
  b.is_forward() ? b.choose_like(dst, src) : b.choose_like(src, dst);
  return {src, dst};
}

/// The backward pass of an operator that is linear in its source.
void add_linear_backward(Builder& b, const std::function<Value(const Value&)>& forward) {
  const Value x = b.placeholder(DNNL_ARG_DIFF_SRC), y = forward(x), dy = b.number(DNNL_ARG_DIFF_DST);
  require(y.shape() == dy.shape(), "the result is {}, but its gradient's descriptor says {}", y.shape(), dy.shape());
  b.output(DNNL_ARG_DIFF_SRC, grad({y}, {x}, {dy})[0]);
}

void add_pooling(Builder& b) {
  const auto [src, dst] = images_of(b);
  const dnnl_alg_kind_t algorithm = algorithm_of(b);
  const auto kernel = b.primitive().parameter<Dims>(dnnl_query_kernel);
  const Window window = b.window();
  // The workspace holds where each maximum was found.
  const bool has_workspace = algorithm == dnnl_pooling_max && b.primitive().propagation != dnnl_forward_inference;
  if (has_workspace) b.declare(DNNL_ARG_WORKSPACE, b.workspace_like(dst, dnnl_s32));
  b.fold_channel_blocks();
  if (b.layout(src).is_empty()) return b.is_forward() ? b.accept_post_ops(activations | binaries) : void();
  const auto pooled = [&](const Value& x) { return pooling(algorithm, x, kernel, window); };
  if (b.is_forward()) {
    const Value x = b.input(src);
    b.finish(pooled(x), activations | binaries);
    if (has_workspace)
      b.output(DNNL_ARG_WORKSPACE, cast(max_pool_indices(is_float(x.dtype()) ? x : widened(x), kernel, window), s32));
  } else if (has_workspace) {
    b.output(src, max_pool_backward(b.number(dst), b.placeholder(src), b.input(DNNL_ARG_WORKSPACE), kernel, window));
  } else {
    add_linear_backward(b, pooled);
  }
}

void add_resampling(Builder& b) {
  const auto [src, dst] = images_of(b);
  b.fold_channel_blocks();
  const auto resampled = [&, dst = dst](const Value& x) {
    return resampling(algorithm_of(b), x, joined(part_of(x.shape(), 0, 2), part_of(b.dims(dst), 2)));
  };
  b.is_forward() ? b.finish(resampled(b.input(src)), activations | binaries | sums) : add_linear_backward(b, resampled);
}

Parameters resampling_parameters(dnnl_alg_kind_t algorithm, const Layout* src, const Layout* dst) {
  std::vector<float> factors(DNNL_MAX_NDIMS);
  for (int axis = 2; src && dst && axis < std::min(src->rank(), dst->rank()); ++axis)
    factors[axis - 2] = static_cast<float>(static_cast<double>(dst->dims[axis]) / static_cast<double>(src->dims[axis]));
  return {{dnnl_query_alg_kind, algorithm}, {dnnl_query_factors, factors}};
}

Value local_response_norm(const Builder& b, const Value& x) {
  const Primitive& primitive = b.primitive();
  const auto size = primitive.parameter<int64_t>(dnnl_query_local_size_s64);
  const double alpha = primitive.parameter<float>(dnnl_query_alpha_f32),
               beta = primitive.parameter<float>(dnnl_query_beta_f32), k = primitive.parameter<float>(dnnl_query_k_f32);
  require(is_one_of(algorithm_of(b), dnnl_lrn_across_channels, dnnl_lrn_within_channel) && size > 0 && x.rank() >= 2,
          "{} of size {} on {}", algorithm_of(b), size, x.shape());
  // The window is centred, so an even size sums one element fewer than it divides by.
  const int64_t half = (size - 1) / 2, width = 2 * half + 1;
  const double share = static_cast<double>(width) / static_cast<double>(size);
  if (algorithm_of(b) == dnnl_lrn_across_channels)
    return reshape(lrn(x.rank() > 2 ? x : unsqueeze(x, {2}), width, alpha * share, beta, k), x.shape());
  const int axes = x.rank() - 2;
  const Dims margin = Dims::filled(axes, half);
  const Value mean = axes == 0 || element_count(x.shape()) == 0
                         ? square(x)
                         : average_pool(square(x), Dims::filled(axes, width), {{}, {}, margin, margin}, false, true);
  return x * pow(k + mean * (alpha * std::pow(share, axes)), -beta);
}

Parameters lrn_parameters(dnnl_alg_kind_t algorithm, int64_t size, float alpha, float beta, float k) {
  return {{dnnl_query_alg_kind, algorithm},
          {dnnl_query_local_size_s64, size},
          {dnnl_query_alpha_f32, alpha},
          {dnnl_query_beta_f32, beta},
          {dnnl_query_k_f32, k}};
}

}  // namespace

dnnl_status_t dnnl_pooling_forward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                         dnnl_prop_kind_t propagation, dnnl_alg_kind_t algorithm,
                                                         const Layout* src, const Layout* dst,
                                                         const dnnl_dims_t strides, const dnnl_dims_t kernel,
                                                         const dnnl_dims_t dilations, const dnnl_dims_t before,
                                                         const dnnl_dims_t after, const_dnnl_primitive_attr_t attr) {
  Request request{dnnl_pooling,
                  propagation,
                  {{DNNL_ARG_SRC, src}, {DNNL_ARG_DST, dst}},
                  window_parameters(algorithm, src, strides, dilations, before, after)};
  request.parameters.emplace_back(dnnl_query_kernel, spatial(kernel, src));
  return create(made, engine, attr, request, add_pooling);
}

dnnl_status_t dnnl_pooling_backward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                          dnnl_alg_kind_t algorithm, const Layout* diff_src,
                                                          const Layout* diff_dst, const dnnl_dims_t strides,
                                                          const dnnl_dims_t kernel, const dnnl_dims_t dilations,
                                                          const dnnl_dims_t before, const dnnl_dims_t after,
                                                          const_dnnl_primitive_desc_t forward,
                                                          const_dnnl_primitive_attr_t attr) {
  const Layout chosen = like_forward(diff_dst, forward);
  Request request{dnnl_pooling,
                  dnnl_backward_data,
                  {{DNNL_ARG_DIFF_SRC, diff_src}, {DNNL_ARG_DIFF_DST, &chosen}, workspace_of(forward)},
                  window_parameters(algorithm, diff_src, strides, dilations, before, after)};
  request.parameters.emplace_back(dnnl_query_kernel, spatial(kernel, diff_src));
  return create(made, engine, attr, request, add_pooling);
}

dnnl_status_t dnnl_resampling_forward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                            dnnl_prop_kind_t propagation, dnnl_alg_kind_t algorithm,
                                                            const float* factors, const Layout* src, const Layout* dst,
                                                            const_dnnl_primitive_attr_t attr) {
  Layout result = dst ? *dst : Layout();
  const dnnl_status_t status = guarded([&] {
    if (result.rank() > 0) return;
    Dims dims = at(src).dims;
    for (int axis = 2; axis < dims.size(); ++axis) {
      const float size = static_cast<float>(dims[axis]) * (&at(factors))[axis - 2];
      require(size >= 0 && size < 0x1p62, "a factor is {}", factors[axis - 2]);
      dims[axis] = static_cast<int64_t>(size);
    }
    result = Layout::any(dims, src->type);
  });
  if (status != dnnl_success) return status;
  return create(made, engine, attr,
                {dnnl_resampling,
                 propagation,
                 {{DNNL_ARG_SRC, src}, {DNNL_ARG_DST, &result}},
                 resampling_parameters(algorithm, src, &result)},
                add_resampling);
}

dnnl_status_t dnnl_resampling_backward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                             dnnl_alg_kind_t algorithm, const float*,
                                                             const Layout* diff_src, const Layout* diff_dst,
                                                             const_dnnl_primitive_desc_t forward,
                                                             const_dnnl_primitive_attr_t attr) {
  const Layout chosen = like_forward(diff_dst, forward);
  return create(made, engine, attr,
                {dnnl_resampling,
                 dnnl_backward_data,
                 {{DNNL_ARG_DIFF_SRC, diff_src}, {DNNL_ARG_DIFF_DST, &chosen}},
                 resampling_parameters(algorithm, diff_src, diff_dst)},
                add_resampling);
}

dnnl_status_t dnnl_lrn_forward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                     dnnl_prop_kind_t propagation, dnnl_alg_kind_t algorithm,
                                                     const Layout* src, const Layout* dst, dnnl_dim_t size, float alpha,
                                                     float beta, float k, const_dnnl_primitive_attr_t attr) {
  const Request request{dnnl_lrn,
                        propagation,
                        {{DNNL_ARG_SRC, src}, {DNNL_ARG_DST, dst}},
                        lrn_parameters(algorithm, size, alpha, beta, k)};
  return create(made, engine, attr, request, [](Builder& b) {
    b.choose_like(DNNL_ARG_DST, DNNL_ARG_SRC);
    b.output(DNNL_ARG_DST, local_response_norm(b, widened(b.input(DNNL_ARG_SRC))));
  });
}

dnnl_status_t dnnl_lrn_backward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                      dnnl_alg_kind_t algorithm, const Layout* diff_src,
                                                      const Layout* diff_dst, const Layout* src, dnnl_dim_t size,
                                                      float alpha, float beta, float k, const_dnnl_primitive_desc_t,
                                                      const_dnnl_primitive_attr_t attr) {
  const Request request{dnnl_lrn,
                        dnnl_backward_data,
                        {{DNNL_ARG_SRC, src}, {DNNL_ARG_DIFF_DST, diff_dst}, {DNNL_ARG_DIFF_SRC, diff_src}},
                        lrn_parameters(algorithm, size, alpha, beta, k)};
  return create(made, engine, attr, request, [](Builder& b) {
    b.choose_like(DNNL_ARG_DIFF_DST, DNNL_ARG_SRC), b.choose_like(DNNL_ARG_DIFF_SRC, DNNL_ARG_SRC);
    b.require_alike(DNNL_ARG_SRC, DNNL_ARG_DIFF_DST);
    const Value x = b.number(DNNL_ARG_SRC);
    b.output(DNNL_ARG_DIFF_SRC, grad({local_response_norm(b, x)}, {x}, {b.number(DNNL_ARG_DIFF_DST)})[0]);
  });
}

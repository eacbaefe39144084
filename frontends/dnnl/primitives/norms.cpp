// The three normalizations, and softmax.
#include <kiln/training.hpp>

#include "builder.hpp"

using namespace kiln;
using namespace kiln::dnnl;

namespace {

/// One scale for the source and one for the result are taken where either is quantized.
std::optional<int> scales_if_quantized(const Builder& b) {
  return std::min(bits_of(b.type(DNNL_ARG_SRC)), bits_of(b.type(DNNL_ARG_DST))) <= 8 ? std::optional(0) : std::nullopt;
}

/// A batch, group or layer normalization, forward or backward.
class Norm {
 public:
  Norm(Builder& b, dnnl_data_type_t scale_type, dnnl_data_type_t gradient_type)
      : b_(b),
        kind_(b.primitive().kind),
        flags_(b.primitive().parameter<int>(dnnl_query_flags)),
        epsilon_(b.primitive().parameter<float>(dnnl_query_epsilon_f32)),
        groups_(b.primitive().parameter<int64_t>(dnnl_query_group_size_s64)),
        x_(widened(
            b.dequantized(DNNL_ARG_SRC, is_layer() || is_byte(b.type(DNNL_ARG_SRC)) ? scale_axes() : std::nullopt))),
        shape_(x_.shape()) {
    const int known = dnnl_use_global_stats | dnnl_use_scale | dnnl_use_shift |
                      (is_layer()   ? dnnl_rms_norm
                       : is_batch() ? dnnl_fuse_norm_relu | dnnl_fuse_norm_add_relu
                                    : 0);
    require(!(flags_ & ~known) && shape_.size() >= 2, "the flags {:#x} with a source of {}", flags_, shape_);
    require(is_layer() || is_batch() || (groups_ > 0 && shape_[1] % groups_ == 0), "{} has no {} groups of channels",
            shape_, groups_);
    const Dims channels = {is_layer() ? shape_.back() : shape_[1]};
    const Dims statistics = is_layer()   ? part_of(shape_, 0, shape_.size() - 1)
                            : is_batch() ? channels
                                         : Dims{shape_[0], groups_};
    if (!b.has(DNNL_ARG_MEAN)) b.declare(DNNL_ARG_MEAN, Layout::any(statistics, dnnl_f32));
    require(b.dims(DNNL_ARG_MEAN) == statistics, "the statistics are {}, expected {}", b.dims(DNNL_ARG_MEAN),
            statistics);
    Dims order = is_layer() ? b.layout(DNNL_ARG_SRC).order() : Dims();
    if (is_layer()) order.erase(static_cast<int>(inverse(order).back()));
    b.choose(DNNL_ARG_MEAN, order);
    const bool has_statistics = has(dnnl_use_global_stats) || b.primitive().propagation != dnnl_forward_inference;
    const Layout layout = has_statistics ? b.layout(DNNL_ARG_MEAN) : Layout();
    for (int argument : {DNNL_ARG_MEAN, DNNL_ARG_VARIANCE}) b.declare(argument, layout);
    const auto affine = [&](dnnl_data_type_t type) {
      return has(dnnl_use_scale | dnnl_use_shift) ? Layout::dense(channels, type) : Layout();
    };
    for (int argument : {DNNL_ARG_SCALE, DNNL_ARG_SHIFT}) b.declare(argument, affine(scale_type));
    if (!b.is_forward())
      for (int argument : {DNNL_ARG_DIFF_SCALE, DNNL_ARG_DIFF_SHIFT}) b.declare(argument, affine(gradient_type));
    for (int argument : {DNNL_ARG_DST, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_SRC}) b.choose_like(argument, DNNL_ARG_SRC);
    if (has(dnnl_fuse_norm_relu | dnnl_fuse_norm_add_relu) && b.primitive().propagation != dnnl_forward_inference)
      b.declare(DNNL_ARG_WORKSPACE, b.workspace_like(DNNL_ARG_SRC, dnnl_u8));
    if (has(dnnl_use_scale)) scale_ = cast(b.input(DNNL_ARG_SCALE), x_.dtype());
  }

  void add_forward() {
    const Value shift = has(dnnl_use_shift) ? cast(b_.input(DNNL_ARG_SHIFT), x_.dtype()) : Value();
    Value y;
    if (has(dnnl_use_global_stats)) {
      y = centred() * times_scale(spread_statistic(inverse_deviation()));
    } else {
      const NormResult result = is_batch()           ? batch_norm_training(x_, scale_, shift, epsilon_)
                                : !is_layer()        ? group_norm_training(x_, groups_, scale_, shift, epsilon_)
                                : has(dnnl_rms_norm) ? rms_norm_training(x_, scale_, epsilon_)
                                                     : layer_norm_training(x_, scale_, shift, epsilon_);
      y = result.output;
      if (b_.is_training() && result.mean) b_.output(DNNL_ARG_MEAN, result.mean);
      if (b_.is_training()) b_.output(DNNL_ARG_VARIANCE, result.variance);
    }
    if (shift && has(dnnl_use_global_stats | dnnl_rms_norm)) y = y + spread_channels(shift);
    if (has(dnnl_fuse_norm_add_relu)) {
      b_.declare(DNNL_ARG_SRC_1, b_.layout(DNNL_ARG_DST));
      y = y + b_.number(DNNL_ARG_SRC_1);
    }
    if (has(dnnl_fuse_norm_relu | dnnl_fuse_norm_add_relu)) y = relu(y);
    b_.finish(y, is_batch() ? activations : activations | binaries, scale_axes());
    if (b_.has(DNNL_ARG_WORKSPACE)) b_.output(DNNL_ARG_WORKSPACE, cast(greater(y, 0), u8));
  }

  void add_backward() {
    b_.require_alike(DNNL_ARG_SRC, DNNL_ARG_DIFF_DST);
    Value dy = b_.number(DNNL_ARG_DIFF_DST);
    if (b_.has(DNNL_ARG_WORKSPACE)) dy = where(cast(b_.input(DNNL_ARG_WORKSPACE), boolean), dy, 0);
    if (has(dnnl_fuse_norm_add_relu)) {
      b_.declare(DNNL_ARG_DIFF_SRC_1, b_.layout(DNNL_ARG_DIFF_DST));
      b_.output(DNNL_ARG_DIFF_SRC_1, dy);
    }
    const Value inverse = inverse_deviation(), mean = has(dnnl_rms_norm) ? Value() : b_.number(DNNL_ARG_MEAN);
    NormGradients gradients = is_batch()
                                  ? batch_norm_backward(dy, x_, mean, inverse, scale_, has(dnnl_use_global_stats))
                              : !is_layer() ? group_norm_backward(dy, x_, groups_, mean, inverse, scale_)
                              : mean        ? layer_norm_backward(dy, x_, mean, inverse, scale_)
                                            : rms_norm_backward(dy, x_, inverse, scale_);
    if (has(dnnl_use_global_stats) && !is_batch()) gradients.x = dy * times_scale(spread_statistic(inverse));
    b_.output(DNNL_ARG_DIFF_SRC, gradients.x);
    if (b_.primitive().propagation != dnnl_backward) return;
    if (has(dnnl_use_scale)) b_.output(DNNL_ARG_DIFF_SCALE, gradients.scale);
    if (has(dnnl_use_shift))
      b_.output(DNNL_ARG_DIFF_SHIFT, mean ? gradients.shift : reduce_sum(dy, row_major(dy.rank() - 1)));
  }

 private:
  bool has(int flags) const { return flags_ & flags; }
  bool is_batch() const { return kind_ == dnnl_batch_normalization; }
  bool is_layer() const { return kind_ == dnnl_layer_normalization; }
  std::optional<int> scale_axes() const {
    return b_.is_forward() && !is_batch() ? scales_if_quantized(b_) : std::nullopt;
  }

  Value spread_channels(const Value& list) const { return is_layer() ? list : along_channels(list, shape_.size()); }
  Value spread_statistic(const Value& statistic) const {
    if (is_layer()) return unsqueeze(statistic, {-1});
    if (is_batch()) return spread_channels(statistic);
    return spread(reshape(statistic, joined(statistic.shape(), Dims::filled(shape_.size() - 2, 1))), shape_);
  }
  Value times_scale(const Value& value) const { return scale_ ? value * spread_channels(scale_) : value; }
  Value inverse_deviation() const { return rsqrt(cast(b_.input(DNNL_ARG_VARIANCE), x_.dtype()) + epsilon_); }
  Value centred() const {
    return has(dnnl_rms_norm) ? x_ : x_ - spread_statistic(cast(b_.input(DNNL_ARG_MEAN), x_.dtype()));
  }

  Builder& b_;
  const dnnl_primitive_kind_t kind_;
  const int flags_;
  const float epsilon_;
  const int64_t groups_;
  const Value x_;
  const Dims shape_;
  Value scale_;
};

dnnl_status_t create_norm(dnnl_primitive_desc_t* made, dnnl_engine_t engine, const_dnnl_primitive_attr_t attr,
                          Request request, float epsilon, unsigned flags, dnnl_data_type_t scale_type = dnnl_f32,
                          dnnl_data_type_t gradient_type = dnnl_f32) {
  request.parameters.insert(request.parameters.end(), {{dnnl_query_epsilon_f32, epsilon},
                                                       {dnnl_query_flags, static_cast<int>(flags)},
                                                       {dnnl_query_undef, Dims{scale_type, gradient_type}}});
  return create(made, engine, attr, request, [&](Builder& b) {
    Norm norm(b, scale_type, gradient_type);
    b.is_forward() ? norm.add_forward() : norm.add_backward();
  });
}

void check_softmax(dnnl_alg_kind_t algorithm, int axis) {
  require(is_one_of(algorithm, dnnl_softmax_accurate, dnnl_softmax_log) && axis >= 0, "{} along axis {} is no softmax",
          algorithm, axis);
}

}  // namespace

dnnl_status_t dnnl_batch_normalization_forward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                                     dnnl_prop_kind_t propagation, const Layout* src,
                                                                     const Layout* dst, float epsilon, unsigned flags,
                                                                     const_dnnl_primitive_attr_t attr) {
  return create_norm(made, engine, attr,
                     {dnnl_batch_normalization, propagation, {{DNNL_ARG_SRC, src}, {DNNL_ARG_DST, dst}}}, epsilon,
                     flags);
}

dnnl_status_t dnnl_batch_normalization_backward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                                      dnnl_prop_kind_t propagation,
                                                                      const Layout* diff_src, const Layout* diff_dst,
                                                                      const Layout* src, float epsilon, unsigned flags,
                                                                      const_dnnl_primitive_desc_t forward,
                                                                      const_dnnl_primitive_attr_t attr) {
  return create_norm(made, engine, attr,
                     {dnnl_batch_normalization,
                      propagation,
                      {{DNNL_ARG_SRC, src},
                       {DNNL_ARG_DIFF_DST, diff_dst},
                       {DNNL_ARG_DIFF_SRC, diff_src},
                       workspace_of(flags & (dnnl_fuse_norm_relu | dnnl_fuse_norm_add_relu) ? forward : nullptr)}},
                     epsilon, flags);
}

dnnl_status_t dnnl_group_normalization_forward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                                     dnnl_prop_kind_t propagation, const Layout* src,
                                                                     const Layout* dst, dnnl_dim_t groups,
                                                                     float epsilon, unsigned flags,
                                                                     const_dnnl_primitive_attr_t attr) {
  return create_norm(made, engine, attr,
                     {dnnl_group_normalization,
                      propagation,
                      {{DNNL_ARG_SRC, src}, {DNNL_ARG_DST, dst}},
                      {{dnnl_query_group_size_s64, groups}}},
                     epsilon, flags);
}

dnnl_status_t dnnl_group_normalization_backward_primitive_desc_create(
    dnnl_primitive_desc_t* made, dnnl_engine_t engine, dnnl_prop_kind_t propagation, const Layout* diff_src,
    const Layout* diff_dst, const Layout* src, dnnl_dim_t groups, float epsilon, unsigned flags,
    const_dnnl_primitive_desc_t, const_dnnl_primitive_attr_t attr) {
  return create_norm(made, engine, attr,
                     {dnnl_group_normalization,
                      propagation,
                      {{DNNL_ARG_SRC, src}, {DNNL_ARG_DIFF_DST, diff_dst}, {DNNL_ARG_DIFF_SRC, diff_src}},
                      {{dnnl_query_group_size_s64, groups}}},
                     epsilon, flags);
}

dnnl_status_t dnnl_layer_normalization_forward_primitive_desc_create_v2(
    dnnl_primitive_desc_t* made, dnnl_engine_t engine, dnnl_prop_kind_t propagation, const Layout* src,
    const Layout* dst, const Layout* statistics, dnnl_data_type_t scale_type, float epsilon, unsigned flags,
    const_dnnl_primitive_attr_t attr) {
  return create_norm(
      made, engine, attr,
      {dnnl_layer_normalization, propagation, {{DNNL_ARG_SRC, src}, {DNNL_ARG_DST, dst}, {DNNL_ARG_MEAN, statistics}}},
      epsilon, flags, scale_type ? scale_type : dnnl_f32);
}

dnnl_status_t dnnl_layer_normalization_forward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                                     dnnl_prop_kind_t propagation, const Layout* src,
                                                                     const Layout* dst, const Layout* statistics,
                                                                     float epsilon, unsigned flags,
                                                                     const_dnnl_primitive_attr_t attr) {
  return dnnl_layer_normalization_forward_primitive_desc_create_v2(made, engine, propagation, src, dst, statistics,
                                                                   dnnl_f32, epsilon, flags, attr);
}

dnnl_status_t dnnl_layer_normalization_backward_primitive_desc_create_v2(
    dnnl_primitive_desc_t* made, dnnl_engine_t engine, dnnl_prop_kind_t propagation, const Layout* diff_src,
    const Layout* diff_dst, const Layout* src, const Layout* statistics, dnnl_data_type_t gradient_type,
    dnnl_data_type_t scale_type, float epsilon, unsigned flags, const_dnnl_primitive_desc_t,
    const_dnnl_primitive_attr_t attr) {
  return create_norm(made, engine, attr,
                     {dnnl_layer_normalization,
                      propagation,
                      {{DNNL_ARG_SRC, src},
                       {DNNL_ARG_DIFF_DST, diff_dst},
                       {DNNL_ARG_DIFF_SRC, diff_src},
                       {DNNL_ARG_MEAN, statistics}}},
                     epsilon, flags, scale_type ? scale_type : dnnl_f32, gradient_type ? gradient_type : dnnl_f32);
}

dnnl_status_t dnnl_layer_normalization_backward_primitive_desc_create(
    dnnl_primitive_desc_t* made, dnnl_engine_t engine, dnnl_prop_kind_t propagation, const Layout* diff_src,
    const Layout* diff_dst, const Layout* src, const Layout* statistics, float epsilon, unsigned flags,
    const_dnnl_primitive_desc_t forward, const_dnnl_primitive_attr_t attr) {
  return dnnl_layer_normalization_backward_primitive_desc_create_v2(made, engine, propagation, diff_src, diff_dst, src,
                                                                    statistics, dnnl_f32, dnnl_f32, epsilon, flags,
                                                                    forward, attr);
}

dnnl_status_t dnnl_softmax_forward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                         dnnl_prop_kind_t propagation, dnnl_alg_kind_t algorithm,
                                                         const Layout* src, const Layout* dst, int axis,
                                                         const_dnnl_primitive_attr_t attr) {
  const Request request{dnnl_softmax,
                        propagation,
                        {{DNNL_ARG_SRC, src}, {DNNL_ARG_DST, dst}},
                        {{dnnl_query_alg_kind, algorithm}, {dnnl_query_axis_s32, axis}}};
  return create(made, engine, attr, request, [&](Builder& b) {
    check_softmax(algorithm, axis);
    b.choose_like(DNNL_ARG_DST, DNNL_ARG_SRC);
    const Value x = b.number(DNNL_ARG_SRC), y = algorithm == dnnl_softmax_log ? log_softmax(x, axis) : softmax(x, axis);
    // oneDNN applies the source's scale to the result.
    const Value scale = scales_if_quantized(b) ? b.factors(DNNL_ARG_ATTR_SCALES, DNNL_ARG_SRC) : Value();
    b.finish(scale ? y * scale : y, activations | binaries, scales_if_quantized(b));
  });
}

dnnl_status_t dnnl_softmax_backward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                          dnnl_alg_kind_t algorithm, const Layout* diff_src,
                                                          const Layout* diff_dst, const Layout* dst, int axis,
                                                          const_dnnl_primitive_desc_t,
                                                          const_dnnl_primitive_attr_t attr) {
  const Request request{dnnl_softmax,
                        dnnl_backward_data,
                        {{DNNL_ARG_DST, dst}, {DNNL_ARG_DIFF_DST, diff_dst}, {DNNL_ARG_DIFF_SRC, diff_src}},
                        {{dnnl_query_alg_kind, algorithm}, {dnnl_query_axis_s32, axis}}};
  return create(made, engine, attr, request, [&](Builder& b) {
    check_softmax(algorithm, axis);
    b.choose_like(DNNL_ARG_DIFF_DST, DNNL_ARG_DST), b.choose_like(DNNL_ARG_DIFF_SRC, DNNL_ARG_DIFF_DST);
    b.require_alike(DNNL_ARG_DST, DNNL_ARG_DIFF_DST);
    b.output(DNNL_ARG_DIFF_SRC, (algorithm == dnnl_softmax_log ? log_softmax_backward : softmax_backward)(
                                    b.number(DNNL_ARG_DIFF_DST), b.number(DNNL_ARG_DST), axis));
  });
}

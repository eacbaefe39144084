#include "attributes.hpp"

#include <bit>

#include "formulas.hpp"

using namespace kiln::dnnl;

Words& kiln::dnnl::operator<<(Words& words, const dnnl_primitive_attr& attributes) {
  const auto bits = [](float number) { return std::bit_cast<int32_t>(number); };
  words << attributes.scratchpad_mode << attributes.math_mode << attributes.math_mode_covers_integers
        << attributes.is_deterministic << attributes.accumulation_mode << attributes.dropout_seed_type
        << bits(attributes.rnn_scale) << bits(attributes.rnn_shift) << std::ssize(attributes.post_ops.list)
        << std::ssize(attributes.factors);
  for (const PostOp& op : attributes.post_ops.list)
    words << op.kind << op.algorithm << bits(op.alpha) << bits(op.beta) << op.zero_point << op.mask << op.type
          << op.weights_type << op.bias_type << op.kernel << op.stride << op.padding << op.second << op.third;
  for (const auto& [argument, factors] : attributes.factors)
    words << argument << factors.mask << factors.groups << factors.type << factors.is_on_host << factors.mode;
  for (const RnnScales* list : {&attributes.rnn_weights, &attributes.rnn_projection}) {
    words << list->mask << std::ssize(list->scales);
    for (float scale : list->scales) words << bits(scale);
  }
  for (const auto& [argument, mode] : attributes.rounding) words << argument << mode;
  return words;
}

namespace {

dnnl_status_t append(dnnl_post_ops_t post_ops, const auto& make) {
  return guarded([&] {
    constexpr size_t most = 32;
    if (at(post_ops).list.size() == most) throw Refusal(dnnl_out_of_memory, "there are 32 post-ops at most");
    post_ops->list.push_back(make());
  });
}

dnnl_status_t read(const_dnnl_post_ops_t post_ops, int index, dnnl_primitive_kind_t kind, const auto& visit) {
  return guarded([&] {
    require(dnnl_post_ops_get_kind(post_ops, index) == kind, "post-op {} is no {}", index, dnnl_prim_kind2str(kind));
    visit(post_ops->list[index]);
  });
}

/// `family` is the flag of scales, of zero points or of sums.
void set_factors(dnnl_primitive_attr_t attr, int family, int argument, Factors factors, int rank,
                 const dnnl_dim_t* groups) {
  const bool is_main = is_one_of(argument, DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST);
  const bool may_be_scaled =
      is_main || is_one_of(argument, DNNL_ARG_SRC_1, DNNL_ARG_SRC_2) ||
      (argument >= DNNL_ARG_MULTIPLE_SRC && argument < DNNL_ARG_MULTIPLE_DST) ||
      is_one_of(argument ^ DNNL_ARG_ATTR_POST_OP_DW, DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST);
  const dnnl_data_type_t type = factors.type;
  if (family == DNNL_ARG_ATTR_SCALES)
    require(may_be_scaled && bits_of(type) >= 8 && !is_whole(type), "argument {} can't have scales of {}", argument,
            type);
  else if (family == DNNL_ARG_ATTR_ZERO_POINTS)
    require(is_main && is_whole(type) && (argument != DNNL_ARG_DST || type == dnnl_s32),
            "argument {} can't have zero points of {}", argument, type);
  else
    require(argument == DNNL_ARG_SRC && type == dnnl_s32, "argument {} can't have sums of {}", argument, type);
  require(factors.mask >= 0 && !(factors.is_on_host && factors.mask), "the mask is {}", factors.mask);
  require(rank == 0 || (rank == 2 && factors.mask), "groups have two axes and need a mask");
  if (rank) factors.groups = {at(groups), groups[1]};
  for (int64_t group : factors.groups) require(group > 0, "the groups are {}", factors.groups);
  at(attr).factors[family | argument] = factors;
}

dnnl_status_t set_rnn_scales(RnnScales* list, dnnl_dim_t count, int mask, const float* scales) {
  return guarded([&] {
    require(count > 0 && mask >= 0, "there are {} scales with the mask {}", count, mask);
    at(list) = {mask, {&at(scales), scales + count}};
  });
}

dnnl_status_t get_rnn_scales(const RnnScales* list, dnnl_dim_t* count, int* mask, const float** scales) {
  return guarded(
      [&] { give(count, std::ssize(at(list).scales)), give(mask, list->mask), give(scales, list->scales.data()); });
}

}  // namespace

dnnl_status_t dnnl_post_ops_create(dnnl_post_ops_t* post_ops) {
  return hand_out(post_ops, [] { return dnnl_post_ops(); });
}

dnnl_status_t dnnl_post_ops_clone(dnnl_post_ops_t* post_ops, const_dnnl_post_ops_t existing_post_ops) {
  return hand_out(post_ops, [&] { return at(existing_post_ops); });
}

dnnl_status_t dnnl_post_ops_destroy(dnnl_post_ops_t post_ops) { return destroy(post_ops); }
int dnnl_post_ops_len(const_dnnl_post_ops_t post_ops) { return post_ops ? static_cast<int>(post_ops->list.size()) : 0; }

dnnl_primitive_kind_t dnnl_post_ops_get_kind(const_dnnl_post_ops_t post_ops, int index) {
  return index >= 0 && index < dnnl_post_ops_len(post_ops) ? post_ops->list[index].kind : dnnl_undefined_primitive;
}

dnnl_status_t dnnl_post_ops_append_sum(dnnl_post_ops_t post_ops, float scale, int32_t zero_point,
                                       dnnl_data_type_t data_type) {
  return append(post_ops,
                [&] { return PostOp{.kind = dnnl_sum, .alpha = scale, .zero_point = zero_point, .type = data_type}; });
}

dnnl_status_t dnnl_post_ops_get_params_sum(const_dnnl_post_ops_t post_ops, int index, float* scale, int32_t* zero_point,
                                           dnnl_data_type_t* data_type) {
  return read(post_ops, index, dnnl_sum, [&](const PostOp& op) {
    give(scale, op.alpha), give(zero_point, op.zero_point), give(data_type, op.type);
  });
}

dnnl_status_t dnnl_post_ops_append_eltwise(dnnl_post_ops_t post_ops, dnnl_alg_kind_t alg_kind, float alpha,
                                           float beta) {
  return append(post_ops, [&] {
    check_activation(alg_kind, alpha, beta);
    return PostOp{dnnl_eltwise, alg_kind, alpha, beta};
  });
}

dnnl_status_t dnnl_post_ops_get_params_eltwise(const_dnnl_post_ops_t post_ops, int index, dnnl_alg_kind_t* alg_kind,
                                               float* alpha, float* beta) {
  return read(post_ops, index, dnnl_eltwise,
              [&](const PostOp& op) { give(alg_kind, op.algorithm), give(alpha, op.alpha), give(beta, op.beta); });
}

dnnl_status_t dnnl_post_ops_append_dw(dnnl_post_ops_t post_ops, dnnl_data_type_t weights_data_type,
                                      dnnl_data_type_t bias_data_type, dnnl_data_type_t dst_data_type,
                                      dnnl_dim_t kernel_size, dnnl_dim_t stride_size, dnnl_dim_t padding_l_size) {
  return append(post_ops, [&] {
    require(weights_data_type && dst_data_type, "a depthwise post-op needs the types of its weights and its result");
    require(stride_size > 0 && padding_l_size >= 0 && padding_l_size < kernel_size,
            "a depthwise post-op has kernel {}, stride {} and padding {}", kernel_size, stride_size, padding_l_size);
    return PostOp{.kind = dnnl_convolution,
                  .type = dst_data_type,
                  .weights_type = weights_data_type,
                  .bias_type = bias_data_type,
                  .kernel = kernel_size,
                  .stride = stride_size,
                  .padding = padding_l_size};
  });
}

dnnl_status_t dnnl_post_ops_get_params_dw(const_dnnl_post_ops_t post_ops, int index,
                                          dnnl_data_type_t* weights_data_type, dnnl_data_type_t* bias_data_type,
                                          dnnl_data_type_t* dst_data_type, dnnl_dim_t* kernel_size,
                                          dnnl_dim_t* stride_size, dnnl_dim_t* padding_l_size) {
  return read(post_ops, index, dnnl_convolution, [&](const PostOp& op) {
    give(weights_data_type, op.weights_type), give(bias_data_type, op.bias_type), give(dst_data_type, op.type);
    give(kernel_size, op.kernel), give(stride_size, op.stride), give(padding_l_size, op.padding);
  });
}

dnnl_status_t dnnl_post_ops_append_binary_v2(dnnl_post_ops_t post_ops, dnnl_alg_kind_t alg_kind,
                                             const_dnnl_memory_desc_t src1_desc, const_dnnl_memory_desc_t src2_desc) {
  return append(post_ops, [&] {
    check_binary(alg_kind);
    require(at(src1_desc).rank() > 0 && !src1_desc->is_run_time(), "a binary post-op needs an operand of known sizes");
    return PostOp{.kind = dnnl_binary,
                  .algorithm = alg_kind,
                  .second = *src1_desc,
                  .third = alg_kind == dnnl_binary_select ? at(src2_desc) : Layout()};
  });
}

dnnl_status_t dnnl_post_ops_append_binary(dnnl_post_ops_t post_ops, dnnl_alg_kind_t alg_kind,
                                          const_dnnl_memory_desc_t src1_desc) {
  return dnnl_post_ops_append_binary_v2(post_ops, alg_kind, src1_desc, nullptr);
}

dnnl_status_t dnnl_post_ops_get_params_binary_v2(const_dnnl_post_ops_t post_ops, int index, dnnl_alg_kind_t* alg_kind,
                                                 const_dnnl_memory_desc_t* src1_desc,
                                                 const_dnnl_memory_desc_t* src2_desc) {
  return read(post_ops, index, dnnl_binary, [&](const PostOp& op) {
    give(alg_kind, op.algorithm), give(src1_desc, &op.second), give(src2_desc, &op.third);
  });
}

dnnl_status_t dnnl_post_ops_get_params_binary(const_dnnl_post_ops_t post_ops, int index, dnnl_alg_kind_t* alg_kind,
                                              const_dnnl_memory_desc_t* src1_desc) {
  return dnnl_post_ops_get_params_binary_v2(post_ops, index, alg_kind, src1_desc, nullptr);
}

dnnl_status_t dnnl_post_ops_append_prelu(dnnl_post_ops_t post_ops, int mask) {
  return append(post_ops, [&] { return PostOp{.kind = dnnl_prelu, .mask = mask}; });
}

dnnl_status_t dnnl_post_ops_get_params_prelu(const_dnnl_post_ops_t post_ops, int index, int* mask) {
  return read(post_ops, index, dnnl_prelu, [&](const PostOp& op) { give(mask, op.mask); });
}

dnnl_status_t dnnl_primitive_attr_create(dnnl_primitive_attr_t* attr) {
  return hand_out(attr, [] { return dnnl_primitive_attr(); });
}

dnnl_status_t dnnl_primitive_attr_clone(dnnl_primitive_attr_t* attr, const_dnnl_primitive_attr_t existing_attr) {
  return hand_out(attr, [&] { return at(existing_attr); });
}

dnnl_status_t dnnl_primitive_attr_destroy(dnnl_primitive_attr_t attr) { return destroy(attr); }

dnnl_status_t dnnl_primitive_attr_get_post_ops(const_dnnl_primitive_attr_t attr, const_dnnl_post_ops_t* post_ops) {
  return guarded([&] { at(post_ops) = &at(attr).post_ops; });
}

dnnl_status_t dnnl_primitive_attr_set_post_ops(dnnl_primitive_attr_t attr, const_dnnl_post_ops_t post_ops) {
  return guarded([&] { at(attr).post_ops = at(post_ops); });
}

/// The getter and the setter of a member, whose values go from 0 to `last`.
#define KILN_PROPERTY(name, Type, member, last)                                                              \
  dnnl_status_t dnnl_primitive_attr_get_##name(const_dnnl_primitive_attr_t attr, Type* value) { /* NOLINT */ \
    return guarded([&] { at(value) = at(attr).member; });                                                    \
  }                                                                                                          \
  dnnl_status_t dnnl_primitive_attr_set_##name(dnnl_primitive_attr_t attr, Type value) {                     \
    return guarded([&] {                                                                                     \
      require(static_cast<unsigned>(value) <= (last), #name " is {}", static_cast<int>(value));              \
      at(attr).member = value;                                                                               \
    });                                                                                                      \
  }
KILN_PROPERTY(scratchpad_mode, dnnl_scratchpad_mode_t, scratchpad_mode, dnnl_scratchpad_mode_user)
KILN_PROPERTY(accumulation_mode, dnnl_accumulation_mode_t, accumulation_mode, dnnl_accumulation_mode_f16)
KILN_PROPERTY(fpmath_mode, dnnl_fpmath_mode_t, math_mode, dnnl_fpmath_mode_tf32)
KILN_PROPERTY(deterministic, int, is_deterministic, INT32_MAX)

dnnl_status_t dnnl_primitive_attr_get_fpmath_mode_v2(const_dnnl_primitive_attr_t attr, dnnl_fpmath_mode_t* mode,
                                                     int* apply_to_int) {
  return guarded([&] { give(mode, at(attr).math_mode), give(apply_to_int, attr->math_mode_covers_integers); });
}

dnnl_status_t dnnl_primitive_attr_set_fpmath_mode_v2(dnnl_primitive_attr_t attr, dnnl_fpmath_mode_t mode,
                                                     int apply_to_int) {
  if (attr) attr->math_mode_covers_integers = apply_to_int;
  return dnnl_primitive_attr_set_fpmath_mode(attr, mode);
}

dnnl_status_t dnnl_primitive_attr_get_rounding(dnnl_primitive_attr_t attr, int arg, dnnl_rounding_mode_t* mode) {
  return guarded(
      [&] { give(mode, at(attr).rounding.contains(arg) ? attr->rounding[arg] : dnnl_rounding_mode_environment); });
}

dnnl_status_t dnnl_primitive_attr_set_rounding(dnnl_primitive_attr_t attr, int arg, dnnl_rounding_mode_t mode) {
  return guarded([&] {
    at(attr).rounding.erase(arg);
    if (mode != dnnl_rounding_mode_environment) attr->rounding[arg] = mode;
  });
}

dnnl_status_t dnnl_primitive_attr_get_dropout_v2(const_dnnl_primitive_attr_t attr, const_dnnl_memory_desc_t* mask_desc,
                                                 dnnl_data_type_t* seed_dt, int* use_offset, int* use_host_scalars) {
  return guarded([&] {
    give(mask_desc, &at(attr).dropout_mask), give(seed_dt, attr->dropout_seed_type);
    give(use_offset, attr->dropout_has_offset), give(use_host_scalars, attr->dropout_is_on_host);
  });
}

dnnl_status_t dnnl_primitive_attr_set_dropout_v2(dnnl_primitive_attr_t attr, const_dnnl_memory_desc_t mask_desc,
                                                 dnnl_data_type_t seed_dt, int use_offset, int use_host_scalars) {
  return guarded([&] {
    at(attr).dropout_mask = mask_desc ? *mask_desc : Layout();
    attr->dropout_seed_type = seed_dt, attr->dropout_has_offset = use_offset,
    attr->dropout_is_on_host = use_host_scalars;
  });
}

dnnl_status_t dnnl_primitive_attr_get_dropout(const_dnnl_primitive_attr_t attr, const_dnnl_memory_desc_t* mask_desc) {
  return dnnl_primitive_attr_get_dropout_v2(attr, mask_desc, nullptr, nullptr, nullptr);
}

dnnl_status_t dnnl_primitive_attr_set_dropout(dnnl_primitive_attr_t attr, const_dnnl_memory_desc_t mask_desc) {
  return dnnl_primitive_attr_set_dropout_v2(attr, mask_desc, dnnl_s32, 0, 0);
}

dnnl_status_t dnnl_primitive_attr_set_scales_v3(dnnl_primitive_attr_t attr, int arg, int mask, int ndims,
                                                const dnnl_dims_t group_dims, dnnl_data_type_t data_type,
                                                int is_on_host, dnnl_quantization_mode_t qmode) {
  return guarded([&] {
    set_factors(attr, DNNL_ARG_ATTR_SCALES, arg, {mask, {}, data_type, is_on_host != 0, qmode}, ndims, group_dims);
  });
}

dnnl_status_t dnnl_primitive_attr_set_scales_v2(dnnl_primitive_attr_t attr, int arg, int mask, int ndims,
                                                const dnnl_dims_t group_dims, dnnl_data_type_t data_type,
                                                int is_on_host) {
  return dnnl_primitive_attr_set_scales_v3(attr, arg, mask, ndims, group_dims, data_type, is_on_host,
                                           dnnl_quantization_mode_static_sazp);
}

dnnl_status_t dnnl_primitive_attr_set_scales(dnnl_primitive_attr_t attr, int arg, int mask, int group_ndims,
                                             const dnnl_dims_t group_dims, dnnl_data_type_t data_type) {
  return dnnl_primitive_attr_set_scales_v2(attr, arg, mask, group_ndims, group_dims, data_type, 0);
}

dnnl_status_t dnnl_primitive_attr_set_scales_mask(dnnl_primitive_attr_t attr, int arg, int mask) {
  return dnnl_primitive_attr_set_scales(attr, arg, mask, 0, nullptr, dnnl_f32);
}

dnnl_status_t dnnl_primitive_attr_set_zero_points_v2(dnnl_primitive_attr_t attr, int arg, int mask, int ndims,
                                                     const dnnl_dims_t group_dims, dnnl_data_type_t data_type,
                                                     int is_on_host) {
  return guarded([&] {
    set_factors(attr, DNNL_ARG_ATTR_ZERO_POINTS, arg, {mask, {}, data_type, is_on_host != 0}, ndims, group_dims);
  });
}

dnnl_status_t dnnl_primitive_attr_set_zero_points(dnnl_primitive_attr_t attr, int arg, int mask, int group_ndims,
                                                  const dnnl_dims_t group_dims, dnnl_data_type_t data_type) {
  return dnnl_primitive_attr_set_zero_points_v2(attr, arg, mask, group_ndims, group_dims, data_type, 0);
}

dnnl_status_t dnnl_primitive_attr_set_zero_points_mask(dnnl_primitive_attr_t attr, int arg, int mask) {
  return dnnl_primitive_attr_set_zero_points(attr, arg, mask, 0, nullptr, dnnl_s32);
}

dnnl_status_t dnnl_primitive_attr_set_precomputed_reductions(dnnl_primitive_attr_t attr, int arg, int mask,
                                                             int group_ndims, const dnnl_dims_t group_dims,
                                                             dnnl_data_type_t data_type) {
  return guarded([&] {
    set_factors(attr, DNNL_ARG_ATTR_PRECOMPUTED_REDUCTIONS, arg, {mask, {}, data_type}, group_ndims, group_dims);
  });
}

dnnl_status_t dnnl_primitive_attr_set_rnn_data_qparams(dnnl_primitive_attr_t attr, float scale, float shift) {
  return guarded([&] { at(attr).rnn_scale = scale, attr->rnn_shift = shift; });
}

dnnl_status_t dnnl_primitive_attr_get_rnn_data_qparams(const_dnnl_primitive_attr_t attr, float* scale, float* shift) {
  return guarded([&] { give(scale, at(attr).rnn_scale), give(shift, attr->rnn_shift); });
}

dnnl_status_t dnnl_primitive_attr_set_rnn_weights_qparams(dnnl_primitive_attr_t attr, dnnl_dim_t count, int mask,
                                                          const float* scales) {
  return set_rnn_scales(attr ? &attr->rnn_weights : nullptr, count, mask, scales);
}

dnnl_status_t dnnl_primitive_attr_get_rnn_weights_qparams(const_dnnl_primitive_attr_t attr, dnnl_dim_t* count,
                                                          int* mask, const float** scales) {
  return get_rnn_scales(attr ? &attr->rnn_weights : nullptr, count, mask, scales);
}

dnnl_status_t dnnl_primitive_attr_set_rnn_weights_projection_qparams(dnnl_primitive_attr_t attr, dnnl_dim_t count,
                                                                     int mask, const float* scales) {
  return set_rnn_scales(attr ? &attr->rnn_projection : nullptr, count, mask, scales);
}

dnnl_status_t dnnl_primitive_attr_get_rnn_weights_projection_qparams(const_dnnl_primitive_attr_t attr,
                                                                     dnnl_dim_t* count, int* mask,
                                                                     const float** scales) {
  return get_rnn_scales(attr ? &attr->rnn_projection : nullptr, count, mask, scales);
}

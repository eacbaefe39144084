// Reorder, concat and shuffle.
#include "builder.hpp"

using namespace kiln;
using namespace kiln::dnnl;

namespace {

void add_reorder(Builder& b) {
  b.require_alike(DNNL_ARG_SRC, DNNL_ARG_DST);
  Value x = b.dequantized(DNNL_ARG_SRC, any_axes, any_axes);
  // An RNN's data has 3 or 4 axes, and its weights have 5, or 4 if they project.
  const dnnl_primitive_attr& given = b.attributes();
  const RnnScales& weights = x.rank() == 5 ? given.rnn_weights : given.rnn_projection;
  b.takes_rnn_scales = true;
  if (weights != RnnScales() && b.type(DNNL_ARG_DST) == dnnl_s8 && x.rank() >= 4 && is_float(x.dtype()))
    x = widened(x) * b.rnn_scales(weights, x.shape());
  else if ((given.rnn_scale != 1 || given.rnn_shift != 0) && is_byte(b.type(DNNL_ARG_DST)) && x.rank() < 5)
    x = widened(x) * given.rnn_scale + given.rnn_shift;
  b.finish(x, sums, any_axes, is_whole(b.type(DNNL_ARG_DST)) ? std::optional(any_axes) : std::nullopt);
}

dnnl_status_t create_shuffle(dnnl_primitive_desc_t* made, dnnl_engine_t engine, dnnl_prop_kind_t propagation,
                             const Layout* source, const Layout* result, int axis, int64_t group,
                             const_dnnl_primitive_desc_t forward, const_dnnl_primitive_attr_t attr) {
  const bool is_backward = propagation == dnnl_backward_data;
  const int from = is_backward ? DNNL_ARG_DIFF_DST : DNNL_ARG_SRC, to = is_backward ? DNNL_ARG_DIFF_SRC : DNNL_ARG_DST;
  const Layout chosen = like_forward(source, forward);
  const Request request{dnnl_shuffle,
                        propagation,
                        {{from, &chosen}, {to, result}},
                        {{dnnl_query_axis_s32, axis}, {dnnl_query_group_size_s64, group}}};
  return create(made, engine, attr, request, [&](Builder& b) {
    const Value x = b.input(from);
    require(axis >= 0 && axis < x.rank() && group > 0 && x.shape()[axis] % group == 0,
            "axis {} of {} has no groups of {}", axis, x.shape(), group);
    b.choose_like(to, from);
    const int64_t size = x.shape()[axis];
    const Value places = reshape(arange(b.graph().scalar(0, s32), size),
                                 is_backward ? Dims{group, size / group} : Dims{size / group, group});
    b.output(to, gather(x, reshape(transpose(places), {size}), axis));
  });
}

}  // namespace

dnnl_status_t dnnl_reorder_primitive_desc_create(dnnl_primitive_desc_t* made, const Layout* src,
                                                 dnnl_engine_t src_engine, const Layout* dst, dnnl_engine_t dst_engine,
                                                 const_dnnl_primitive_attr_t attr) {
  return create(made, src_engine ? src_engine : dst_engine, attr,
                {dnnl_reorder, dnnl_prop_kind_undef, {{DNNL_ARG_SRC, src}, {DNNL_ARG_DST, dst}}}, add_reorder);
}

dnnl_status_t dnnl_concat_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine, const Layout* dst,
                                                int n, int axis, const Layout* const* sources,
                                                const_dnnl_primitive_attr_t attr) {
  if (n <= 0 || !sources) return dnnl_invalid_arguments;
  return create(made, engine, attr, request_of_many(dnnl_concat, dst, n, sources, {{dnnl_query_axis_s32, axis}}),
                [&](Builder& b) {
                  require(axis >= 0, "the axis is {}", axis);
                  const dnnl_data_type_t type = b.type(b.has(DNNL_ARG_DST) ? DNNL_ARG_DST : DNNL_ARG_MULTIPLE_SRC);
                  std::vector<Value> parts(n);
                  for (int i = 0; i < n; ++i)
                    parts[i] = converted(b.dequantized(DNNL_ARG_MULTIPLE_SRC + i, 0), dtype_of(type));
                  const Value whole = concat(parts, axis);
                  if (!b.has(DNNL_ARG_DST)) b.declare(DNNL_ARG_DST, Layout::any(whole.shape(), type));
                  b.choose_like(DNNL_ARG_DST, DNNL_ARG_MULTIPLE_SRC);
                  b.output(DNNL_ARG_DST, whole);
                });
}

dnnl_status_t dnnl_shuffle_forward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                         dnnl_prop_kind_t propagation, const Layout* src,
                                                         const Layout* dst, int axis, dnnl_dim_t group,
                                                         const_dnnl_primitive_attr_t attr) {
  return create_shuffle(made, engine, propagation, src, dst, axis, group, nullptr, attr);
}

dnnl_status_t dnnl_shuffle_backward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                          const Layout* diff_src, const Layout* diff_dst, int axis,
                                                          dnnl_dim_t group, const_dnnl_primitive_desc_t forward,
                                                          const_dnnl_primitive_attr_t attr) {
  return create_shuffle(made, engine, dnnl_backward_data, diff_dst, diff_src, axis, group, forward, attr);
}

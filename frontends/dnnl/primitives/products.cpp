// Matmul and inner product.
#include "primitives/products.hpp"

#include <kiln/quantization.hpp>
#include <kiln/training.hpp>

#include "settings.hpp"

namespace kiln::dnnl {
namespace {

constexpr int scales = DNNL_ARG_ATTR_SCALES, zero_points = DNNL_ARG_ATTR_ZERO_POINTS;

/// x times quantized weights, with one scale and zero point for each of some groups along the depth. Those come with
/// each run, so they are applied to the groups' sums, and the codes can be packed ahead.
Value product_by_groups(const Value& x, const Value& codes, const Value& scale, const Value& zero, int64_t groups) {
  const int rank = x.rank();
  const int64_t rows = x.shape()[rank - 2], depth = x.shape().back() / groups, columns = codes.shape().back();
  const auto split = [&](const Value& value, const Dims& last) {
    return reshape(value, joined(part_of(value.shape(), 0, rank - 2), last));
  };
  const Value parts =
      transpose(split(x, {rows, groups, depth}), joined(row_major(rank - 2), {rank - 1, rank - 2, rank}));
  // Unsigned codes are centred, so that little is left to cancel against the zero points.
  const int centre = !zero ? 0 : codes.dtype() == u8 ? 128 : codes.dtype() == u4 ? 8 : 0;
  Graph graph = x.graph();
  Value sums =
      matmul(parts, dequantize(split(codes, {groups, depth, columns}), {graph.scalar(1), graph.scalar(centre, u8)}));
  if (zero) sums = sums - reduce_sum(parts, {-1}, true) * unsqueeze(widened(zero - centre), {-2});
  if (scale) sums = sums * unsqueeze(scale, {-2});
  return groups == 1 ? squeeze(sums, {-3}) : reduce_sum(sums, {-3});
}

Value product_with_codes(const Value& x, const Value& codes, const Value& scale, const Value& zero) {
  const int depth_axis = x.rank() - 2;
  const Dims shape = codes.shape();
  int64_t groups = 1;
  for (const Value& factors : {scale, zero})
    if (factors) groups = std::max(groups, factors.shape()[depth_axis]);
  Dims grouped = shape;
  grouped[depth_axis] = groups;
  const auto by_group = [&](const Value& factors) { return factors ? spread(factors, grouped) : factors; };
  const auto fits = [&](const Value& factors) { return !factors || groups % factors.shape()[depth_axis] == 0; };
  if (!fits(scale) || !fits(zero))
    return matmul(x, (widened(codes) - spread(widened(zero), shape)) * spread(scale, shape));
  // With many rows, the groups' sums would cost more traffic than the codes, and packing those on each run costs
  // little.
  const int64_t rows = element_count(x.shape()) / shape[depth_axis], group = shape[depth_axis] / groups;
  if (groups == 1 || (rows * 2 <= group && x.rank() < max_rank))
    return product_by_groups(x, codes, by_group(scale), by_group(zero), groups);
  return matmul(x,
                dequantize(codes, {scale ? by_group(scale) : x.graph().scalar(1), by_group(zero), depth_axis, group}));
}

void add_matmul(Builder& b) {
  const Dims shape = b.dims(DNNL_ARG_DST);
  const int rank = shape.size(), last = 1 << std::max(rank - 1, 0), before_last = last / 2;
  require(rank >= 2 && b.layout(DNNL_ARG_SRC).rank() == rank && b.layout(DNNL_ARG_WEIGHTS).rank() == rank &&
              (!b.has(DNNL_ARG_BIAS) || b.layout(DNNL_ARG_BIAS).rank() == rank),
          "the result is {}, and all operands must have its rank, of 2 or more", shape);
  for (int argument : {DNNL_ARG_SRC, DNNL_ARG_BIAS, DNNL_ARG_DST}) b.choose(argument, {});
  b.choose_packed(DNNL_ARG_WEIGHTS, {});
  const auto is_quantized = [&](int argument) { return bits_of(b.type(argument)) <= 8; };
  support(!b.has(DNNL_ARG_BIAS) || !is_whole(b.type(DNNL_ARG_BIAS)) || is_quantized(DNNL_ARG_WEIGHTS),
          "an integer bias with floats");
  if (const Factors* sums = b.find_factors(DNNL_ARG_ATTR_PRECOMPUTED_REDUCTIONS | DNNL_ARG_SRC); sums && sums->mask)
    b.accept_factors(DNNL_ARG_ATTR_PRECOMPUTED_REDUCTIONS | DNNL_ARG_SRC);  // They are a hint.
  const auto factors_of = [&](int family, int argument, int depth) {
    const Factors* given = b.find_factors(family | argument);
    if (!given || (family == zero_points && !is_whole(b.type(argument)))) return Value();
    const bool has_groups = !given->groups.empty() && element_count(given->groups) > 1;
    support(!has_groups || is_quantized(argument), "groups of floats");
    return b.factors(family, argument,
                     has_groups || family == zero_points || argument == DNNL_ARG_WEIGHTS ? any_axes : ~depth);
  };
  Value x = b.input(DNNL_ARG_SRC), weights = b.input(DNNL_ARG_WEIGHTS);
  Value x_scale = factors_of(scales, DNNL_ARG_SRC, last), scale = factors_of(scales, DNNL_ARG_WEIGHTS, before_last);
  const Value x_zero = factors_of(zero_points, DNNL_ARG_SRC, last),
              zero = factors_of(zero_points, DNNL_ARG_WEIGHTS, before_last);
  const auto varies = [&](const Value& factors, int from_end) {
    return factors && factors.shape()[rank - from_end] != 1;
  };
  if (scale && !varies(scale, 2)) scale = spread(scale, weights.shape());
  if (x_scale && !varies(x_scale, 1)) x_scale = spread(x_scale, x.shape());

  Value sums;
  if (multiplies_bytes(b) && !varies(x_scale, 1) && !varies(x_zero, 1) && !varies(scale, 2) && !varies(zero, 2)) {
    sums = matmul_integer(x, weights, x_zero ? spread(x_zero, x.shape()) : x_zero,
                          zero ? spread(zero, weights.shape()) : zero);
  } else {
    if (x_zero) x = widened(x) - spread(widened(x_zero), x.shape());
    if (varies(x_scale, 1)) x = widened(x) * spread(std::exchange(x_scale, {}), x.shape());
    if (size_of(weights.dtype()) == 1 && element_count(weights.shape()) > 0 &&
        x.shape().back() == weights.shape()[rank - 2]) {
      sums = product_with_codes(widened(x), weights, std::exchange(scale, {}), zero);
    } else {
      if (zero) weights = widened(weights) - spread(widened(zero), weights.shape());
      if (varies(scale, 2)) weights = widened(weights) * spread(std::exchange(scale, {}), weights.shape());
      sums = matmul(widened(multiplicand(b, x)), widened(multiplicand(b, weights)));
    }
  }
  require(sums.shape() == shape, "the product is {}, but the result's descriptor says {}", sums.shape(), shape);
  b.finish(scaled_and_shifted(sums, times(x_scale, scale), b.number(DNNL_ARG_BIAS)), all_post_ops, any_axes,
           is_whole(b.type(DNNL_ARG_SRC)) ? std::optional(last) : std::nullopt);
}

void add_inner_product(Builder& b) {
  const ProductArguments role(b.primitive().propagation);
  const Dims source = b.dims(role.src), filters = b.dims(role.weights);
  const int rank = source.size();
  require(rank >= 2 && part_of(source, 1) == part_of(filters, 1) && b.dims(role.dst) == Dims{source[0], filters[0]} &&
              (!b.has(role.bias) || b.dims(role.bias) == Dims{filters[0]}),
          "a source of {}, weights of {} and a result of {} don't fit", source, filters, b.dims(role.dst));
  require(element_count(part_of(source, 1)) > 0, "the source {} has no features", source);
  // Both are flattened in the order in which one of them lies already.
  const Layout &x = b.layout(role.src), &w = b.layout(role.weights);
  Dims order = !x.is_any() ? x.order() : !w.is_any() ? w.order() : channels_last(rank);
  std::stable_partition(order.begin(), order.end(), [](int64_t axis) { return axis == 0; });
  b.choose(role.src, order), b.choose(role.dst, {}), b.choose(role.bias, {});
  const auto rows = [&](const Value& value) {
    return reshape(transpose(value, order), {value.shape()[0], element_count(part_of(source, 1))});
  };
  if (!b.is_forward()) {
    b.choose(role.weights, order);
    return add_product_backward(
        b, [&](const Value& data, const Value& weights) { return matmul(rows(data), transpose(rows(weights))); });
  }
  b.choose_packed(role.weights, order);
  const Value data = rows(b.input(role.src)), weights = transpose(rows(b.input(role.weights)));
  const Value sums = multiplies_bytes(b) ? matmul_integer(data, weights)
                                         : matmul(widened(multiplicand(b, data)), widened(multiplicand(b, weights)));
  if (bits_of(w.type) > 8) return b.finish(scaled_and_shifted(sums, {}, b.number(role.bias)), all_post_ops);
  const Value scale = times(b.factors(scales, role.src), b.factors(scales, role.weights, 1));
  b.finish(scaled_and_shifted(sums, scale ? reshape(scale, {-1}) : scale, b.number(role.bias)), all_post_ops, 0);
}

}  // namespace

bool multiplies_bytes(const Builder& b) { return is_byte(b.type(DNNL_ARG_SRC)) && is_byte(b.type(DNNL_ARG_WEIGHTS)); }

Value multiplicand(const Builder& b, const Value& x) {
  const bool narrows =
      is_one_of(b.attributes().math_mode, dnnl_fpmath_mode_bf16, dnnl_fpmath_mode_any) && multiplies_bf16_faster();
  return x.dtype() == f32 && narrows ? cast(x, bf16) : is_float(x.dtype()) ? x : widened(x);
}

Value times(const Value& a, const Value& b) { return a && b ? a * b : a ? a : b; }

Value scaled_and_shifted(Value sums, const Value& scale, const Value& bias) {
  if (scale) sums = widened(sums) * scale;
  return bias ? widened(sums) + cast(bias, widened(sums).dtype()) : sums;
}

void add_product_backward(Builder& b, const std::function<Value(const Value&, const Value&)>& product) {
  const ProductArguments role(b.primitive().propagation);
  const bool of_data = role.propagation == dnnl_backward_data;
  require(of_data || role.propagation == dnnl_backward_weights, "the propagation is {}",
          dnnl_prop_kind2str(role.propagation));
  const Value x = of_data ? b.placeholder(role.src) : b.number(role.src), dy = b.number(role.dst);
  const Value weights = of_data ? b.number(role.weights) : b.placeholder(role.weights), y = product(x, weights);
  require(y.shape() == dy.shape(), "the result is {}, but its gradient's descriptor says {}", y.shape(), dy.shape());
  b.output(of_data ? role.src : role.weights, grad({y}, {of_data ? x : weights}, {dy})[0]);
  if (b.has(role.bias)) b.output(role.bias, reduce_sum(dy, joined({0}, part_of(row_major(dy.rank()), 2))));
}

ProductArguments::ProductArguments(dnnl_prop_kind_t propagation) : propagation(propagation) {
  if (propagation == dnnl_backward_data) src = DNNL_ARG_DIFF_SRC, dst = DNNL_ARG_DIFF_DST;
  if (propagation == dnnl_backward_weights)
    weights = DNNL_ARG_DIFF_WEIGHTS, bias = DNNL_ARG_DIFF_BIAS, dst = DNNL_ARG_DIFF_DST;
}

Request ProductArguments::request(dnnl_primitive_kind_t kind, const Layout* source, const Layout* filters,
                                  const Layout* shift, const Layout* result, Parameters parameters) const {
  return {kind, propagation, {{src, source}, {weights, filters}, {bias, shift}, {dst, result}}, std::move(parameters)};
}

}  // namespace kiln::dnnl

using namespace kiln::dnnl;

dnnl_status_t dnnl_matmul_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine, const Layout* src,
                                                const Layout* weights, const Layout* bias, const Layout* dst,
                                                const_dnnl_primitive_attr_t attr) {
  return create(made, engine, attr,
                ProductArguments(dnnl_prop_kind_undef).request(dnnl_matmul, src, weights, bias, dst), add_matmul);
}

dnnl_status_t dnnl_inner_product_forward_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                               dnnl_prop_kind_t propagation, const Layout* src,
                                                               const Layout* weights, const Layout* bias,
                                                               const Layout* dst, const_dnnl_primitive_attr_t attr) {
  return create(made, engine, attr, ProductArguments(propagation).request(dnnl_inner_product, src, weights, bias, dst),
                add_inner_product);
}

dnnl_status_t dnnl_inner_product_backward_data_primitive_desc_create(dnnl_primitive_desc_t* made, dnnl_engine_t engine,
                                                                     const Layout* diff_src, const Layout* weights,
                                                                     const Layout* diff_dst,
                                                                     const_dnnl_primitive_desc_t,
                                                                     const_dnnl_primitive_attr_t attr) {
  return dnnl_inner_product_forward_primitive_desc_create(made, engine, dnnl_backward_data, diff_src, weights, nullptr,
                                                          diff_dst, attr);
}

dnnl_status_t dnnl_inner_product_backward_weights_primitive_desc_create(
    dnnl_primitive_desc_t* made, dnnl_engine_t engine, const Layout* src, const Layout* diff_weights,
    const Layout* diff_bias, const Layout* diff_dst, const_dnnl_primitive_desc_t, const_dnnl_primitive_attr_t attr) {
  return dnnl_inner_product_forward_primitive_desc_create(made, engine, dnnl_backward_weights, src, diff_weights,
                                                          diff_bias, diff_dst, attr);
}

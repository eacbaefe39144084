// Products of bytes with zero points. The nests multiply the bytes as they are, and the zero points' share is taken
// off afterwards, from sums of rows and columns.
#include "ops/integer_products.hpp"

#include <cmath>

#include "expr/codes.hpp"
#include "ops/matmul.hpp"
#include "ops/quantization.hpp"

namespace kiln {
namespace ops {
namespace {

/// In s32, or no value if it is known to be zero.
Value checked_zero(const Value& x, const Value& zero, std::string_view name) {
  require(is_byte_integer(x.dtype()), "{} is {}, expected s8 or u8", name, x.dtype());
  if (!zero) return {};
  require(is_integer(zero.dtype()), "the zero point of {} is {}, expected an integer", name, zero.dtype());
  return uniform_number(zero) == 0 ? Value() : cast(zero, s32);
}

/// Unsigned weights about 128 are signed weights with no zero point to take off.
void centre(Value& weights, Value& zero) {
  if (weights.dtype() != u8 || !zero || uniform_number(zero) != 128) return;
  weights = cast(bitwise_xor(weights, 128), s8);
  zero = {};
}

}  // namespace

Value integer_conv(const Conv& like, const Value& x, Value weights, const Value& x_zero, Value weights_zero) {
  const Value zero = checked_zero(x, x_zero, "x");
  weights_zero = checked_zero(weights, weights_zero, "the weights");
  require(!zero || !is_static(zero.shape()) || element_count(zero.shape()) == 1, "x has {} zero points, expected one",
          zero ? zero.shape() : Dims());
  centre(weights, weights_zero);
  const expr::Limits limits = expr::limits_of(x.dtype());
  const double known = zero ? uniform_number(zero).value_or(NAN) : 0;
  const auto sums = [&](const Value& by) {
    if (known >= limits.lowest && known <= limits.highest)
      return add_node(like.mixed(s32, static_cast<int>(known)), {x, by});
    const Value ones = expand(x.graph().scalar(1, u8), shape_of(slice(x, {0}, {0}, {1})));
    return add_node(like.mixed(s32), {x, by}) - add_node(like.mixed(s32), {ones, by}) * reshape(zero, Dims());
  };
  Value result = sums(weights);
  if (!weights_zero) return result;

  const int64_t outputs = weights.shape()[0], groups = like.groups();
  Value windows = sums(expand(x.graph().scalar(1, s8), replaced(weights.shape(), 1U, groups)));
  if (groups > 1 && groups < outputs)
    windows = gather(windows, arange(x.graph().scalar(0, s32), outputs) / (outputs / groups), 1);
  return result - windows * reshape(weights_zero, joined({-1}, Dims::filled(x.rank() - 2, 1)));
}

}  // namespace ops

Value matmul_integer(const Value& a, const Value& b, const Value& a_zero, const Value& b_zero) {
  if (b.rank() == 1) return squeeze(matmul_integer(a, unsqueeze(b, {1}), a_zero, b_zero), {-1});
  if (a.rank() == 1) return squeeze(matmul_integer(unsqueeze(a, {0}), b, a_zero, b_zero), {-2});
  return ops::as_operator("matmul_integer", [&] {
    require(a.rank() > 0 && b.rank() > 0, "a is {} and b is {}, expected rank 1 or more", a.shape(), b.shape());
    Value of_rows = ops::checked_zero(a, a_zero, "a"), of_columns = ops::checked_zero(b, b_zero, "b"), columns = b;
    if (of_rows && of_rows.rank() == 1) of_rows = unsqueeze(of_rows, {1});
    require(!of_rows || of_rows.rank() == 0 || may_equal(of_rows.shape().back(), 1),
            "a's zero point varies along the depth");
    require(!of_columns || of_columns.rank() < 2 || may_equal(of_columns.shape()[of_columns.rank() - 2], 1),
            "b's zero point varies along the depth");
    ops::centre(columns, of_columns);
    Value sums = ops::add_node<ops::MatrixProduct>({a, columns}, s32);
    if (of_rows) sums = sums - of_rows * reduce_sum(cast(columns, s32), {-2}, true);
    if (!of_columns) return sums;
    return sums - of_columns * reduce_sum(of_rows ? cast(a, s32) - of_rows : cast(a, s32), {-1}, true);
  });
}

Value conv_integer(const Value& x, const Value& weights, const Value& x_zero, const Value& weights_zero,
                   const Window& window, int64_t groups) {
  return ops::as_operator("conv_integer", [&] {
    return integer_conv(ops::Conv(ops::checked_window(x, weights, window, groups), groups, false), x, weights, x_zero,
                        weights_zero);
  });
}

}  // namespace kiln

#include "ops/elementwise_table.hpp"

#include <cmath>
#include <numbers>

#include "expr/math.hpp"

namespace kiln::ops {
namespace {

using expr::Expr;
using Arguments = std::span<const Expr>;
using enum Accepts;

bool is_number(Expr x, double value) { return x.is_constant() && x.number() == value; }
Expr times(Expr x, Expr factor) { return is_number(factor, 1) ? x : x * factor; }

Expr sign(Expr x) { return select(x > 0.0, 1.0, select(x < 0.0, x.like(-1), 0.0)); }

Expr remainder(Expr a, Expr b) {
  const Expr rest = fmod(a, b);
  return select(not_equal(rest, 0.0) & ((rest < 0.0) ^ (b < 0.0)), rest + b, rest);
}

Expr clip(Expr x, Expr low, Expr high) {
  if (!is_number(low, -HUGE_VAL)) x = maximum(low, x);
  return is_number(high, HUGE_VAL) ? x : minimum(high, x);
}

Expr leaky_relu(Expr x, Expr slope) {
  if (slope.is_constant() && slope.number() > 0 && slope.number() <= 1) return max_or_second(x * slope, x);
  return select(x > 0.0, x, x * slope);
}

Expr elu(Expr x, Expr alpha) { return select(x < 0.0, times(expm1_of_nonpositive(x), alpha), x); }
Expr celu(Expr x, Expr alpha) { return select(x < 0.0, times(expm1(x / alpha), alpha), x); }
/// x * tanh(log(1 + e^x)), where the tanh is a ratio of polynomials in e^x.
Expr mish(Expr x) {
  const Expr e = exp(min_or_second(20.0, x)), sum = e + 2.0;
  return x * (e * sum / fma(e, sum, 2.0));
}

Expr asin(Expr x) { return atan(x / sqrt(fma(x, -x, 1.0))); }
Expr acos(Expr x) { return atan(sqrt((1.0 - x) / (1.0 + x))) * 2.0; }
Expr atanh(Expr x) { return with_sign_of(log1p(abs(x) * 2.0 / (1.0 - abs(x))) * 0.5, x); }

/// log(1 + excess), but log(2 x) for a large x, whose excess may have overflowed.
Expr area(Expr x, Expr excess) {
  const Expr is_large = x > 0x1p60, logarithm = log1p(select(is_large, x, excess));
  return select(is_large, logarithm + std::numbers::ln2, logarithm);
}

Expr asinh(Expr x) { return with_sign_of(area(abs(x), abs(x) + x * x / (1.0 + sqrt(fma(x, x, 1.0)))), x); }
Expr acosh(Expr x) { return area(x, fma(sqrt(x - 1.0), sqrt(x + 1.0), x - 1.0)); }

const ElementwiseRule rules[] = {
    {"neg", 1, numbers, [](Arguments x) { return -x[0]; }},
    {"abs", 1, numbers, [](Arguments x) { return abs(x[0]); }},
    {"sign", 1, numbers, [](Arguments x) { return sign(x[0]); }},
    {"square", 1, numbers, [](Arguments x) { return x[0] * x[0]; }},
    {"reciprocal", 1, floats, [](Arguments x) { return 1.0 / x[0]; }},
    {"floor", 1, numbers, [](Arguments x) { return floor(x[0]); }},
    {"ceil", 1, numbers, [](Arguments x) { return ceil(x[0]); }},
    {"round", 1, numbers, [](Arguments x) { return round(x[0]); }},
    {"trunc", 1, numbers, [](Arguments x) { return trunc(x[0]); }},
    {"sqrt", 1, floats, [](Arguments x) { return sqrt(x[0]); }},
    {"rsqrt", 1, floats, [](Arguments x) { return 1.0 / sqrt(x[0]); }},
    {"is_nan", 1, anything, [](Arguments x) { return is_nan(x[0]); }},
    {"is_inf", 1, anything, [](Arguments x) { return is_inf(x[0]); }},

    {"exp", 1, floats, [](Arguments x) { return exp(x[0]); }},
    {"expm1", 1, floats, [](Arguments x) { return expm1(x[0]); }},
    {"log", 1, floats, [](Arguments x) { return log(x[0]); }},
    {"log1p", 1, floats, [](Arguments x) { return log1p(x[0]); }},
    {"erf", 1, floats, [](Arguments x) { return erf(x[0]); }},
    {"sin", 1, floats, [](Arguments x) { return sin(x[0]); }},
    {"cos", 1, floats, [](Arguments x) { return cos(x[0]); }},
    {"tan", 1, floats, [](Arguments x) { return sin(x[0]) / cos(x[0]); }},
    {"asin", 1, floats, [](Arguments x) { return asin(x[0]); }},
    {"acos", 1, floats, [](Arguments x) { return acos(x[0]); }},
    {"atan", 1, floats, [](Arguments x) { return atan(x[0]); }},
    {"sinh", 1, floats, [](Arguments x) { return sinh(x[0]); }},
    {"cosh", 1, floats, [](Arguments x) { return cosh(x[0]); }},
    {"tanh", 1, floats, [](Arguments x) { return tanh(x[0]); }},
    {"asinh", 1, floats, [](Arguments x) { return asinh(x[0]); }},
    {"acosh", 1, floats, [](Arguments x) { return acosh(x[0]); }},
    {"atanh", 1, floats, [](Arguments x) { return atanh(x[0]); }},

    {"relu", 1, numbers, [](Arguments x) { return maximum(0.0, x[0]); }},
    {"leaky_relu", 2, numbers, [](Arguments x) { return leaky_relu(x[0], x[1]); }},
    {"elu", 2, floats, [](Arguments x) { return elu(x[0], x[1]); }},
    {"celu", 2, floats, [](Arguments x) { return celu(x[0], x[1]); }},
    {"selu", 3, floats, [](Arguments x) { return elu(x[0], x[1]) * x[2]; }},
    {"sigmoid", 1, floats, [](Arguments x) { return sigmoid(x[0]); }},
    {"log_sigmoid", 1, floats, [](Arguments x) { return -softplus(-x[0]); }},
    {"silu", 1, floats, [](Arguments x) { return x[0] * sigmoid(x[0]); }},
    {"gelu", 1, floats, [](Arguments x) { return x[0] * normal_cdf(x[0]); }},
    {"gelu_tanh", 1, floats, [](Arguments x) { return x[0] * normal_cdf_by_tanh(x[0]); }},
    {"softplus", 1, floats, [](Arguments x) { return softplus(x[0]); }},
    {"softsign", 1, floats, [](Arguments x) { return x[0] / (abs(x[0]) + 1.0); }},
    {"mish", 1, floats, [](Arguments x) { return mish(x[0]); }},
    {"hard_sigmoid", 3, floats, [](Arguments x) { return clamp(exact_fma(x[0], x[1], x[2]), 0, 1); }},
    {"hard_swish", 1, floats, [](Arguments x) { return x[0] * clamp(fma(x[0], 1.0 / 6, 0.5), 0, 1); }},

    {"add", 2, numbers, [](Arguments x) { return x[0] + x[1]; }},
    {"sub", 2, numbers, [](Arguments x) { return x[0] - x[1]; }},
    {"mul", 2, numbers, [](Arguments x) { return x[0] * x[1]; }},
    {"div", 2, numbers, [](Arguments x) { return x[0] / x[1]; }},
    {"fmod", 2, numbers, [](Arguments x) { return fmod(x[0], x[1]); }},
    {"remainder", 2, numbers, [](Arguments x) { return remainder(x[0], x[1]); }},
    {"pow", 2, numbers, [](Arguments x) { return pow(x[0], x[1]); }},
    {"minimum", 2, anything, [](Arguments x) { return minimum(x[0], x[1]); }},
    {"maximum", 2, anything, [](Arguments x) { return maximum(x[0], x[1]); }},
    {"clip", 3, numbers, [](Arguments x) { return clip(x[0], x[1], x[2]); }},

    {"equal", 2, anything, [](Arguments x) { return equal(x[0], x[1]); }},
    {"not_equal", 2, anything, [](Arguments x) { return not_equal(x[0], x[1]); }},
    {"less", 2, anything, [](Arguments x) { return x[0] < x[1]; }},
    {"less_equal", 2, anything, [](Arguments x) { return x[0] <= x[1]; }},
    {"greater", 2, anything, [](Arguments x) { return x[0] > x[1]; }},
    {"greater_equal", 2, anything, [](Arguments x) { return x[0] >= x[1]; }},
    {"where", 3, anything, [](Arguments x) { return select(x[0], x[1], x[2]); }},
    {"bitwise_not", 1, integers_and_booleans, [](Arguments x) { return ~x[0]; }},
    {"bitwise_and", 2, integers_and_booleans, [](Arguments x) { return x[0] & x[1]; }},
    {"bitwise_or", 2, integers_and_booleans, [](Arguments x) { return x[0] | x[1]; }},
    {"bitwise_xor", 2, integers_and_booleans, [](Arguments x) { return x[0] ^ x[1]; }},
};

}  // namespace

std::span<const ElementwiseRule> elementwise_rules() { return rules; }

}  // namespace kiln::ops

#include "ops/elementwise_table.hpp"

#include <cmath>
#include <kiln/ops.hpp>
#include <numbers>

#include "expr/math.hpp"

namespace kiln::ops {
namespace {

using expr::Expr;
using Arguments = std::span<const Expr>;
using At = const Point&;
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

// Gradients are ordinary operators, so they have gradients too. At kinks they choose as PyTorch does.

Partials flat(At) { return {}; }

Partials elu_gradient(At p) {
  const Value is_bent = less_equal(p.x, 0), x = minimum(p.x, 0);
  return {where(is_bent, p.dy * p.b * exp(x), p.dy), p.dy * expm1(x)};
}

Partials celu_gradient(At p) {
  const Value ratio = minimum(p.x, 0) / p.b;
  return {where(less_equal(p.x, 0), p.dy * exp(ratio), p.dy), p.dy * (expm1(ratio) - ratio * exp(ratio))};
}

Partials selu_gradient(At p) {
  Partials partials = elu_gradient({p.x, p.b, {}, {}, p.dy * p.c});
  partials[2] = p.dy * kiln::elu(p.x, p.b);
  return partials;
}

/// The slope of x * sigmoid(u), given that of u.
Value gated_slope(const Value& x, const Value& u, const Operand& slope) {
  const Value gate = sigmoid(u);
  return gate + gate * (1 - gate) * slope * x;
}

Value normal_density(const Value& x) {
  return exp(square(x) * -0.5) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
}

Partials gelu_tanh_gradient(At p) {
  constexpr double linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi, cubic = 0.044715 * linear;
  const Value squared = minimum(square(p.x), 1e4);  // The gate is flat long before, and infinity would make a NaN.
  return {p.dy * gated_slope(p.x, (squared * cubic + linear) * p.x, squared * (3 * cubic) + linear)};
}

Partials mish_gradient(At p) {
  const Value gate = tanh(softplus(p.x));
  return {p.dy * (gate + p.x * sigmoid(p.x) * (1 - square(gate)))};
}

Partials hard_sigmoid_gradient(At p) {
  const Value line = p.x * p.b, inside = bitwise_and(greater(line, -p.c), less(line, 1 - p.c));
  return {where(inside, p.dy * p.b, 0), where(inside, p.dy * p.x, 0), where(inside, p.dy, 0)};
}

Partials pow_gradient(At p) {
  return {where(equal(p.b, 0), 0, p.dy * (p.b * kiln::pow(p.x, p.b - 1))),
          p.dy * where(bitwise_and(equal(p.x, 0), greater_equal(p.b, 0)), 0, p.y * log(p.x))};
}

/// A tie gets half.
Value unless_above(const Value& a, const Value& b, const Value& dy) {
  return where(greater(a, b), 0, where(equal(a, b), dy * 0.5, dy));
}

Partials clip_gradient(At p) {
  return {where(bitwise_and(greater_equal(p.x, p.b), less_equal(p.x, p.c)), p.dy, 0),
          where(bitwise_and(less(p.x, p.b), less(p.b, p.c)), p.dy, 0),
          where(bitwise_or(greater(p.x, p.c), less(p.c, p.b)), p.dy, 0)};
}

const ElementwiseRule rules[] = {
    {"neg", 1, numbers, [](Arguments x) { return -x[0]; }, [](At p) { return Partials{-p.dy}; }},
    {"abs", 1, numbers, [](Arguments x) { return abs(x[0]); }, [](At p) { return Partials{p.dy * sign(p.x)}; }},
    {"sign", 1, numbers, [](Arguments x) { return sign(x[0]); }, flat},
    {"square", 1, numbers, [](Arguments x) { return x[0] * x[0]; }, [](At p) { return Partials{p.dy * (p.x * 2)}; }},
    {"reciprocal", 1, floats, [](Arguments x) { return 1.0 / x[0]; },
     [](At p) { return Partials{-p.dy * square(p.y)}; }},
    {"floor", 1, numbers, [](Arguments x) { return floor(x[0]); }, flat},
    {"ceil", 1, numbers, [](Arguments x) { return ceil(x[0]); }, flat},
    {"round", 1, numbers, [](Arguments x) { return round(x[0]); }, flat},
    {"trunc", 1, numbers, [](Arguments x) { return trunc(x[0]); }, flat},
    {"sqrt", 1, floats, [](Arguments x) { return sqrt(x[0]); }, [](At p) { return Partials{p.dy / (p.y * 2)}; }},
    {"rsqrt", 1, floats, [](Arguments x) { return 1.0 / sqrt(x[0]); },
     [](At p) { return Partials{p.dy * -0.5 * (square(p.y) * p.y)}; }},
    {"is_nan", 1, anything, [](Arguments x) { return is_nan(x[0]); }},
    {"is_inf", 1, anything, [](Arguments x) { return is_inf(x[0]); }},

    {"exp", 1, floats, [](Arguments x) { return exp(x[0]); }, [](At p) { return Partials{p.dy * p.y}; }},
    {"expm1", 1, floats, [](Arguments x) { return expm1(x[0]); }, [](At p) { return Partials{p.dy * exp(p.x)}; }},
    {"log", 1, floats, [](Arguments x) { return log(x[0]); }, [](At p) { return Partials{p.dy / p.x}; }},
    {"log1p", 1, floats, [](Arguments x) { return log1p(x[0]); }, [](At p) { return Partials{p.dy / (p.x + 1)}; }},
    {"erf", 1, floats, [](Arguments x) { return erf(x[0]); },
     [](At p) { return Partials{p.dy * exp(-square(p.x)) * (2 * std::numbers::inv_sqrtpi)}; }},
    {"sin", 1, floats, [](Arguments x) { return sin(x[0]); }, [](At p) { return Partials{p.dy * cos(p.x)}; }},
    {"cos", 1, floats, [](Arguments x) { return cos(x[0]); }, [](At p) { return Partials{-p.dy * sin(p.x)}; }},
    {"tan", 1, floats, [](Arguments x) { return sin(x[0]) / cos(x[0]); },
     [](At p) { return Partials{p.dy * (square(p.y) + 1)}; }},
    {"asin", 1, floats, [](Arguments x) { return asin(x[0]); },
     [](At p) { return Partials{p.dy * rsqrt((1 - p.x) * (1 + p.x))}; }},
    {"acos", 1, floats, [](Arguments x) { return acos(x[0]); },
     [](At p) { return Partials{-p.dy * rsqrt((1 - p.x) * (1 + p.x))}; }},
    {"atan", 1, floats, [](Arguments x) { return atan(x[0]); },
     [](At p) { return Partials{p.dy / (square(p.x) + 1)}; }},
    {"sinh", 1, floats, [](Arguments x) { return sinh(x[0]); },
     [](At p) { return Partials{p.dy * elementwise("cosh", {p.x})}; }},
    {"cosh", 1, floats, [](Arguments x) { return cosh(x[0]); },
     [](At p) { return Partials{p.dy * elementwise("sinh", {p.x})}; }},
    {"tanh", 1, floats, [](Arguments x) { return tanh(x[0]); },
     [](At p) { return Partials{p.dy * (1 - square(p.y))}; }},
    {"asinh", 1, floats, [](Arguments x) { return asinh(x[0]); },
     [](At p) { return Partials{p.dy * rsqrt(square(p.x) + 1)}; }},
    {"acosh", 1, floats, [](Arguments x) { return acosh(x[0]); },
     [](At p) { return Partials{p.dy * rsqrt((abs(p.x) - 1) * (abs(p.x) + 1))}; }},
    {"atanh", 1, floats, [](Arguments x) { return atanh(x[0]); },
     [](At p) { return Partials{p.dy / ((1 - p.x) * (1 + p.x))}; }},

    {"relu", 1, numbers, [](Arguments x) { return maximum(0.0, x[0]); },
     [](At p) { return Partials{where(less_equal(p.y, 0), 0, p.dy)}; }},
    {"leaky_relu", 2, numbers, [](Arguments x) { return leaky_relu(x[0], x[1]); },
     [](At p) {
       return Partials{where(greater(p.x, 0), p.dy, p.dy * p.b), where(greater(p.x, 0), 0, p.dy * p.x)};
     }},
    {"elu", 2, floats, [](Arguments x) { return elu(x[0], x[1]); }, elu_gradient},
    {"celu", 2, floats, [](Arguments x) { return celu(x[0], x[1]); }, celu_gradient},
    {"selu", 3, floats, [](Arguments x) { return elu(x[0], x[1]) * x[2]; }, selu_gradient},
    {"sigmoid", 1, floats, [](Arguments x) { return sigmoid(x[0]); },
     [](At p) { return Partials{p.dy * (p.y * (1 - p.y))}; }},
    {"log_sigmoid", 1, floats, [](Arguments x) { return -softplus(-x[0]); },
     [](At p) { return Partials{p.dy * sigmoid(-p.x)}; }},
    {"silu", 1, floats, [](Arguments x) { return x[0] * sigmoid(x[0]); },
     [](At p) { return Partials{p.dy * gated_slope(p.x, p.x, 1)}; }},
    {"normal_cdf", 1, floats, [](Arguments x) { return normal_cdf(x[0]); },
     [](At p) { return Partials{p.dy * normal_density(p.x)}; }},
    {"gelu", 1, floats, [](Arguments x) { return x[0] * normal_cdf(x[0]); },
     [](At p) { return Partials{p.dy * (elementwise("normal_cdf", {p.x}) + p.x * normal_density(p.x))}; }},
    {"gelu_tanh", 1, floats, [](Arguments x) { return x[0] * normal_cdf_by_tanh(x[0]); }, gelu_tanh_gradient},
    {"softplus", 1, floats, [](Arguments x) { return softplus(x[0]); },
     [](At p) { return Partials{p.dy * sigmoid(p.x)}; }},
    {"softsign", 1, floats, [](Arguments x) { return x[0] / (abs(x[0]) + 1.0); },
     [](At p) { return Partials{p.dy * (1 - abs(p.y)) / (abs(p.x) + 1)}; }},
    {"mish", 1, floats, [](Arguments x) { return mish(x[0]); }, mish_gradient},
    {"hard_sigmoid", 3, floats, [](Arguments x) { return clamp(exact_fma(x[0], x[1], x[2]), 0, 1); },
     hard_sigmoid_gradient},
    {"hard_swish", 1, floats, [](Arguments x) { return x[0] * clamp(fma(x[0], 1.0 / 6, 0.5), 0, 1); },
     [](At p) { return Partials{where(less_equal(p.x, -3), 0, where(less(p.x, 3), p.dy * (p.x / 3 + 0.5), p.dy))}; }},

    {"add", 2, numbers, [](Arguments x) { return x[0] + x[1]; },
     [](At p) {
       return Partials{p.dy, p.dy};
     }},
    {"sub", 2, numbers, [](Arguments x) { return x[0] - x[1]; },
     [](At p) {
       return Partials{p.dy, -p.dy};
     }},
    {"mul", 2, numbers, [](Arguments x) { return x[0] * x[1]; },
     [](At p) {
       return Partials{p.dy * p.b, p.dy * p.x};
     }},
    {"div", 2, numbers, [](Arguments x) { return x[0] / x[1]; },
     [](At p) {
       return Partials{p.dy / p.b, -p.dy * (p.x / p.b / p.b)};
     }},
    {"fmod", 2, numbers, [](Arguments x) { return fmod(x[0], x[1]); },
     [](At p) {
       return Partials{p.dy, -p.dy * trunc(p.x / p.b)};
     }},
    {"remainder", 2, numbers, [](Arguments x) { return remainder(x[0], x[1]); },
     [](At p) {
       return Partials{p.dy, -p.dy * floor(p.x / p.b)};
     }},
    {"pow", 2, numbers, [](Arguments x) { return pow(x[0], x[1]); }, pow_gradient},
    {"minimum", 2, anything, [](Arguments x) { return minimum(x[0], x[1]); },
     [](At p) {
       return Partials{unless_above(p.x, p.b, p.dy), unless_above(p.b, p.x, p.dy)};
     }},
    {"maximum", 2, anything, [](Arguments x) { return maximum(x[0], x[1]); },
     [](At p) {
       return Partials{unless_above(p.b, p.x, p.dy), unless_above(p.x, p.b, p.dy)};
     }},
    {"clip", 3, numbers, [](Arguments x) { return clip(x[0], x[1], x[2]); }, clip_gradient},

    {"equal", 2, anything, [](Arguments x) { return equal(x[0], x[1]); }},
    {"not_equal", 2, anything, [](Arguments x) { return not_equal(x[0], x[1]); }},
    {"less", 2, anything, [](Arguments x) { return x[0] < x[1]; }},
    {"less_equal", 2, anything, [](Arguments x) { return x[0] <= x[1]; }},
    {"greater", 2, anything, [](Arguments x) { return x[0] > x[1]; }},
    {"greater_equal", 2, anything, [](Arguments x) { return x[0] >= x[1]; }},
    {"where", 3, anything, [](Arguments x) { return select(x[0], x[1], x[2]); },
     [](At p) {
       return Partials{Value(), where(p.x, p.dy, 0), where(p.x, 0, p.dy)};
     }},
    {"bitwise_not", 1, integers_and_booleans, [](Arguments x) { return ~x[0]; }},
    {"bitwise_and", 2, integers_and_booleans, [](Arguments x) { return x[0] & x[1]; }},
    {"bitwise_or", 2, integers_and_booleans, [](Arguments x) { return x[0] | x[1]; }},
    {"bitwise_xor", 2, integers_and_booleans, [](Arguments x) { return x[0] ^ x[1]; }},
};

}  // namespace

std::span<const ElementwiseRule> elementwise_rules() { return rules; }

}  // namespace kiln::ops

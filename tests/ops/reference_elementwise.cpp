#include <cmath>
#include <numbers>

#include "reference.hpp"

namespace kiln::test {
namespace {

double larger(double a, double b) { return std::isnan(a) || a > b ? a : b; }
double smaller(double a, double b) { return std::isnan(a) || a < b ? a : b; }
double logistic(double x) { return x < 0 ? std::exp(x) / (1 + std::exp(x)) : 1 / (1 + std::exp(-x)); }
double soft_plus(double x) { return larger(x, 0) + std::log1p(std::exp(-std::abs(x))); }
double unit_clamp(double x) { return smaller(larger(x, 0), 1); }

double floored_remainder(double a, double b) {
  const double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

}  // namespace

const std::map<std::string, ScalarRule, std::less<>>& scalar_rules() {
  using enum ScalarRule::Types;
  using std::numbers::pi;
#define KILN_SCALAR(formula) \
  [](double x, [[maybe_unused]] double a, [[maybe_unused]] double b) -> double { return formula; }
  static const std::map<std::string, ScalarRule, std::less<>> rules = {
      {"neg", {1, numbers, 0, KILN_SCALAR(-x)}},
      {"abs", {1, numbers, 0, KILN_SCALAR(std::abs(x))}},
      {"sign", {1, numbers, 0, KILN_SCALAR((x > 0) - (x < 0))}},
      {"square", {1, numbers, 0, KILN_SCALAR(x * x)}},
      {"reciprocal", {1, floats, 0, KILN_SCALAR(1 / x)}},
      {"floor", {1, numbers, 0, KILN_SCALAR(std::floor(x))}},
      {"ceil", {1, numbers, 0, KILN_SCALAR(std::ceil(x))}},
      {"round", {1, numbers, 0, KILN_SCALAR(std::nearbyint(x))}},
      {"trunc", {1, numbers, 0, KILN_SCALAR(std::trunc(x))}},
      {"sqrt", {1, floats, 0, KILN_SCALAR(std::sqrt(x))}},
      {"rsqrt", {1, floats, 2, KILN_SCALAR(1 / std::sqrt(x))}},
      {"is_nan", {1, anything, 0, KILN_SCALAR(std::isnan(x)), true}},
      {"is_inf", {1, anything, 0, KILN_SCALAR(std::isinf(x)), true}},
      {"exp", {1, floats, 4, KILN_SCALAR(std::exp(x))}},
      {"expm1", {1, floats, 3, KILN_SCALAR(std::expm1(x))}},
      {"log", {1, floats, 3, KILN_SCALAR(std::log(x))}},
      {"log1p", {1, floats, 3, KILN_SCALAR(std::log1p(x))}},
      {"erf", {1, floats, 7, KILN_SCALAR(std::erf(x))}},
      {"sin", {1, floats, 3, KILN_SCALAR(std::sin(x))}},
      {"cos", {1, floats, 3, KILN_SCALAR(std::cos(x))}},
      {"tan", {1, floats, 5, KILN_SCALAR(std::tan(x))}},
      {"asin", {1, floats, 5, KILN_SCALAR(std::asin(x))}},
      {"acos", {1, floats, 5, KILN_SCALAR(std::acos(x))}},
      {"atan", {1, floats, 5, KILN_SCALAR(std::atan(x))}},
      {"sinh", {1, floats, 5, KILN_SCALAR(std::sinh(x))}},
      {"cosh", {1, floats, 5, KILN_SCALAR(std::cosh(x))}},
      {"tanh", {1, floats, 3, KILN_SCALAR(std::tanh(x))}},
      {"asinh", {1, floats, 5, KILN_SCALAR(std::asinh(x))}},
      {"acosh", {1, floats, 5, KILN_SCALAR(std::acosh(x))}},
      {"atanh", {1, floats, 5, KILN_SCALAR(std::atanh(x))}},
      {"relu", {1, numbers, 0, KILN_SCALAR(larger(0, x))}},
      {"leaky_relu", {2, numbers, 0, KILN_SCALAR(x > 0 ? x : a * x)}},
      {"elu", {2, floats, 3, KILN_SCALAR(x < 0 ? a * std::expm1(x) : x)}},
      {"celu", {2, floats, 5, KILN_SCALAR(x < 0 ? a * std::expm1(x / a) : x)}},
      {"selu", {3, floats, 5, KILN_SCALAR(b * (x < 0 ? a * std::expm1(x) : x))}},
      {"sigmoid", {1, floats, 4, KILN_SCALAR(logistic(x))}},
      {"log_sigmoid", {1, floats, 5, KILN_SCALAR(-soft_plus(-x))}},
      {"silu", {1, floats, 5, KILN_SCALAR(x * logistic(x))}},
      {"normal_cdf", {1, floats, 1, KILN_SCALAR(std::erfc(-x / std::sqrt(2)) / 2)}},
      {"gelu", {1, floats, 1, KILN_SCALAR(x * (std::erfc(-x / std::sqrt(2)) / 2))}},
      {"gelu_tanh",
       {1, floats, 1, KILN_SCALAR(x / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x))))}},
      {"softplus", {1, floats, 5, KILN_SCALAR(soft_plus(x))}},
      {"softsign", {1, floats, 2, KILN_SCALAR(x / (1 + std::abs(x)))}},
      {"mish", {1, floats, 7, KILN_SCALAR(x * std::tanh(soft_plus(x)))}},
      {"hard_sigmoid", {3, floats, 1, KILN_SCALAR(unit_clamp(std::fma(a, x, b)))}},
      {"hard_swish", {1, floats, 1, KILN_SCALAR(x * unit_clamp(x / 6 + 0.5))}},
      {"add", {2, numbers, 0, KILN_SCALAR(x + a)}},
      {"sub", {2, numbers, 0, KILN_SCALAR(x - a)}},
      {"mul", {2, numbers, 0, KILN_SCALAR(x * a)}},
      {"div", {2, numbers, 0, KILN_SCALAR(x / a)}},
      {"fmod", {2, numbers, 0, KILN_SCALAR(std::fmod(x, a))}},
      {"remainder", {2, numbers, 0, KILN_SCALAR(floored_remainder(x, a))}},
      {"pow", {2, numbers, 8, KILN_SCALAR(std::pow(x, a))}},
      {"minimum", {2, anything, 0, KILN_SCALAR(smaller(x, a))}},
      {"maximum", {2, anything, 0, KILN_SCALAR(larger(x, a))}},
      {"clip", {3, numbers, 0, KILN_SCALAR(smaller(larger(x, a), b))}},
      {"equal", {2, anything, 0, KILN_SCALAR(x == a), true}},
      {"not_equal", {2, anything, 0, KILN_SCALAR(x != a), true}},
      {"less", {2, anything, 0, KILN_SCALAR(x < a), true}},
      {"less_equal", {2, anything, 0, KILN_SCALAR(x <= a), true}},
      {"greater", {2, anything, 0, KILN_SCALAR(x > a), true}},
      {"greater_equal", {2, anything, 0, KILN_SCALAR(x >= a), true}},
      {"where", {3, anything, 0, KILN_SCALAR(x != 0 ? a : b)}},
      {"bitwise_not", {1, bits, 0, KILN_SCALAR(-1 - x)}},
      {"bitwise_and", {2, bits, 0, KILN_SCALAR(std::llround(x) & std::llround(a))}},
      {"bitwise_or", {2, bits, 0, KILN_SCALAR(std::llround(x) | std::llround(a))}},
      {"bitwise_xor", {2, bits, 0, KILN_SCALAR(std::llround(x) ^ std::llround(a))}},
  };
#undef KILN_SCALAR
  return rules;
}

Array elementwise(std::string_view name, const Arrays& operands) {
  const ScalarRule& rule = scalar_rules().find(name)->second;
  DType type = f64;
  Dims shape;
  for (const Array& operand : operands) {
    shape = broadcast(shape, operand.shape);
    if (!operand.is_number) type = operand.dtype;
  }
  return Array::generate(rule.gives_boolean ? boolean : type, shape, [&](const Dims& index) -> double {
    const auto at = [&](int i) { return i < rule.arity ? operands[i][index] : 0; };
    if (type == boolean && name == "bitwise_not") return at(0) == 0;
    const double result = rule.function(at(0), at(1), at(2));
    // Integers give 0 when divided by 0.
    return is_float(type) || std::isfinite(result) ? result : 0;
  });
}

Array cast(const Array& x, DType dtype) { return {dtype, x.shape, x.values}; }

}  // namespace kiln::test

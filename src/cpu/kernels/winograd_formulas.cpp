#include "cpu/kernels/winograd_formulas.hpp"

#include <cmath>
#include <functional>

namespace kiln::cpu {
namespace {

using expr::Expr;
using Numbers = std::vector<double>;
using Line = std::vector<Expr>;

/// The points are 0, these with both signs, and infinity. 5/8 and 3/2 have half the error of the usual 1 and 2.
Numbers positive_points(int outputs) { return outputs == 2 ? Numbers{1} : Numbers{0.625, 1.5}; }

/// The coefficients of the product of (x - p) over the finite points other than `skipped`.
Numbers vanishing_polynomial(int outputs, double skipped) {
  Numbers points = {0}, product = {1};
  for (double point : positive_points(outputs)) points.insert(points.end(), {point, -point});
  for (double point : points) {
    if (point == skipped) continue;
    product.insert(product.begin(), 0);
    for (size_t i = 0; i + 1 < product.size(); ++i) product[i] -= point * product[i + 1];
  }
  return product;
}

double value_at(const Numbers& polynomial, double x) {
  double value = 0;
  for (size_t i = polynomial.size(); i-- > 0;) value = value * x + polynomial[i];
  return value;
}

/// The sum of factors[i] * terms[i] over i = first, first + step and so on, begun with a term that needs no product.
Expr weighted_sum(const Numbers& factors, const Line& terms, size_t first = 0, size_t step = 1) {
  Expr sum;
  for (const bool units : {true, false})
    for (size_t i = first; i < factors.size(); i += step) {
      if (factors[i] == 0 || (factors[i] == 1) != units) continue;
      if (!sum.formula)
        sum = units ? terms[i] : terms[i] * factors[i];
      else
        sum = units ? sum + terms[i] : factors[i] == -1 ? sum - terms[i] : fma(terms[i], factors[i], sum);
    }
  return sum;
}

/// The rows for p and -p differ only in the sign of their odd terms, so they share both halves.
void add_pair(Line& results, Numbers row, const Line& terms) {
  const double odd_scale = row[row.size() / 2 * 2 - 1];
  for (size_t i = 1; i < row.size(); i += 2) row[i] /= odd_scale;
  const Line halves = {weighted_sum(row, terms, 0, 2), weighted_sum(row, terms, 1, 2)};
  results.insert(results.end(), {weighted_sum({1, odd_scale}, halves), weighted_sum({1, -odd_scale}, halves)});
}

/// The weights' transform divides by the other points' distances, and the output's does not.
double scale_at(int outputs, double point, bool is_of_taps) {
  return is_of_taps ? 1 / value_at(vanishing_polynomial(outputs, point), point) : 1;
}

/// A polynomial's values at the points.
template <bool is_of_taps>
Line evaluate(int outputs, const Line& coefficients) {
  Line results = {weighted_sum({scale_at(outputs, 0, is_of_taps)}, coefficients)};
  for (double p : positive_points(outputs)) {
    Numbers powers = {scale_at(outputs, p, is_of_taps)};
    while (powers.size() < coefficients.size()) powers.push_back(powers.back() * p);
    add_pair(results, powers, coefficients);
  }
  results.push_back(coefficients.back());
  return results;
}

Line transform_input(int outputs, const Line& pixels) {
  Line results = {weighted_sum(vanishing_polynomial(outputs, 0), pixels)};
  for (double p : positive_points(outputs)) add_pair(results, vanishing_polynomial(outputs, p), pixels);
  results.push_back(weighted_sum(vanishing_polynomial(outputs, INFINITY), pixels));
  return results;
}

/// The transpose of `evaluate`.
template <bool is_of_taps>
Line sum_powers(int outputs, const Line& products) {
  Line results;
  const int count = is_of_taps ? 3 : outputs;
  for (int power = 0; power < count; ++power) {
    Numbers factors = {power == 0 ? scale_at(outputs, 0, is_of_taps) : 0.0, power == count - 1 ? 1.0 : 0.0};
    Line terms = {products.front(), products.back()};
    size_t next = 1;
    for (double p : positive_points(outputs)) {
      factors.push_back(std::pow(p, power) * scale_at(outputs, p, is_of_taps));
      terms.push_back(power % 2 ? products[next] - products[next + 1] : products[next] + products[next + 1]);
      next += 2;
    }
    results.push_back(weighted_sum(factors, terms));
  }
  return results;
}

/// Transforms each column of a square, and then each row. Nodes are in a good order to compute them in.
expr::Formula in_both_directions(int outputs, int side, Line (*transform)(int, const Line&)) {
  expr::Formula formula;
  std::vector<Line> columns;
  for (int column = 0; column < side; ++column) {
    Line line;
    for (int row = 0; row < side; ++row) line.push_back(formula.load(row * side + column, f32));
    columns.push_back(transform(outputs, line));
  }
  for (size_t row = 0; row < columns[0].size(); ++row) {
    Line line;
    for (const Line& column : columns) line.push_back(column[row]);
    for (Expr result : transform(outputs, line)) formula.results.push_back(result.id);
  }
  return formula;
}

}  // namespace

expr::Formula winograd_weights_formula(int outputs) { return in_both_directions(outputs, 3, evaluate<true>); }
expr::Formula winograd_input_formula(int outputs) { return in_both_directions(outputs, outputs + 2, transform_input); }
expr::Formula winograd_output_formula(int outputs) {
  return in_both_directions(outputs, outputs + 2, sum_powers<false>);
}
expr::Formula winograd_gradient_formula(int outputs) { return in_both_directions(outputs, outputs, evaluate<false>); }
expr::Formula winograd_taps_formula(int outputs) { return in_both_directions(outputs, outputs + 2, sum_powers<true>); }

}  // namespace kiln::cpu

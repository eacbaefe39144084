// Each node here is one instruction in an inner loop, so the forms are chosen for the fewest nodes. The f32
// coefficients are minimax fits, whose stated errors leave out rounding; f64 takes Taylor series.
#include "expr/math.hpp"

#include <cmath>
#include <limits>
#include <numbers>
#include <utility>
#include <vector>

namespace kiln::expr {
namespace {

using std::numbers::ln2, std::numbers::pi;
constexpr double infinity = std::numeric_limits<double>::infinity();

/// From the constant term up.
using Coefficients = std::vector<double>;

struct Format {
  DType integer;
  int fraction_bits, exponent_bias;
};

bool is_single(Expr x) { return x.type() == f32; }
double by_type(Expr x, double for_f32, double for_f64) { return is_single(x) ? for_f32 : for_f64; }
Format format_of(Expr x) { return is_single(x) ? Format{s32, 23, 127} : Format{s64, 52, 1023}; }

/// Adding this rounds a small number to a whole one, and leaves that in the sum's low bits.
double rounder(Expr x) { return std::ldexp(1.5, format_of(x).fraction_bits); }

Expr polynomial(Expr x, const Coefficients& coefficients) {
  auto next = coefficients.rbegin();
  Expr sum = x.like(*next++);
  if (sum.number() == 1) sum = x + *next++;
  while (next != coefficients.rend()) sum = fma(sum, x, *next++);
  return sum;
}

/// For a divisor that is NaN or far from 0 and infinity, so that a target may multiply by its reciprocal.
Expr moderate_quotient(Expr a, Expr b) {
  return a.formula->add({Op::div, a.type(), {static_cast<int16_t>(a.id), static_cast<int16_t>(b.id), -1}, 1});
}

Expr rational(Expr x, const Coefficients& numerator, const Coefficients& denominator) {
  const Expr top = polynomial(x, numerator);
  return moderate_quotient(top, polynomial(x, denominator));
}

Coefficients series(int count, double (*term)(int k)) {
  Coefficients terms;
  for (int k = 0; k < count; ++k) terms.push_back(term(k));
  return terms;
}

double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }
double alternating(int k) { return k % 2 ? -1 : 1; }

// Exponentials

/// A number written as n * step + rest, with n whole and the rest at most half a step.
struct Split {
  Expr power;  // 2^(n + shift), or 0 where that is just below the normal range.
  Expr rest;
};

/// The step is ln 2 times a power of two. `precisely` adds a term for the part of it that the type can't hold, which
/// matters when n is large.
Split split(Expr x, double step, int shift = 0, bool precisely = false) {
  const Format format = format_of(x);
  const double offset = rounder(x) + format.exponent_bias + shift;
  const Expr biased = fma(x, 1 / step, offset), n = biased - offset;
  const Expr power = bitcast(bitcast(biased, format.integer) << format.fraction_bits, x.type());
  if (!precisely) return {power, fma(n, -step, x)};
  // The head is so short that its product with n is exact, with or without a fused multiply-add.
  const double scale = step / ln2, head = by_type(x, 0x1.62e4p-1, 0x1.62e42feep-1);
  const double tail = ln2 - head + 2.3190468138462996e-17;
  return {power, fma(n, -scale * tail, fma(n, -scale * head, x))};
}

Split split_precisely(Expr x, double step, int shift = 0) { return split(x, step, shift, true); }

/// (e^r - 1) / r, for |r| up to ln 2 / 2. In f32 it gives e^r - 1 to 1.3e-8, relative.
Coefficients exp_slope(Expr r) {
  if (is_single(r)) return {1, 0.49999997, 0.166665435, 0.0416672006, 0.00836652704, 0.00138825201};
  return series(13, [](int k) { return 1 / factorial(k + 1); });
}

/// One term shorter in f32, where it gives e^r to 9.2e-8, relative.
Coefficients short_exp_slope(Expr r) {
  return is_single(r) ? Coefficients{0.999999702, 0.499991477, 0.166676372, 0.0418980196, 0.00829029735} : exp_slope(r);
}

/// factor * e^(rate * r), with both numbers folded into the coefficients.
Expr small_exp(Expr r, Coefficients slope, double factor, double rate) {
  slope.insert(slope.begin(), 1);
  for (double& coefficient : slope) coefficient *= std::exchange(factor, factor * rate);
  return polynomial(r, slope);
}

/// e^(x / 2). It is always normal, and its square overflows and underflows as e^x does.
Expr root_of_exp(Expr x) {
  const auto [power, rest] = split_precisely(clamp(x, by_type(x, -105, -750), by_type(x, 90, 712)), 2 * ln2);
  return small_exp(rest, exp_slope(x), 1, 0.5) * power;
}

Expr half_exp(Expr x) {
  const Expr root = root_of_exp(x);
  return root * 0.5 * root;
}

/// Scaling by 2^shift keeps a power of two normal for as long as e^x has not rounded to 0, which it has at `lowest`.
struct DenormalRange {
  int shift;
  double lowest;
};

DenormalRange denormal_range(Expr x) {
  const Format format = format_of(x);
  const int shift = format.fraction_bits + 1;
  return {shift, -(format.exponent_bias + shift) * ln2};
}

// Logarithms

/// log(1 + f) / f, for 1 + f from sqrt(1/2) to sqrt(2). In f32 the relative error is 3e-8.
Expr log_slope(Expr f) {
  if (is_single(f))
    return polynomial(f, {1, -0.499999911, 0.333339512, -0.250017554, 0.199620724, -0.165705085, 0.149179742,
                          -0.143075213, 0.087348409});
  const Expr inverse = 1.0 / (f + 2.0), s = f * inverse;
  return inverse * polynomial(s * s, series(11, [](int k) { return 2.0 / (2 * k + 1); }));
}

// Powers

Expr whole_power(Expr base, uint64_t exponent) {
  if (exponent < 2) return exponent ? base : base.like(1);
  const Expr root = whole_power(base, exponent / 2);
  return exponent % 2 ? root * root * base : root * root;
}

Expr integer_pow(Expr base, Expr exponent) {
  if (exponent.is_constant() && exponent.number() >= 0) return whole_power(base, exponent.node().bits);
  Expr result = base.like(1), square = base;
  for (int bit = 0; bit < 8 * size_of(base.type()) - 1; ++bit) {
    if (bit > 0) square = square * square;
    result = select(equal(exponent & exponent.like_bits(uint64_t{1} << bit), 0.0), result, result * square);
  }
  return select((exponent < 0.0) & not_equal(abs(base), 1.0), 0.0, result);
}

Expr general_pow(Expr x, Expr y) {
  const Expr is_whole = equal(floor(y), y), half = y * 0.5;
  Expr magnitude = exp(y * log(abs(x)));
  // Whole powers of whole numbers come out exact, so that they survive a cast to an integer.
  magnitude = select(is_whole & (y > 0.0) & equal(floor(x), x), round(magnitude), magnitude);
  magnitude = select(equal(y, 0.0) | equal(x, 1.0) | (equal(x, -1.0) & is_whole), 1.0, magnitude);
  const Expr of_fraction = select((x < 0.0) & (x > -infinity), std::nan(""), magnitude);
  return select(is_whole, select(equal(floor(half), half), magnitude, with_sign_of(magnitude, x)), of_fraction);
}

// Trigonometry

/// x - turns * pi, with pi in three parts so that the product loses nothing.
Expr minus_half_turns(Expr x, Expr turns) {
  x = exact_fma(turns, -pi, x);
  x = exact_fma(turns, by_type(x, 8.742277657347586e-8, -1.2246467991473532e-16), x);
  return fma(turns, by_type(x, 3.4302490200117637e-15, 2.9947698097183397e-33), x);
}

/// sin(x + phase * pi), for a phase of 0 or 1/2.
Expr shifted_sin(Expr x, double phase) {
  // The quotient of a large x has too few bits to pick the nearest half turn, so whole turns go first.
  const Expr whole_turns = select(abs(x) > by_type(x, 0x1p19, 0x1p46), round(x * (0.5 / pi)), 0.0);
  x = minus_half_turns(x, whole_turns + whole_turns);
  const Expr biased = fma(x, 1 / pi, phase) + rounder(x);
  const Expr r = clamp(minus_half_turns(x, biased - rounder(x) - phase), -1.65, 1.65), z = r * r;
  // (sin(r) / r - 1) / r^2, for |r| up to 1.65. The f32 fit (7.9e-9, relative) is nudged so that cos(0) is 1.
  const Coefficients terms = is_single(x) ? Coefficients{-0.166666567, 0.00833300501, -0.000198046866, 2.59418766e-6}
                                          : series(10, [](int k) { return -alternating(k) / factorial(2 * k + 3); });
  const Expr sign = bitcast(bitcast(biased, format_of(x).integer) << (8 * size_of(x.type()) - 1), x.type());
  return clamp(fma(r * z, polynomial(z, terms), r), -1, 1) ^ sign;
}

/// An S-shaped curve is x * slope(x^2) up to a limit. Holding the slope from there on lets the product run into the
/// caller's clamp, so that the tails are exact however a target rounds.
Expr held_slope(Expr x, double limit, const Coefficients& numerator, const Coefficients& denominator) {
  return rational(min_or_second(limit * limit, x * x), numerator, denominator);
}

/// Such a curve from 0 to 1. Its last node says which it is, for a target that has a quicker way.
Expr distribution(Expr x, Expr slope, uint64_t which) {
  const Expr above_zero = max_or_second(0.0, fma(x, slope, 0.5));
  return x.formula->add(
      {Op::min, f32, {static_cast<int16_t>(x.like(1).id), static_cast<int16_t>(above_zero.id), -1}, which});
}

}  // namespace

Expr with_sign_of(Expr magnitude, Expr x) { return magnitude | (x & x.like(-0.0)); }
Expr clamp(Expr x, double low, double high) { return min_or_second(high, max_or_second(low, x)); }
Expr is_inf(Expr x) { return is_float(x.type()) ? equal(abs(x), infinity) : x.formula->constant(boolean, 0); }

Expr exp(Expr x) {
  const Expr root = root_of_exp(x);
  return root * root;
}

Expr exp_of_nonpositive(Expr x) {
  // With half the power and twice the polynomial, the power becomes 0 before the product can be denormal.
  const auto [power, rest] = split(max_or_second((1 - format_of(x).exponent_bias) * ln2, x), ln2, -1);
  return small_exp(rest, short_exp_slope(x), 2, 1) * power;
}

Expr expm1_of_nonpositive(Expr x) {
  const auto [power, rest] = split(max_or_second(-40.0, x), ln2);
  return fma(rest * power, polynomial(rest, exp_slope(x)), power - 1.0);
}

Expr expm1(Expr x) {
  // Halved until the end, since the power alone would overflow just before the result does.
  const auto [half_power, rest] = split_precisely(clamp(x, -40, by_type(x, 89, 710)), ln2, -1);
  const Expr half = fma(rest * polynomial(rest, exp_slope(x)), half_power, half_power - 0.5);
  return select(abs(x) < 0x1p-60, x, half + half);
}

Expr log(Expr x) {
  const auto [integer, fraction_bits, exponent_bias] = format_of(x);
  const auto number = [&, type = integer](int64_t value) { return x.formula->integer(type, value); };
  const int64_t lowest_normal = int64_t{1} << fraction_bits;
  const Expr bits = bitcast(x, integer), root_half = bitcast(x.like(std::sqrt(0.5)), integer);
  // Converting a denormal's bits to a float normalizes them. For any other x, `low` is a constant that cancels.
  const Expr low = min_or_second(bits, number(lowest_normal));
  const Expr scaled = bitcast(convert(low, x.type()), integer) + (bits - low);
  // x = 2^exponent * (1 + f), with 1 + f from sqrt(1/2) to sqrt(2).
  const Expr shifted = scaled - (root_half + number((exponent_bias + fraction_bits - 1) * lowest_normal));
  const Expr exponent = convert(shift_right_signed(shifted, fraction_bits), x.type());
  const Expr f = bitcast((shifted & number(lowest_normal - 1)) + root_half, x.type()) - 1.0;
  // This is ln 2, unless x is infinite, negative or NaN; then it gives the result.
  const Expr step = fma(sqrt(x), by_type(x, 1e-30, 1e-200), ln2);
  return select(equal(x, 0.0), -infinity, fma(f, log_slope(f), exponent * step));
}

Expr log1p(Expr x) {
  const Expr sum = x + 1.0, lost = (x - (sum - 1.0)) / sum;
  return select(equal(sum, 1.0), x, log(sum) + select(is_nan(lost), 0.0, lost));
}

Expr pow(Expr base, Expr exponent) {
  if (!is_float(base.type())) return integer_pow(base, exponent);
  const double y = exponent.is_constant() ? exponent.number() : infinity, size = std::abs(y);
  if (size > 8 || (y * 2 != std::floor(y * 2) && y != -0.75))
    return convert(general_pow(convert(base, f64), convert(exponent, f64)), base.type());

  const auto whole = static_cast<uint64_t>(size);
  const auto signed_power = [&](Expr power) { return y < 0 ? 1.0 / power : power; };
  if (size == std::floor(size)) return signed_power(whole_power(base, whole));
  if (size == 0.5) return signed_power(sqrt(base));
  const Expr root = sqrt(select(equal(base, -infinity), infinity, base + 0.0));
  return signed_power(root * (y == -0.75 ? sqrt(root) : whole_power(abs(base), whole)));
}

Expr fmod(Expr a, Expr b) {
  if (!is_float(a.type())) return a % b;
  // Each round is exact, and takes off as many bits of the quotient as the type holds.
  const Expr dividend = abs(a), divisor = abs(b);
  Expr rest = dividend;
  for (int i = 0; i < (is_single(a) ? 3 : 2); ++i) rest = exact_fma(trunc(rest / divisor), -divisor, rest);
  rest = select(rest < 0.0, rest + divisor, rest);
  return select(dividend < divisor, a, with_sign_of(rest, a));
}

Expr sin(Expr x) { return select(equal(x, 0.0), x, shifted_sin(x, 0)); }
Expr cos(Expr x) { return shifted_sin(x, 0.5); }

Expr atan(Expr x) {
  // Turns by the nearest multiple of pi / 4, which leaves a tangent of at most tan(pi / 8).
  const Expr a = abs(x), is_steep = a > std::numbers::sqrt2 + 1, is_flat = a < std::numbers::sqrt2 - 1;
  const Expr t = select(is_flat, a, select(is_steep, -1.0, a - 1.0) / select(is_steep, a, a + 1.0));
  const Expr turn = select(is_flat, 0.0, select(is_steep, a.like(pi / 2), pi / 4));
  const Coefficients terms = series(is_single(x) ? 9 : 20, [](int k) { return alternating(k) / (2 * k + 1); });
  return with_sign_of(fma(t, polynomial(t * t, terms), turn), x);
}

Expr sinh(Expr x) {
  const Expr a = abs(x), e = expm1(a);
  return with_sign_of(select(a > 40.0, half_exp(a), select(a < 0x1p-60, a, (e + e / (e + 1.0)) * 0.5)), x);
}

Expr cosh(Expr x) {
  const Expr half = half_exp(abs(x));
  return half + 0.25 / half;
}

Expr tanh(Expr x) {
  if (!is_single(x)) {
    const Expr e = expm1(min_or_second(20.0, abs(x)) * 2.0);
    return with_sign_of(e / (e + 2.0), x);
  }
  // The addition theorem, with tanh(n ln 2 / 2) = (2^n - 1) / (2^n + 1).
  const auto [power, rest] = split(min_or_second(10.0, abs(x)), ln2 / 2);
  // Relative error 5.5e-8, for |rest| up to ln 2 / 4.
  const Expr small = rest * polynomial(rest * rest, {1, -0.33331275, 0.131107509});
  const Expr below = power - 1.0, above = power + 1.0;
  return with_sign_of(fma(above, small, below) / fma(below, small, above), x);
}

Expr erf(Expr x) {
  // The fits' relative errors are 1.4e-8 and 5.6e-15.
  const Expr slope =
      is_single(x)
          ? held_slope(x, 3.85, {29133.1738, 4851.31885, 1354.96069, 94.8583603, 7.37577057, 0.0544322245},
                       {25818.6035, 12905.5586, 2920.85742, 381.73053, 29.5758419, 1})
          : held_slope(x, 5.9,
                       {1.1283791670955154, 0.19240602194781586, 0.06003819706672485, 0.0051305831863142845,
                        0.0006481088891769874, 3.1980930763617955e-05, 2.0645974898843873e-06, 4.7047742892091225e-08,
                        1.2702470627181254e-09, -3.402134308204037e-11, -6.923201753600792e-13, -7.365118869415648e-16},
                       {1.0, 0.5038487306030044, 0.12115704366037845, 0.01835719294955661, 0.0019445001722000106,
                        0.00015042412258210755, 8.550744839428485e-06, 3.433659762964276e-07, 8.270128459340917e-09,
                        2.4542529743585306e-11, -7.103738252572763e-12, -3.489975932072698e-14});
  return clamp(x * slope, -1, 1);
}

Expr sigmoid(Expr x) {
  // 2^n / (2^n + e^-rest), with both scaled up so that the quotient can be denormal.
  const auto [shift, lowest] = denormal_range(x);
  const auto [power, rest] = split_precisely(clamp(x, lowest, 40), ln2, shift);
  return moderate_quotient(power, power + small_exp(rest, short_exp_slope(x), std::ldexp(1, shift), -1));
}

Expr softplus(Expr x) {
  const auto [shift, lowest] = denormal_range(x);
  const auto [power, rest] = split_precisely(max_or_second(lowest, x | x.like(-0.0)), ln2, shift);
  const Expr e = small_exp(rest, short_exp_slope(x), std::ldexp(1, -shift), 1) * power, line = max_or_second(0.0, x);
  if (!is_single(x)) return line + log1p(e);
  // log(1 + e) / e from 0 to 1, with a relative error of 1.9e-8.
  return fma(e, rational(e, {1, 0.867192805, 0.123764038}, {1, 1.36719084, 0.47405827, 0.0310944673}), line);
}

Expr normal_cdf(Expr x) {
  if (!is_single(x)) return fma(erf(x * std::sqrt(0.5)), 0.5, 0.5);
  // Absolute error 6.6e-8.
  const Expr slope = held_slope(x, 5.2, {822702.125, 99947.8594, 11215.6055, 621.285645, 11.5707235},
                                {2062209.38, 594225.625, 75612.5547, 5426.14844, 222.363556, 1});
  return distribution(x, slope, 1);
}

Expr normal_cdf_by_tanh(Expr x) {
  if (!is_single(x)) return sigmoid(x * fma(x * x, 0.044715, 1.0) * std::sqrt(8 / pi));
  // Absolute error 3.4e-8.
  const Expr slope = held_slope(x, 4.9, {915464, 81129.2812, 8256.5293, 349.47995, 10.0759811},
                                {2294728.5, 587704.5, 60460.043, 3117.22607, 158.102448, 1});
  return distribution(x, slope, 2);
}

}  // namespace kiln::expr

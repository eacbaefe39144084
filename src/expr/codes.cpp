#include "expr/codes.hpp"

#include <cmath>

namespace kiln::expr {
namespace {

constexpr int f32_mantissa = 23, f32_bias = 127;

/// Codes are given without their sign.
struct Minifloat {
  int mantissa, bias;
  int overflow, nan;
  double highest;

  double least() const { return std::ldexp(1, 1 - bias - mantissa); }
  int dropped_bits() const { return f32_mantissa - mantissa; }
  int rebias() const { return (f32_bias - bias) << f32_mantissa; }
};

Minifloat minifloat(DType type) {
  if (type == f8e4m3) return {3, 7, 0x7f, 0x7f, 448};
  return type == f8e5m2 ? Minifloat{2, 15, 0x7c, 0x7e, 57344} : Minifloat{1, 1, 7, 7, 6};
}

}  // namespace

Limits limits_of(DType type) {
  if (is_float_code(type)) return {-minifloat(type).highest, minifloat(type).highest};
  const double count = std::ldexp(1, bit_count(type));
  return type == u4 || type == u8 || type == u16 ? Limits{0, count - 1} : Limits{-count / 2, count / 2 - 1};
}

Expr decode(Expr x, DType type) {
  if (type == u4) return x & 15;
  if (type == s4) return shift_right_signed(x << 28, 28);
  if (!is_code(type)) return x;
  const Minifloat format = minifloat(type);
  const int sign_place = bit_count(type) - 1;
  const Expr code = x & ((1 << sign_place) - 1);
  // Read as a normal number, a denormal code gives the mean of its value and of the least normal one.
  const Expr as_normal = bitcast((code << format.dropped_bits()) + format.rebias(), f32);
  Expr magnitude = min_or_second(as_normal, fma(as_normal, 2, -std::ldexp(1, 1 - format.bias)));
  if (type == f8e5m2) magnitude = select(equal(code, format.overflow), INFINITY, magnitude);
  if (type != f4e2m1) magnitude = select(code > format.overflow - (type == f8e4m3), NAN, magnitude);
  return magnitude | bitcast(x >> sign_place << 31, f32);
}

Expr encode(Expr x, DType type) {
  if (!is_code(type)) return convert(x, type);
  if (!is_float_code(type)) return convert(x, s32) & 15;
  const Minifloat format = minifloat(type);
  const Expr value = convert(x, f32), magnitude = abs(value), bits = bitcast(magnitude, s32);
  const int dropped = format.dropped_bits();
  const Expr normal = (bits + (bits >> dropped & 1) + ((1 << (dropped - 1)) - 1 - format.rebias())) >> dropped;
  const Expr code =
      select(magnitude < std::ldexp(1, 1 - format.bias), convert(round(magnitude * (1 / format.least())), s32),
             min_or_second(normal, format.overflow));
  return select(is_nan(value), format.nan, code) | (bitcast(value, s32) >> 31 << (bit_count(type) - 1));
}

}  // namespace kiln::expr

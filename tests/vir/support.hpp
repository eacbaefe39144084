#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "cpu/kernel.hpp"
#include "cpu/machine.hpp"
#include "cpu/vir/builder.hpp"
#include "expr/scalar.hpp"

namespace kiln::cpu::vir {

using expr::Bits;
using expr::Op;

constexpr DType storage_types[] = {f32, f64, f16, bf16, s8, u8, s16, u16, s32, s64, boolean};

inline int64_t word(const void* pointer) { return reinterpret_cast<int64_t>(pointer); }
inline int lanes_of(DType type) { return machine().lanes(lane_bytes(type)); }

/// Equal bits, or both NaN: which NaN comes out is up to the target.
inline bool same(DType type, Bits a, Bits b) {
  return a == b || (is_float(type) && std::isnan(expr::number_of(type, a)) && std::isnan(expr::number_of(type, b)));
}

/// Values of a compute type at which some operation or conversion changes its ways.
inline std::vector<Bits> special_values(DType type) {
  if (type == boolean) return {0, 1};
  std::vector<Bits> values;
  if (is_float(type)) {
    for (double value : {0.0,
                         1.0,
                         0.5,
                         1.5,
                         2.5,
                         0.1,
                         1e-40,
                         1e-310,
                         6e-8,
                         0x1.01p0,
                         0x1.03p0,
                         0x1.002p0,
                         65504.0,
                         65520.0,
                         0x1p31 - 0.5,
                         0x1p31,
                         0x1p31 + 1,
                         0x1p32 + 3.5,
                         0x1.23456789abcdp52,
                         0x1p63 - 1024,
                         0x1p63,
                         3.4e38,
                         1e300,
                         std::numeric_limits<double>::infinity(),
                         std::nan("")})
      for (double sign : {1.0, -1.0}) values.push_back(expr::bits_of(type, std::copysign(value, sign)));
    values.push_back(type == f32 ? 0x7f800001 : 0x7ff0000000000001);
    values.push_back(type == f32 ? 0x7fffffff : 0x7fffffffffffffff);
    return values;
  }
  // The last three sit beside ties of f32 that rounding to f64 first would land on.
  for (int64_t value : std::initializer_list<int64_t>{0, 1, 2, 7, 127, 128, 256, 32768, 65537, 16777217, INT32_MAX,
                                                      0x100000000, 0x123456789abcdef, INT64_MAX, 0x20000020000001,
                                                      0x4000004000000001, 0x400000bfffffffff})
    for (int64_t signed_value : {value, -value, ~value}) values.push_back(expr::bits_of_integer(type, signed_value));
  return values;
}

}  // namespace kiln::cpu::vir

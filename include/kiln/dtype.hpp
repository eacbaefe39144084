#pragma once

#include <cstdint>
#include <kiln/error.hpp>
#include <string_view>
#include <type_traits>

namespace kiln {

/// How a tensor's elements are stored. A boolean takes one byte; any byte but 0 is true.
/// The types after `boolean` are codes: each lies in the low bits of a byte of its own, and is only stored and moved
/// until `cast` or `dequantize` makes it a number.
enum class DType : uint8_t { f32, f64, f16, bf16, s8, u8, s16, u16, s32, s64, boolean, f8e4m3, f8e5m2, f4e2m1, s4, u4 };
using enum DType;
inline constexpr int dtype_count = static_cast<int>(u4) + 1;

constexpr int size_of(DType type) {
  constexpr int sizes[] = {4, 8, 2, 2, 1, 1, 2, 2, 4, 8, 1, 1, 1, 1, 1, 1};
  return sizes[static_cast<int>(type)];
}

constexpr bool is_float(DType type) { return type <= bf16; }
constexpr bool is_integer(DType type) { return type >= s8 && type <= s64; }
constexpr bool is_code(DType type) { return type > boolean; }

constexpr std::string_view name_of(DType type) {
  constexpr std::string_view names[] = {"f32", "f64", "f16",     "bf16",   "s8",     "u8",     "s16", "u16",
                                        "s32", "s64", "boolean", "f8e4m3", "f8e5m2", "f4e2m1", "s4",  "u4"};
  return names[static_cast<int>(type)];
}

/// The element type that stores a C++ type.
template <class T>
constexpr DType dtype_of() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8 && (std::is_signed_v<T> || sizeof(T) <= 2),
                "Kiln has no element type for T");
  if (std::is_same_v<std::remove_cv_t<T>, bool>) return boolean;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? f32 : f64;
  if (std::is_unsigned_v<T>) return sizeof(T) == 1 ? u8 : u16;
  return sizeof(T) == 1 ? s8 : sizeof(T) == 2 ? s16 : sizeof(T) == 4 ? s32 : s64;
}

}  // namespace kiln

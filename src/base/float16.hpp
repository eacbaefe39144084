// Conversions between f32 and the 16-bit floats, rounding to nearest even.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace kiln {

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return static_cast<uint16_t>(bits >> 16 | 0x40);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

inline float f16_to_float(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16, magnitude = (bits & 0x7fffU) << 13;
  if (magnitude >= 0x0f800000) return std::bit_cast<float>(sign | magnitude | 0x7f800000);
  // Scaling rebiases the exponent and normalizes denormals.
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112F));
}

inline uint16_t float_to_f16(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const float magnitude = std::abs(value);
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  if (std::isnan(value)) return static_cast<uint16_t>(sign | 0x7e00 | (bits >> 13 & 0x3ff));
  if (magnitude >= 65520.0F) return static_cast<uint16_t>(sign | 0x7c00);
  // Adding 0.5 leaves a denormal's rounded significand in the low bits.
  if (magnitude < 0x1p-14F) return static_cast<uint16_t>(sign | (std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7ff));
  return static_cast<uint16_t>(sign | (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13);
}

}  // namespace kiln

#include "expr/scalar.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/errors.hpp"
#include "base/float16.hpp"

namespace kiln::expr {
namespace {

template <class T>
using Unsigned = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class T>
T from_bits(Bits bits) {
  return std::bit_cast<T>(static_cast<Unsigned<T>>(bits));
}

template <class T>
Bits to_bits(T value) {
  return std::bit_cast<Unsigned<T>>(value);
}

template <class T>
T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
T truncate(double value) {
  constexpr T lowest = std::numeric_limits<T>::min();
  return value >= static_cast<double>(lowest) && value < -static_cast<double>(lowest) ? static_cast<T>(value) : lowest;
}

template <class T>
T float_arithmetic(Op op, T a, T b, T c) {
  switch (op) {
    case Op::add: return a + b;
    case Op::sub: return a - b;
    case Op::mul: return a * b;
    case Op::div: return a / b;
    case Op::fma: return std::fma(a, b, c);
    case Op::sqrt: return std::sqrt(a);
    case Op::floor: return std::floor(a);
    case Op::ceil: return std::ceil(a);
    case Op::round: return std::nearbyint(a);
    case Op::trunc: return std::trunc(a);
    default: unsupported("operation {} is not defined on floats", static_cast<int>(op));
  }
}

template <class T>
T integer_arithmetic(Op op, T a, T b, T c, int places) {
  const auto ua = static_cast<Unsigned<T>>(a), ub = static_cast<Unsigned<T>>(b);
  switch (op) {
    case Op::add: return static_cast<T>(ua + ub);
    case Op::sub: return static_cast<T>(ua - ub);
    case Op::mul: return static_cast<T>(ua * ub);
    case Op::fma: return static_cast<T>(ua * ub + static_cast<Unsigned<T>>(c));
    case Op::div: return b == 0 ? 0 : b == -1 ? static_cast<T>(0 - ua) : a / b;
    case Op::rem: return b == 0 || b == -1 ? 0 : a % b;
    case Op::shift_left: return static_cast<T>(ua << places);
    case Op::shift_right: return static_cast<T>(ua >> places);
    case Op::shift_right_signed: return a >> places;
    default: unsupported("operation {} is not defined on integers", static_cast<int>(op));
  }
}

template <class T>
Bits evaluate_as(const Node& node, Bits a_bits, Bits b_bits, Bits c_bits) {
  const T a = from_bits<T>(a_bits), b = from_bits<T>(b_bits), c = from_bits<T>(c_bits);
  switch (node.op) {
    case Op::min: return a < b ? a_bits : b_bits;
    case Op::max: return a > b ? a_bits : b_bits;
    case Op::equal: return a == b;
    case Op::not_equal: return a != b;
    case Op::less: return a < b;
    case Op::less_equal: return a <= b;
    default:
      if constexpr (std::is_floating_point_v<T>)
        return to_bits(float_arithmetic(node.op, a, b, c));
      else
        return to_bits(integer_arithmetic(node.op, a, b, c, static_cast<int>(node.bits)));
  }
}

}  // namespace

Bits bits_of(DType type, double value) {
  switch (type) {
    case f32: return to_bits(static_cast<float>(value));
    case f64: return to_bits(value);
    case s32: return to_bits(truncate<int32_t>(value));
    case s64: return to_bits(truncate<int64_t>(value));
    default: return value != 0;
  }
}

Bits bits_of_integer(DType type, int64_t value) {
  switch (type) {
    case f32: return to_bits(static_cast<float>(value));
    case f64: return to_bits(static_cast<double>(value));
    case s32: return to_bits(static_cast<int32_t>(value));
    case s64: return to_bits(value);
    default: return value != 0;
  }
}

double number_of(DType type, Bits bits) {
  if (type == f32) return from_bits<float>(bits);
  return type == f64 ? from_bits<double>(bits) : static_cast<double>(integer_of(type, bits));
}

int64_t integer_of(DType type, Bits bits) { return type == s32 ? from_bits<int32_t>(bits) : from_bits<int64_t>(bits); }

Bits load_element(DType storage, const void* address) {
  switch (storage_type(storage)) {
    case f16: return to_bits(f16_to_float(read<uint16_t>(address)));
    case bf16: return to_bits(bf16_to_float(read<uint16_t>(address)));
    case s8: return to_bits<int32_t>(read<int8_t>(address));
    case u8: return read<uint8_t>(address);
    case s16: return to_bits<int32_t>(read<int16_t>(address));
    case u16: return read<uint16_t>(address);
    case boolean: return read<uint8_t>(address) != 0;
    default: return size_of(storage) == 4 ? read<uint32_t>(address) : read<uint64_t>(address);
  }
}

void store_element(DType storage, void* address, Bits bits) {
  static_assert(std::endian::native == std::endian::little);
  if (storage == f16) bits = float_to_f16(from_bits<float>(bits));
  if (storage == bf16) bits = float_to_bf16(from_bits<float>(bits));
  std::memcpy(address, &bits, size_of(storage));
}

Bits evaluate(const Node& node, DType argument_type, Bits a, Bits b, Bits c) {
  switch (node.op) {
    case Op::bit_and: return a & b;
    case Op::bit_or: return a | b;
    case Op::bit_xor: return a ^ b;
    case Op::select: return a ? b : c;
    case Op::bitcast: return a;
    case Op::convert:
      return is_float(argument_type) ? bits_of(node.type, number_of(argument_type, a))
                                     : bits_of_integer(node.type, integer_of(argument_type, a));
    case Op::narrow: {
      Bits stored = 0;
      store_element(static_cast<DType>(node.bits), &stored, a);
      return load_element(static_cast<DType>(node.bits), &stored);
    }
    default: break;
  }
  switch (argument_type) {
    case f32: return evaluate_as<float>(node, a, b, c);
    case f64: return evaluate_as<double>(node, a, b, c);
    case s64: return evaluate_as<int64_t>(node, a, b, c);
    default: return evaluate_as<int32_t>(node, a, b, c);
  }
}

}  // namespace kiln::expr

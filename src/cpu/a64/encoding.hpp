// The AArch64 instructions that Kiln uses, as words whose register fields are still 0.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>

namespace kiln::cpu::a64 {

using Word = uint32_t;

constexpr Word with_registers(Word word, int d, int n = 0, int m = 0) { return word | d | n << 5 | m << 16; }
constexpr Word log2_of(int bytes) { return std::countr_zero(static_cast<unsigned>(bytes)); }

// Vectors of four 32-bit lanes. With `wide` they have two of 64 bits.

constexpr Word wide = 1 << 22;
constexpr Word fadd = 0x4e20d400, fsub = 0x4ea0d400, fmul = 0x6e20dc00, fdiv = 0x6e20fc00, fmla = 0x4e20cc00,
               fmax = 0x4e20f400, fmin = 0x4ea0f400, fcmeq = 0x4e20e400, fcmge = 0x6e20e400, fcmgt = 0x6ea0e400;
constexpr Word fsqrt = 0x6ea1f800, frintn = 0x4e218800, frintm = 0x4e219800, frintp = 0x4ea18800, frintz = 0x4ea19800,
               fcvtzs = 0x4ea1b800, scvtf = 0x4e21d800;
constexpr Word add = 0x4ea08400, sub = 0x6ea08400, cmeq = 0x6ea08c00, cmge = 0x4ea03c00, cmgt = 0x4ea03400;
constexpr Word uzp1 = 0x4e801800, trn1 = 0x4e802800, zip1 = 0x4e803800, trn2 = 0x4e806800, zip2 = 0x4e807800;
/// Between f16 and f32 in the low half, or if wide between f32 and f64.
constexpr Word fcvtn = 0x0e216800, fcvtl = 0x0e217800;

// With no wide form.

constexpr Word mul = 0x4ea09c00, mla = 0x4ea09400, smax = 0x4ea06400, smin = 0x4ea06c00, rev64 = 0x4ea00800,
               uaddlp = 0x6ea02800, umull = 0x2ea0c000, smlal = 0x0e608000, smlal2 = 0x4e608000;
constexpr Word and_bits = 0x4e201c00, bic = 0x4e601c00, orr = 0x4ea01c00, eor = 0x6e201c00, mvn = 0x6e205800,
               bsl = 0x6e601c00, bit = 0x6ea01c00, bif = 0x6ee01c00, tbl = 0x4e000000, movi_zero = 0x6f00e400;
constexpr Word sdot = 0x4e809400, udot = 0x6e809400, usdot = 0x4e809c00, bfdot = 0x6e40fc00;
constexpr Word ext(int bytes) { return 0x6e000000 | bytes << 11; }

/// These multiply by one 32-bit lane of their last register, which `by_lane` names.
constexpr Word fmla_lane = 0x4f801000, sdot_lane = 0x4f80e000, udot_lane = 0x6f80e000, usdot_lane = 0x4f80f000,
               sudot_lane = 0x4f00f000, bfdot_lane = 0x4f40f000;
constexpr Word by_lane(Word word, int lane) { return word | (lane & 1) << 21 | (lane >> 1) << 11; }

// `size` is that of a lane, or of the narrower one, in bytes.

constexpr Word shl(int size, int places) { return 0x4f005400 | (8 * size + places) << 16; }
constexpr Word sshr(int size, int places) { return 0x4f000400 | (16 * size - places) << 16; }
constexpr Word ushr(int size, int places) { return sshr(size, places) | 1 << 29; }
constexpr Word sxtl(int size) { return 0x0f00a400 | 8 * size << 16; }
constexpr Word uxtl(int size) { return sxtl(size) | 1 << 29; }
constexpr Word xtn(int size) { return 0x0e212800 | log2_of(size) << 22; }
constexpr Word sqxtn(int size) { return 0x0e214800 | log2_of(size) << 22; }
constexpr Word dup_lane(int size, int lane) { return 0x4e000400 | (2 * lane + 1) * size << 16; }
constexpr Word dup_scalar(int size) { return 0x4e000c00 | size << 16; }
/// Lane 0, with its sign.
constexpr Word move_to_scalar(int size) { return size == 8 ? 0x4e083c00 : 0x4e042c00; }

// 64-bit scalars. Register 31 is the stack pointer in a base, `add_immediate` and `add_shifted`, and otherwise 0.

constexpr int stack_pointer = 31, zero_register = 31;
constexpr Word add_x = 0x8b000000, sub_x = 0xcb000000, subs_x = 0xeb000000, orr_x = 0xaa000000, mul_x = 0x9b007c00,
               sdiv_x = 0x9ac00c00, ret = 0xd65f03c0;
/// d = minuend - n * m.
constexpr Word msub_x(int minuend) { return 0x9b008000 | minuend << 10; }
/// d = n + (m << places), for up to 4 places.
constexpr Word add_shifted(int places) { return 0x8b206000 | places << 10; }
constexpr Word subs_immediate(int value) { return 0xf1000000 | value << 10; }
/// Clears the low bits. Only the result may be the stack pointer.
constexpr Word round_down(int bytes) { return 0x92400000 | (64 - log2_of(bytes)) << 16 | (63 - log2_of(bytes)) << 10; }

/// Twelve bits of either sign, which may be shifted by twelve.
constexpr std::optional<Word> add_immediate(int64_t value) {
  const uint64_t size = value < 0 ? -static_cast<uint64_t>(value) : value;
  const Word word = value < 0 ? 0xd1000000 : 0x91000000;
  if (size < 1 << 12) return word | size << 10;
  if (size < 1 << 24 && size % (1 << 12) == 0) return word | 1 << 22 | size >> 2;
  return {};
}

/// Each sets one 16-bit part, and clears, sets or keeps the others.
constexpr Word movz = 0xd2800000, movn = 0x92800000, movk = 0xf2800000;
constexpr Word move_part(Word word, int part, uint16_t bits) { return word | part << 21 | bits << 5; }

enum class Condition : uint8_t { not_equal = 1, less = 11, greater = 12, less_equal = 13 };
constexpr Word csel(Condition condition) { return 0x9a800000 | static_cast<Word>(condition) << 12; }

/// These reach 2^18 words either way, which `at_distance` fills in.
constexpr Word branch_if(Condition condition) { return 0x54000000 | static_cast<Word>(condition); }
constexpr Word load_literal = 0x9c000000;
constexpr int most_distance = (1 << 18) - 1;
constexpr Word at_distance(Word word, int words) { return word | (words & 0x7ffff) << 5; }

/// A load, store or prefetch, in the ways that it can be given an address.
struct Access {
  Word word;
  int bytes;

  static constexpr Access of_vector(bool loads, int bytes) {
    return {0x3c000000 | (log2_of(bytes) & 3) << 30 | (bytes == 16) << 23 | loads << 22, bytes};
  }
  /// A load of four bytes extends their sign.
  static constexpr Access of_scalar(bool loads, int bytes = 8) {
    return {bytes == 4 ? 0xb8800000 : 0xf8000000 | loads << 22, bytes};
  }
  static constexpr Access of_prefetch(int level) { return {0xf8800000 | 2 * (level - 1), 8}; }

  constexpr std::optional<Word> at_offset(int64_t offset) const {
    if (offset >= 0 && offset % bytes == 0 && offset / bytes < 1 << 12) return word | 1 << 24 | offset / bytes << 10;
    if (offset >= -256 && offset < 256) return word | (offset & 0x1ff) << 12;
    return {};
  }
  constexpr std::optional<Word> at_index(int scale) const {
    if (scale != 1 && scale != bytes) return {};
    return word | 0x206800 | (scale > 1) << 12;
  }
};

/// Loads or stores one lane, at a base alone.
constexpr Word access_lane(bool loads, int size, int lane) {
  const int byte = size * lane, kind = size == 1 ? 0 : size == 2 ? 2 : 4;
  return 0x0d000000 | byte / 8 << 30 | loads << 22 | kind << 13 | (size == 8 ? 1 : byte % 8) << 10;
}

}  // namespace kiln::cpu::a64

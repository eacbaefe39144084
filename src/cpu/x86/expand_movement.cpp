// Loads, stores and shuffles.
#include <algorithm>
#include <bit>

#include "cpu/x86/expander.hpp"

namespace kiln::cpu::x86 {

using vir::Code;
using vir::Reg;
using enum Opcode;

namespace {

vir::Instruction access(Opcode opcode, Reg a, Reg b, vir::Address address, int bytes, int immediate = 0) {
  return {.code = Code::native,
          .opcode = static_cast<uint8_t>(opcode),
          .bytes = static_cast<uint8_t>(bytes),
          .args = {a, b},
          .address = address,
          .immediate = immediate};
}

bool is_one_move(int bytes) { return bytes >= 4 && std::has_single_bit<unsigned>(bytes); }

}  // namespace

Reg Expander::from_memory(Opcode opcode, Reg a, Address address, int bytes, int immediate) {
  define(access(opcode, a, {}, address, bytes, immediate));
  latest().folded = a ? 1 : 0;
  return latest().result;
}

Reg Expander::part_of(Reg x, int index, int bytes) {
  return index == 0 || function_.is_constant(x) ? x : native(extract_part, x, {}, 0, bytes, index);
}

Reg Expander::with_part(Reg x, int index, Reg piece, int bytes) {
  return index == 0 ? piece : native(insert_part, x, piece, second, bytes, index);
}

Reg Expander::high_half(Reg x) {
  return level_ == sse41 ? binary(shufps, x, x, 0b11'10'11'10) : part_of(x, 1, vector_bytes_ / 2);
}

Reg Expander::join_halves(Reg low, Reg high) {
  return level_ == sse41 ? binary(shufps, low, high, 0b01'00'01'00) : with_part(low, 1, high, vector_bytes_ / 2);
}

Reg Expander::low_words(Reg x) {
  if (level_ == avx512) return in_registers(vpmovqd, x);
  return binary(shufps, x, level_ == sse41 ? x : high_half(x), 0b10'00'10'00);
}

Reg Expander::repeat_first(Reg x, int size) {
  if (level_ >= avx2) return widening(size == 8 ? vbroadcastsd : vbroadcastss, x, size);
  const Reg piece = binary(shufps, x, x, size == 8 ? 0b01'00'01'00 : 0);
  return level_ == sse41 ? piece : with_part(piece, 1, piece);
}

Reg Expander::mask_constant(uint64_t bits) {
  return function_.given({.kind = vir::Value::constant, .bits = static_cast<int64_t>(bits), .mask = true});
}

Reg Expander::mask_of_first(int bytes) { return mask_constant((uint64_t{1} << (bytes % 4 ? bytes : bytes / 4)) - 1); }

Reg Expander::load_packed(Address address, int bytes) {
  if (level_ == avx512 && !is_one_move(bytes)) return from_memory(load_masked, mask_of_first(bytes), address, bytes);
  if (bytes > part && !is_one_move(bytes)) {
    std::array<uint64_t, 8> lanes = {};
    std::fill_n(lanes.begin(), bytes / 4, UINT32_MAX);
    return from_memory(vmaskmovps, function_.table(s32, lanes), address, bytes);
  }
  Reg packed;
  for (int size = vector_bytes_, done = 0; done < bytes; size /= 2) {
    if (!(bytes & size)) continue;
    if (!packed && size >= 4)
      packed = define({.code = Code::load, .bytes = static_cast<uint8_t>(size), .address = address});
    else
      packed = from_memory(insert, packed ? packed : constant(s32, 0), address + done, size, done / size);
    done += size;
  }
  return packed;
}

void Expander::store_packed(Address address, Reg packed, int bytes) {
  if (level_ == avx512 && !std::has_single_bit<unsigned>(bytes))
    return append(access(store_masked, packed, mask_of_first(bytes), address, bytes));
  // AVX's masked stores are very slow on AMD's CPUs, so this stores pieces.
  for (int size = vector_bytes_, done = 0; done < bytes; size /= 2) {
    if (!(bytes & size)) continue;
    if (done == part) packed = part_of(packed, 1);
    store_piece(address + done, packed, size, done % part / size);
    done += size;
  }
}

void Expander::store_piece(Address address, Reg packed, int size, int index) {
  append(access(extract, packed, {}, address, size, index));
  if (index == 0 && size >= 4) latest().code = Code::store;
}

void Expander::store_elements(std::span<const Address> addresses, Reg packed, int size) {
  Reg piece;
  for (int i = 0; i < std::ssize(addresses); ++i) {
    if (i * size % part == 0) piece = part_of(packed, i * size / part);
    store_piece(addresses[i], piece, size, i % (part / size));
  }
}

Reg Expander::broadcast_packed(Address address, int size) {
  if (size == 4 && level_ == avx512)
    return define({.code = Code::load, .bytes = 4, .broadcast = 4, .address = address});
  if (level_ >= avx2 || (level_ == avx && size >= 4)) {
    const Opcode opcode = size == 1 ? vpbroadcastb : size == 2 ? vpbroadcastw : size == 4 ? vbroadcastss : vbroadcastsd;
    return from_memory(opcode, {}, address, size);
  }
  Reg x = load_packed(address, size);
  if (size < 4) x = on_first_part(binary(pshufb, x, constant(s32, size == 1 ? 0 : 0x01000100)));
  return repeat_first(x, std::max(size, 4));
}

Reg Expander::insert_element(Reg packed, int lane, Address address, int size) {
  // Neither of these needs the shuffle unit.
  if (lane > 0 && size >= 4 && (level_ == avx || level_ == avx2))
    return binary(vblendps, packed, broadcast_packed(address, size), size == 4 ? 1 << lane : 3 << 2 * lane);
  const int index = lane % (part / size);
  if (index == 0) earlier_parts_ = packed;
  latest_part_ = index == 0 && size >= 4
                     ? load_packed(address, size)
                     : from_memory(insert, index ? latest_part_ : constant(s32, 0), address, size, index);
  return with_part(earlier_parts_, lane * size / part, latest_part_);
}

Reg Expander::widen_integers(Opcode opcode, Reg x, int bytes) {
  if (level_ != avx) return widening(opcode, x, bytes);
  const Reg low = on_first_part(widening(opcode, x, bytes / 2));
  const Reg rest = binary(shufps, x, x, bytes == 8 ? 0b01 : 0b11'10);
  return join_halves(low, on_first_part(widening(opcode, rest, bytes / 2)));
}

Reg Expander::load_pairs(DType storage, Address address, int lanes) {
  const Opcode opcode = storage == s8 ? pmovsxbw : pmovzxbw;
  const Reg packed = load_packed(address, 2 * lanes);
  return level_ == avx && lanes * 4 <= part ? on_first_part(widening(opcode, packed, part / 2))
                                            : widen_integers(opcode, packed, vector_bytes_ / 2);
}

Reg Expander::unpack(DType storage, Reg packed) {
  const int bytes = vector_bytes_ / 4 * size_of(storage);
  switch (storage) {
    case s8: return widen_integers(pmovsxbd, packed, bytes);
    case u8: return widen_integers(pmovzxbd, packed, bytes);
    case s16: return widen_integers(pmovsxwd, packed, bytes);
    case u16: return widen_integers(pmovzxwd, packed, bytes);
    default: return level_ >= avx2 ? widening(vcvtph2ps, packed, bytes) : f16_bits_to_f32(unpack(u16, packed));
  }
}

Reg Expander::pack(DType storage, Reg value, int lanes) {
  if (storage == f16) return level_ >= avx2 ? in_registers(vcvtps2ph, value) : pack(u16, f32_to_f16_bits(value), lanes);
  if (level_ == avx512) return in_registers(size_of(storage) == 2 ? vpmovdw : vpmovdb, value);
  // Each part moves its low bytes to their final places and clears the rest, so that the parts can be merged.
  constexpr uint64_t clear = 0x8080808080808080, words = 0x0d0c090805040100;
  constexpr uint64_t to_words[] = {words, clear, clear, words};
  constexpr uint64_t to_bytes[] = {0x808080800c080400, clear, 0x0c08040080808080, clear};
  const Reg parts = integer(pshufb, value, function_.table(s64, size_of(storage) == 2 ? to_words : to_bytes), second);
  return lanes <= 4 ? parts : commutative(orps, parts, high_half(parts));
}

std::array<std::array<Reg, 4>, 4> Expander::load_quads_by_rows(DType storage, std::span<const Address> rows,
                                                               int columns) {
  std::array<std::array<Reg, 4>, 4> quads;
  for (size_t i = 0; i < std::min<size_t>(4, rows.size()); ++i) {
    std::array<Reg, 4> whole;
    for (size_t p = 0; p < 4; ++p)
      whole[p] = 4 * p + i < rows.size() ? load(storage, rows[4 * p + i], columns) : whole[0];
    for (int pair = 0; pair < 2; ++pair) {
      const int halves = pair ? 0b11'10'11'10 : 0b01'00'01'00;
      const Reg upper = binary(vshuff32x4, whole[0], whole[1], halves),
                lower = binary(vshuff32x4, whole[2], whole[3], halves);
      quads[2 * pair][i] = binary(vshuff32x4, upper, lower, 0b10'00'10'00);
      quads[2 * pair + 1][i] = binary(vshuff32x4, upper, lower, 0b11'01'11'01);
    }
  }
  return quads;
}

void Expander::load_transposed(DType storage, std::span<const Address> rows, std::span<Reg> columns) {
  if (size_of(storage) == 8 || columns.size() == 1) return vir::Expander::load_transposed(storage, rows, columns);
  // Every fourth row shares a vector, which leaves a 4 x 4 transpose in each part. Unused columns are dead code.
  // Sixteen rows may be too many for one set of the cache, so each of their lines is read only once.
  const bool by_rows = level_ == avx512 && columns.size() > 4;
  std::array<std::array<Reg, 4>, 4> quads;
  if (by_rows) quads = load_quads_by_rows(storage, rows, static_cast<int>(columns.size()));
  for (size_t start = 0; start < columns.size(); start += 4) {
    const int width = static_cast<int>(std::min<size_t>(4, columns.size() - start));
    const auto quad = [&](size_t i) {
      Reg x = quads[start / 4][i];
      for (; !by_rows && i < rows.size(); i += 4)
        x = with_part(x, static_cast<int>(i / 4),
                      load(storage, rows[i] + static_cast<int64_t>(start) * size_of(storage), width));
      return x;
    };
    std::array<Reg, 2> low, high;
    for (size_t pair = 0; pair < 2; ++pair) {
      if (2 * pair >= rows.size()) {
        low[1] = low[0];
        high[1] = high[0];
        break;
      }
      const Reg even = quad(2 * pair), odd = 2 * pair + 1 < rows.size() ? quad(2 * pair + 1) : even;
      low[pair] = binary(unpcklps, even, odd);
      high[pair] = binary(unpckhps, even, odd);
    }
    for (int j = 0; j < width; ++j) {
      const std::array<Reg, 2>& from = j < 2 ? low : high;
      columns[start + j] = binary(shufps, from[0], from[1], j % 2 ? 0b11'10'11'10 : 0b01'00'01'00);
    }
  }
}

Reg Expander::first_lane(DType type, Reg vector) { return native(to_scalar, vector, {}, 0, vir::lane_bytes(type)); }

Reg Expander::splat(DType type, Reg scalar) {
  return repeat_first(in_registers(from_scalar, scalar), vir::lane_bytes(type));
}

Reg Expander::shuffle(Reg x, std::span<const int> pattern) {
  const auto matches = [&](auto source_of) {
    for (int i = 0; i < std::ssize(pattern); ++i)
      if (pattern[i] != source_of(i)) return false;
    return true;
  };
  // Immediates pick among four groups of `size` lanes.
  const auto moves_groups = [&](int size) {
    return matches([&](int i) { return (pattern[i & -size] & -size) + i % size; });
  };
  const auto selector = [&](int size) {
    int bits = 0;
    for (int i = 0; i < 4 && i * size < std::ssize(pattern); ++i) bits |= (pattern[i * size] / size & 3) << 2 * i;
    return bits;
  };
  if (matches([](int i) { return i; })) return x;
  if (matches([&](int i) { return (i & ~3) + (pattern[i & 3] & 3); })) return binary(shufps, x, x, selector(1));
  if (matches([&](int i) { return i + vector_bytes_ / 8; })) return high_half(x);
  if (matches([](int) { return 0; })) return repeat_first(x, 4);
  if (level_ == avx512 && moves_groups(4)) return binary(vshuff32x4, x, x, selector(4));
  if (level_ != avx512 && matches([](int i) { return i ^ 4; })) return binary(vperm2f128, x, x, 1);
  if (level_ == avx2 && moves_groups(2)) return unary(vpermpd, x, selector(2));
  std::array<uint64_t, vir::max_lanes> numbers = {};
  std::ranges::copy(pattern, numbers.begin());
  return permute(x, function_.table(s32, numbers));
}

Reg Expander::permute(Reg x, Reg numbers) {
  if (level_ >= avx2) return binary(vpermps, numbers, x);
  if (level_ == avx) {
    const Reg from_low = binary(vpermilps, binary(vperm2f128, x, x, 0x00), numbers);
    const Reg from_high = binary(vpermilps, binary(vperm2f128, x, x, 0x11), numbers);
    return blend(shift(Op::shift_left, s32, numbers, 29), from_high, from_low);  // It looks at the sign alone.
  }
  const Reg lanes = op(Op::bit_and, s32, numbers, constant(s32, 3));
  return binary(pshufb, x, op(Op::fma, s32, lanes, constant(s32, 0x04040404), constant(s32, 0x03020100)));
}

}  // namespace kiln::cpu::x86

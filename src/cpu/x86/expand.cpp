// Picks AVX2 instructions.
#include <algorithm>

#include "base/errors.hpp"
#include "cpu/vir/expander.hpp"
#include "cpu/x86/instructions.hpp"

namespace kiln::cpu::x86 {
namespace {

using namespace vir;
using enum Opcode;

constexpr int half = vector_bytes / 2;
// Masks of the arguments that may be in memory. The emitter swaps those of a commutative instruction.
constexpr uint8_t first = 1, second = 2, either = 3, any = 7;

class Avx2Expander final : public Expander {
 public:
  using Expander::Expander;

 private:
  Reg native(Opcode opcode, Reg a, Reg b, uint8_t foldable, int bytes, int immediate = 0) {
    Instruction& instruction = function_.append(Code::native);
    instruction.opcode = static_cast<uint8_t>(opcode);
    instruction.foldable = foldable;
    instruction.bytes = static_cast<uint8_t>(bytes);
    instruction.args[0] = a;
    instruction.args[1] = b;
    instruction.immediate = immediate;
    return instruction.result = function_.temporary(opcode != to_scalar);
  }
  Instruction& latest() { return function_.instructions.back(); }

  Reg unary(Opcode opcode, Reg x, int immediate = 0) { return native(opcode, x, {}, first, vector_bytes, immediate); }
  Reg in_registers(Opcode opcode, Reg x, int immediate = 0) { return native(opcode, x, {}, 0, 0, immediate); }
  Reg widening(Opcode opcode, Reg x, int bytes = half) { return native(opcode, x, {}, first, bytes); }
  Reg binary(Opcode opcode, Reg a, Reg b, int immediate = 0) {
    return native(opcode, a, b, second, vector_bytes, immediate);
  }
  Reg commutative(Opcode opcode, Reg a, Reg b, int immediate = 0) {
    return native(opcode, a, b, either, vector_bytes, immediate);
  }
  Reg ternary(Opcode opcode, Reg a, Reg b, Reg c, uint8_t foldable) {
    native(opcode, a, b, foldable, vector_bytes);
    latest().args[2] = c;
    return latest().result;
  }
  static Instruction access(Opcode opcode, Reg a, Address address, int bytes, int immediate) {
    return {.code = Code::native,
            .opcode = static_cast<uint8_t>(opcode),
            .bytes = static_cast<uint8_t>(bytes),
            .args = {a},
            .address = address,
            .immediate = immediate};
  }
  /// An instruction whose last argument is in memory.
  Reg from_memory(Opcode opcode, Reg a, Address address, int bytes, int immediate = 0) {
    define(access(opcode, a, address, bytes, immediate));
    latest().folded = a ? 1 : 0;
    return latest().result;
  }

  Reg high_half(Reg x) { return in_registers(vextractf128, x, 1); }
  Reg join_halves(Reg low, Reg high) { return native(vinsertf128, low, high, second, half, 1); }
  Reg blend(Reg mask, Reg if_true, Reg if_false) { return ternary(vblendvps, if_false, if_true, mask, second); }
  Reg invert(Reg x) { return commutative(vpxor, x, constant(s32, UINT32_MAX)); }
  Reg low_words(Reg x) { return binary(vshufps, x, high_half(x), 0b10'00'10'00); }

  bool is_immediate(int64_t value) const override { return value == static_cast<int32_t>(value); }

  void constrain_scalar(Instruction& instruction) const override {
    if (instruction.op == Op::div || instruction.op == Op::rem) return;
    instruction.foldable = instruction.args[1] ? either : first;
    instruction.destructive = instruction.args[1] && instruction.op != Op::add;
  }

  Reg load_packed(Address address, int bytes) override {
    if (bytes > half && bytes < vector_bytes) {
      std::array<uint64_t, vector_bytes / 4> mask = {};
      std::fill_n(mask.begin(), bytes / 4, UINT32_MAX);
      return from_memory(vmaskmovps, function_.table(s32, mask), address, bytes);
    }
    Reg packed;
    for (int size = vector_bytes, done = 0; done < bytes; size /= 2) {
      if (!(bytes & size)) continue;
      if (!packed && size >= 4)
        packed = define({.code = Code::load, .bytes = static_cast<uint8_t>(size), .address = address});
      else
        packed = from_memory(insert, packed ? packed : constant(s32, 0), address + done, size, done / size);
      done += size;
    }
    return packed;
  }

  /// Masked stores are very slow on AMD's CPUs, so this stores pieces.
  void store_packed(Address address, Reg packed, int bytes) override {
    for (int size = vector_bytes, done = 0; done < bytes; size /= 2) {
      if (!(bytes & size)) continue;
      if (done == half) packed = high_half(packed);
      store_piece(address + done, packed, size, done % half / size);
      done += size;
    }
  }

  void store_piece(Address address, Reg packed, int size, int index) {
    append(access(extract, packed, address, size, index));
    if (index == 0 && size >= 4) latest().code = Code::store;
  }

  void store_elements(std::span<const Address> addresses, Reg packed, int size) override {
    for (int i = 0; i < std::ssize(addresses); ++i) {
      if (i * size == half) packed = high_half(packed);
      store_piece(addresses[i], packed, size, i % (half / size));
    }
  }

  Reg broadcast_packed(Address address, int size) override {
    const Opcode opcode = size == 1 ? vpbroadcastb : size == 2 ? vpbroadcastw : size == 4 ? vbroadcastss : vbroadcastsd;
    return from_memory(opcode, {}, address, size);
  }

  Reg insert_element(Reg packed, int lane, Address address, int size) override {
    if (lane == 0) return load_packed(address, size);
    if (size < 4) return from_memory(insert, packed, address, size, lane);
    // Neither of these needs the shuffle unit.
    return binary(vblendps, packed, broadcast_packed(address, size), size == 4 ? 1 << lane : 3 << 2 * lane);
  }

  Reg unpack(DType storage, Reg packed) override {
    switch (storage) {
      case s8: return widening(vpmovsxbd, packed, 8);
      case u8: return widening(vpmovzxbd, packed, 8);
      case s16: return widening(vpmovsxwd, packed);
      case u16: return widening(vpmovzxwd, packed);
      default: return widening(vcvtph2ps, packed);
    }
  }

  Reg pack(DType storage, Reg value, int lanes) override {
    if (storage == f16) return in_registers(vcvtps2ph, value);
    // Each half moves its low bytes to their final places and clears the rest, so that the halves can be merged.
    constexpr uint64_t clear = 0x8080808080808080, words = 0x0d0c090805040100;
    constexpr uint64_t to_words[] = {words, clear, clear, words};
    constexpr uint64_t to_bytes[] = {0x808080800c080400, clear, 0x0c08040080808080, clear};
    const Reg halves = binary(vpshufb, value, function_.table(s64, size_of(storage) == 2 ? to_words : to_bytes));
    return lanes <= 4 ? halves : commutative(vpor, halves, high_half(halves));
  }

  void load_transposed(DType storage, std::span<const Address> rows, std::span<Reg> columns) override {
    if (size_of(storage) == 8 || columns.size() == 1) return Expander::load_transposed(storage, rows, columns);
    // Rows i and i + 4 share a vector, which leaves a 4 x 4 transpose in each half. Unused columns are dead code.
    for (size_t start = 0; start < columns.size(); start += 4) {
      const int width = static_cast<int>(std::min<size_t>(4, columns.size() - start));
      const auto piece = [&](size_t i) {
        return load(storage, rows[i] + static_cast<int64_t>(start) * size_of(storage), width);
      };
      std::array<Reg, 2> low, high;
      for (size_t pair = 0; pair < 2; ++pair) {
        if (2 * pair >= rows.size()) {
          low[1] = low[0];
          high[1] = high[0];
          break;
        }
        std::array<Reg, 2> two;
        for (size_t k = 0, i = 2 * pair; k < 2; ++k, ++i) {
          two[k] = i < rows.size() ? piece(i) : two[0];
          if (i + 4 < rows.size()) two[k] = join_halves(two[k], piece(i + 4));
        }
        low[pair] = binary(vunpcklps, two[0], two[1]);
        high[pair] = binary(vunpckhps, two[0], two[1]);
      }
      for (int j = 0; j < width; ++j) {
        const std::array<Reg, 2>& from = j < 2 ? low : high;
        columns[start + j] = binary(vshufps, from[0], from[1], j % 2 ? 0b11'10'11'10 : 0b01'00'01'00);
      }
    }
  }

  Reg first_lane(DType type, Reg vector) override { return native(to_scalar, vector, {}, 0, lane_bytes(type)); }

  Reg splat(DType type, Reg scalar) override {
    return widening(lane_bytes(type) == 8 ? vbroadcastsd : vbroadcastss, in_registers(from_scalar, scalar),
                    lane_bytes(type));
  }

  Reg shuffle(Reg x, std::span<const int> pattern) override {
    const auto matches = [&](auto source_of) {
      for (int i = 0; i < std::ssize(pattern); ++i)
        if (pattern[i] != source_of(i)) return false;
      return true;
    };
    // An immediate that picks among four groups of `size` lanes.
    const auto selector = [&](int size) {
      int bits = 0;
      for (int i = 0; i < 4 && i * size < std::ssize(pattern); ++i) bits |= (pattern[i * size] / size & 3) << 2 * i;
      return bits;
    };
    if (matches([](int i) { return i; })) return x;
    if (matches([](int i) { return i + 4; })) return high_half(x);
    if (matches([](int i) { return i ^ 4; })) return binary(vperm2f128, x, x, 1);
    if (matches([](int) { return 0; })) return widening(vbroadcastss, x, 4);
    if (matches([&](int i) { return (i & 4) + (pattern[i & 3] & 3); })) return unary(vpermilps, x, selector(1));
    if (matches([&](int i) { return (pattern[i & ~1] & ~1) + (i & 1); })) return unary(vpermpd, x, selector(2));
    std::array<uint64_t, vector_bytes / 4> numbers = {};
    std::ranges::copy(pattern, numbers.begin());
    return permute(x, function_.table(s32, numbers));
  }

  Reg permute(Reg x, Reg numbers) override { return binary(vpermps, numbers, x); }

  Reg operate(Op op, DType type, Reg a, Reg b, Reg c, int places) override {
    const bool wide = lane_bytes(type) == 8, real = is_float(type);
    switch (op) {
      case Op::bit_and: return commutative(real ? vandps : vpand, a, b);
      case Op::bit_or: return commutative(real ? vorps : vpor, a, b);
      case Op::bit_xor: return commutative(real ? vxorps : vpxor, a, b);
      case Op::select: return blend(wide ? widen_mask(a) : a, b, c);
      case Op::equal:
      case Op::not_equal:
      case Op::less:
      case Op::less_equal: {
        const Reg mask = real ? compare_floats(op, wide, a, b) : compare_integers(op, wide, a, b);
        return wide ? narrow_mask(mask) : mask;
      }
      default: return real ? operate_on_floats(op, wide, a, b, c) : operate_on_integers(op, type, a, b, c, places);
    }
  }

  Reg narrow_mask(Reg wide) {
    const Reg narrow = low_words(wide);
    wide_masks_.resize(narrow.id + 1);
    wide_masks_.back() = wide;
    return narrow;
  }

  Reg widen_mask(Reg narrow) {
    const bool is_known = narrow.id < std::ssize(wide_masks_) && wide_masks_[narrow.id];
    return is_known ? wide_masks_[narrow.id] : widening(vpmovsxdq, narrow);
  }

  Reg compare_floats(Op op, bool wide, Reg a, Reg b) {
    // Predicates that raise no exception for a quiet NaN.
    constexpr int equal = 0x00, not_equal = 0x04, less = 0x11, less_equal = 0x12, greater_equal = 0x1d, greater = 0x1e;
    const Opcode opcode = wide ? vcmppd : vcmpps;
    if (op == Op::equal || op == Op::not_equal) return commutative(opcode, a, b, op == Op::equal ? equal : not_equal);
    if (function_[a].is_given()) return binary(opcode, b, a, op == Op::less ? greater : greater_equal);
    return binary(opcode, a, b, op == Op::less ? less : less_equal);
  }

  Reg compare_integers(Op op, bool wide, Reg a, Reg b) {
    switch (op) {
      case Op::equal: return commutative(wide ? vpcmpeqq : vpcmpeqd, a, b);
      case Op::less: return binary(wide ? vpcmpgtq : vpcmpgtd, b, a);
      case Op::not_equal: return invert(compare_integers(Op::equal, wide, a, b));
      default: return invert(compare_integers(Op::less, wide, b, a));
    }
  }

  Reg operate_on_floats(Op op, bool wide, Reg a, Reg b, Reg c) {
    constexpr int exact = 8;  // Keeps rounding from raising the inexact flag.
    const Opcode round = wide ? vroundpd : vroundps;
    switch (op) {
      case Op::add: return commutative(wide ? vaddpd : vaddps, a, b);
      case Op::sub: return binary(wide ? vsubpd : vsubps, a, b);
      case Op::mul: return commutative(wide ? vmulpd : vmulps, a, b);
      case Op::div: return binary(wide ? vdivpd : vdivps, a, b);
      case Op::min: return binary(wide ? vminpd : vminps, a, b);
      case Op::max: return binary(wide ? vmaxpd : vmaxps, a, b);
      case Op::sqrt: return unary(wide ? vsqrtpd : vsqrtps, a);
      case Op::round: return unary(round, a, exact | 0);
      case Op::floor: return unary(round, a, exact | 1);
      case Op::ceil: return unary(round, a, exact | 2);
      case Op::trunc: return unary(round, a, exact | 3);
      case Op::fma:
        ternary(wide ? fma_f64 : fma_f32, a, b, c, any);
        latest().op = op;
        latest().destructive = true;
        return latest().result;
      default: unsupported("operation {} is not defined on floats", static_cast<int>(op));
    }
  }

  Reg operate_on_integers(Op op, DType type, Reg a, Reg b, Reg c, int places) {
    const bool wide = type == s64;
    switch (op) {
      case Op::add: return commutative(wide ? vpaddq : vpaddd, a, b);
      case Op::sub: return binary(wide ? vpsubq : vpsubd, a, b);
      case Op::mul: return wide ? multiply_s64(a, b) : commutative(vpmulld, a, b);
      case Op::fma: return this->op(Op::add, type, this->op(Op::mul, type, a, b), c);
      case Op::div:
      case Op::rem: return wide ? divide_s64(op, a, b) : divide_s32(op, a, b);
      case Op::min: return wide ? blend(binary(vpcmpgtq, a, b), b, a) : commutative(vpminsd, a, b);
      case Op::max: return wide ? blend(binary(vpcmpgtq, a, b), a, b) : commutative(vpmaxsd, a, b);
      case Op::shift_left: return in_registers(wide ? vpsllq : vpslld, a, places);
      case Op::shift_right: return in_registers(wide ? vpsrlq : vpsrld, a, places);
      case Op::shift_right_signed: return wide ? shift_right_signed_s64(a, places) : in_registers(vpsrad, a, places);
      default: unsupported("operation {} is not defined on integers", static_cast<int>(op));
    }
  }

  Reg multiply_s64(Reg a, Reg b) {
    const Reg high_by_low = commutative(vpmuludq, in_registers(vpsrlq, a, 32), b);
    const Reg low_by_high = commutative(vpmuludq, a, in_registers(vpsrlq, b, 32));
    const Reg cross = in_registers(vpsllq, commutative(vpaddq, high_by_low, low_by_high), 32);
    return commutative(vpaddq, cross, commutative(vpmuludq, a, b));
  }

  /// An f64 quotient is close enough to truncate to the right integer.
  Reg divide_s32(Op op, Reg a, Reg b) {
    const auto divide_half = [&](Reg x, Reg y) {
      const Reg dividend = convert(s32, f64, x);
      return convert(f64, s32, binary(vdivpd, dividend, convert(s32, f64, y)));
    };
    const Reg low = divide_half(a, b), high_a = high_half(a);
    Reg result = join_halves(low, divide_half(high_a, high_half(b)));
    if (op == Op::rem) result = binary(vpsubd, a, commutative(vpmulld, result, b));
    return binary(vpandn, commutative(vpcmpeqd, b, constant(s32, 0)), result);
  }

  Reg convert(DType from, DType to, Reg x) override {
    switch (from) {
      case f32:
        if (to == s32) return unary(vcvttps2dq, x);
        return to == f64 ? widening(vcvtps2pd, x) : f64_to_s64(widening(vcvtps2pd, x));
      case f64: return to == s64 ? f64_to_s64(x) : unary(to == f32 ? vcvtpd2ps : vcvttpd2dq, x);
      case s64: return to == s32 ? low_words(x) : s64_to_float(to, x);
      default: return to == f32 ? unary(vcvtdq2ps, x) : widening(to == f64 ? vcvtdq2pd : vpmovsxdq, x);
    }
  }

  std::vector<Reg> wide_masks_;  // What each narrowed mask came from, so that a select need not widen it again.
};

}  // namespace

void expand(vir::Function& function) { Avx2Expander(function).run(); }

}  // namespace kiln::cpu::x86

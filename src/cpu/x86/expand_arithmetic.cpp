// Arithmetic, comparisons and conversions.
#include "base/errors.hpp"
#include "cpu/x86/expander.hpp"

namespace kiln::cpu::x86 {

using vir::Reg;
using enum Opcode;

void expand(vir::Function& function, const Features& features) { Expander(function, features).run(); }

void Expander::constrain_scalar(Instruction& instruction) const {
  if (instruction.op == Op::div || instruction.op == Op::rem) return;
  instruction.foldable = instruction.args[1] ? either : first;
  instruction.destructive = instruction.args[1] && instruction.op != Op::add;
}

Reg Expander::integer(Opcode opcode, Reg a, Reg b, uint8_t foldable, int immediate) {
  if (level_ != avx) return native(opcode, a, b, foldable, vector_bytes_, immediate);
  std::array<Reg, 2> parts;
  for (int i : {0, 1}) {
    const Reg x = part_of(a, i), y = b ? part_of(b, i) : b;
    parts[i] = on_first_part(native(opcode, x, y, foldable, part, immediate));
  }
  return join_halves(parts[0], parts[1]);
}

Reg Expander::operate(Op op, DType type, Reg a, Reg b, Reg c, int places) {
  const bool wide = vir::lane_bytes(type) == 8, real = is_float(type);
  if (op == Op::fma && real && places && level_ < avx2) return multiply_add_exactly(type, a, b, c);
  switch (op) {
    case Op::bit_and:
    case Op::bit_or:
    case Op::bit_xor: return operate_on_bits(op, wide, a, b);
    case Op::select: return select(wide, a, b, c);
    case Op::equal:
    case Op::not_equal:
    case Op::less:
    case Op::less_equal: {
      const Reg result = real ? compare_floats(op, wide, a, b) : compare_integers(op, wide, a, b);
      return level_ == avx512 ? from_mask(result) : wide ? with_twin(low_words(result), result) : result;
    }
    default: return real ? operate_on_floats(op, wide, a, b, c) : operate_on_integers(op, type, a, b, c, places);
  }
}

Reg Expander::with_twin(Reg boolean, Reg twin) {
  twins_.resize(boolean.id + 1);
  twins_.back() = twin;
  return boolean;
}

Reg Expander::from_mask(Reg mask) {
  function_.values[mask.id] = {.mask = true};
  return with_twin(in_registers(vpmovm2d, mask), mask);
}

Reg Expander::mask_of(Reg boolean) {
  if (const Reg twin = twin_of(boolean)) return twin;
  if (!function_[boolean].is_given()) return twin_of(from_mask(in_registers(vpmovd2m, boolean)));
  const vir::VectorBytes lanes = function_.bytes_of(boolean);
  uint64_t bits = 0;
  for (size_t lane = 0; lane < vir::max_lanes; ++lane) bits |= uint64_t{lanes[4 * lane] != 0} << lane;
  return mask_constant(bits);
}

Reg Expander::blend(Reg lanes, Reg if_true, Reg if_false) {
  if (level_ != sse41) return ternary(vblendvps, if_false, if_true, lanes, second);
  const Reg kept = commutative(andps, if_true, lanes);
  return commutative(orps, kept, binary(andnps, lanes, if_false));
}

Reg Expander::select(bool wide, Reg boolean, Reg if_true, Reg if_false) {
  if (level_ == avx512) return ternary(wide ? vblendmpd : vblendmps, if_false, if_true, mask_of(boolean), second);
  if (wide) boolean = twin_of(boolean) ? twin_of(boolean) : convert(s32, s64, boolean);
  return blend(boolean, if_true, if_false);
}

Reg Expander::operate_on_bits(Op op, bool wide, Reg a, Reg b) {
  if (level_ == avx512 && !wide) {
    if (!twin_of(b)) std::swap(a, b);
    const bool is_true = function_.is_constant(a) && function_[a].bits == -1;
    if (twin_of(b) && (twin_of(a) || is_true))
      return from_mask(native(op == Op::bit_and  ? kandw
                              : op == Op::bit_or ? korw
                                                 : kxorw,
                              mask_of(a), twin_of(b), 0, 0));
    if (twin_of(b) && op == Op::bit_and) return select(false, b, a, constant(s32, 0));
    if (twin_of(b) && op == Op::bit_or) return select(false, b, constant(s32, UINT32_MAX), a);
  }
  return commutative(op == Op::bit_and ? andps : op == Op::bit_or ? orps : xorps, a, b);
}

Reg Expander::compare_floats(Op op, bool wide, Reg a, Reg b) {
  // Predicates that raise no exception for a quiet NaN. SSE has only the low three bits.
  constexpr int equal = 0x00, not_equal = 0x04, less = 0x11, less_equal = 0x12, greater_equal = 0x1d, greater = 0x1e;
  const Opcode opcode = level_ == avx512 ? (wide ? vcmppd : vcmpps) : (wide ? cmppd : cmpps);
  if (op == Op::equal || op == Op::not_equal)
    return native(opcode, a, b, either, vector_bytes_, op == Op::equal ? equal : not_equal);
  if (function_[a].is_given() && level_ != sse41) return binary(opcode, b, a, op == Op::less ? greater : greater_equal);
  return binary(opcode, a, b, (op == Op::less ? less : less_equal) & (level_ == sse41 ? 7 : 31));
}

Reg Expander::compare_integers(Op op, bool wide, Reg a, Reg b) {
  if (level_ == avx512)
    return binary(wide ? vpcmpq : vpcmpd, a, b,
                  op == Op::equal        ? 0
                  : op == Op::less       ? 1
                  : op == Op::less_equal ? 2
                                         : 4);
  const auto invert = [&](Reg x) { return commutative(xorps, x, constant(s32, UINT32_MAX)); };
  if (op == Op::equal) return integer(wide ? pcmpeqq : pcmpeqd, a, b, either);
  if (op == Op::not_equal) return invert(compare_integers(Op::equal, wide, a, b));
  if (op == Op::less_equal) return invert(compare_integers(Op::less, wide, b, a));
  if (!wide || level_ != sse41) return integer(wide ? pcmpgtq : pcmpgtd, b, a, second);
  // Where the signs differ, a's tells. Elsewhere the difference can't overflow, and its sign tells.
  const Reg difference = binary(psubq, a, b);
  const Reg signs = in_registers(psrad, blend(commutative(xorps, a, b), a, difference), 31);
  return binary(shufps, signs, signs, 0b11'11'01'01);
}

Reg Expander::operate_on_floats(Op op, bool wide, Reg a, Reg b, Reg c) {
  constexpr int exact = 8;  // Keeps rounding from raising the inexact flag.
  const Opcode round = level_ == avx512 ? (wide ? vrndscalepd : vrndscaleps) : (wide ? roundpd : roundps);
  switch (op) {
    case Op::add: commutative(wide ? addpd : addps, a, b); break;
    case Op::sub: binary(wide ? subpd : subps, a, b); break;
    case Op::mul: commutative(wide ? mulpd : mulps, a, b); break;
    case Op::div: binary(wide ? divpd : divps, a, b); break;
    case Op::min: binary(wide ? minpd : minps, a, b); break;
    case Op::max: binary(wide ? maxpd : maxps, a, b); break;
    case Op::sqrt: return unary(wide ? sqrtpd : sqrtps, a);
    case Op::round: return unary(round, a, exact | 0);
    case Op::floor: return unary(round, a, exact | 1);
    case Op::ceil: return unary(round, a, exact | 2);
    case Op::trunc: return unary(round, a, exact | 3);
    case Op::fma:
      ternary(wide ? fma_f64 : fma_f32, a, b, c, any);
      latest().op = op;
      latest().destructive = level_ >= avx2;
      break;
    default: unsupported("operation {} is not defined on floats", static_cast<int>(op));
  }
  latest().broadcast = level_ == avx512 && !wide ? 4 : 0;
  return latest().result;
}

Reg Expander::operate_on_integers(Op op, DType type, Reg a, Reg b, Reg c, int places) {
  const bool wide = type == s64, is_emulated = wide && level_ != avx512;
  switch (op) {
    case Op::add: return integer(wide ? paddq : paddd, a, b, either);
    case Op::sub: return integer(wide ? psubq : psubd, a, b, second);
    case Op::mul: return is_emulated ? multiply_s64(a, b) : integer(wide ? vpmullq : pmulld, a, b, either);
    case Op::fma: return this->op(Op::add, type, this->op(Op::mul, type, a, b), c);
    case Op::div:
    case Op::rem: return wide ? divide_s64(op, a, b) : divide_s32(op, a, b);
    case Op::min:
      return is_emulated ? blend(compare_integers(Op::less, true, a, b), a, b)
                         : integer(wide ? vpminsq : pminsd, a, b, either);
    case Op::max:
      return is_emulated ? blend(compare_integers(Op::less, true, a, b), b, a)
                         : integer(wide ? vpmaxsq : pmaxsd, a, b, either);
    case Op::shift_left: return integer(wide ? psllq : pslld, a, {}, 0, places);
    case Op::shift_right: return integer(wide ? psrlq : psrld, a, {}, 0, places);
    case Op::shift_right_signed:
      return is_emulated ? shift_right_signed_s64(a, places) : integer(wide ? vpsraq : psrad, a, {}, 0, places);
    default: unsupported("operation {} is not defined on integers", static_cast<int>(op));
  }
}

Reg Expander::multiply_s64(Reg a, Reg b) {
  const Reg high_by_low = integer(pmuludq, shift(Op::shift_right, s64, a, 32), b, either);
  const Reg low_by_high = integer(pmuludq, a, shift(Op::shift_right, s64, b, 32), either);
  const Reg cross = shift(Op::shift_left, s64, op(Op::add, s64, high_by_low, low_by_high), 32);
  return op(Op::add, s64, cross, integer(pmuludq, a, b, either));
}

/// An f64 quotient is close enough to truncate to the right integer.
Reg Expander::divide_s32(Op which, Reg a, Reg b) {
  const auto divide_half = [&](Reg x, Reg y) {
    const Reg dividend = convert(s32, f64, x);
    return convert(f64, s32, binary(divpd, dividend, convert(s32, f64, y)));
  };
  const Reg low = divide_half(a, b), high_a = high_half(a);
  Reg result = join_halves(low, divide_half(high_a, high_half(b)));
  if (which == Op::rem) result = op(Op::sub, s32, a, op(Op::mul, s32, result, b));
  return op(Op::bit_and, s32, result, op(Op::not_equal, s32, b, constant(s32, 0)));
}

Reg Expander::convert(DType from, DType to, Reg x) {
  const int half = vector_bytes_ / 2;
  const bool is_native = level_ == avx512;  // For s64.
  switch (from) {
    case f32:
      if (to == s32) return unary(cvttps2dq, x);
      if (to == f64) return widening(cvtps2pd, x, half);
      return is_native ? widening(vcvttps2qq, x, half) : f64_to_s64(convert(f32, f64, x));
    case f64:
      if (to == s64) return is_native ? unary(vcvttpd2qq, x) : f64_to_s64(x);
      return unary(to == f32 ? cvtpd2ps : cvttpd2dq, x);
    case s64:
      if (to == s32) return low_words(x);
      return is_native ? in_registers(to == f32 ? vcvtqq2ps : vcvtqq2pd, x) : s64_to_float(to, x);
    default:
      if (to == f32) return unary(cvtdq2ps, x);
      return to == f64 ? widening(cvtdq2pd, x, half) : widen_integers(pmovsxdq, x, half);
  }
}

void Expander::dot(Reg sum, DType a_type, Reg a, DType b_type, Reg b, int lanes) {
  if (a_type == s8 && b_type == u8) return dot(sum, b_type, b, a_type, a, lanes);
  const bool is_mixed = a_type != b_type;
  if (a_type == bf16 ? features_.bf16 : features_.vnni && (is_mixed || a_type == s16)) {
    ternary(is_mixed ? vpdpbusd : a_type == s16 ? vpdpwssd : vdpbf16ps, a, b, sum, is_mixed ? second : either);
    latest().op = Op::fma;
    latest().broadcast = level_ == avx512 ? 4 : 0;
    latest().result = sum;
  } else if (a_type == bf16) {
    vir::Expander::dot(sum, a_type, a, b_type, b, lanes);
  } else if (a_type == s16 && level_ == avx && lanes * 4 <= part) {
    const Reg products = on_first_part(native(pmaddwd, a, b, either, part));
    latest().op = Op::fma;
    copy(sum, on_first_part(native(paddd, sum, products, either, part)));
  } else if (a_type == s16) {
    const Reg products = integer(pmaddwd, a, b, either);
    latest().op = Op::fma;
    copy(sum, op(Op::add, s32, sum, products));
  } else {
    // The instruction that multiplies bytes saturates, so the even and the odd ones become s16.
    for (const bool odd : {false, true}) {
      const auto words = [&](DType type, Reg x) {
        if (type == u8 && !odd) return commutative(andps, x, constant(s32, 0x00ff00ff));
        return integer(type == u8 ? psrlw : psraw, odd ? x : integer(psllw, x, {}, 0, 8), {}, 0, 8);
      };
      const Reg a_words = words(a_type, a);
      dot(sum, s16, a_words, s16, words(b_type, b), lanes);
    }
  }
}

void Expander::short_dot(Reg sum, Reg a, Reg b) {
  const Reg products = integer(pmaddubsw, a, b, second);
  latest().op = Op::fma;
  copy(sum, integer(paddw, sum, products, either));
}

}  // namespace kiln::cpu::x86

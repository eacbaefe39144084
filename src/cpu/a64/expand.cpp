// Picks NEON instructions.
#include <algorithm>

#include "base/errors.hpp"
#include "cpu/a64/instructions.hpp"
#include "cpu/vir/expander.hpp"
#include "expr/scalar.hpp"

namespace kiln::cpu::a64 {
namespace {

using namespace vir;

constexpr Word width_of(DType type) { return lane_bytes(type) == 8 ? wide : 0; }

class NeonExpander final : public Expander {
 public:
  NeonExpander(Function& function, const Features& features) : Expander(function), features_(features) {}

 private:
  /// Other forms of a register's value, which its users can take instead.
  struct Origin {
    Reg vector;  // It repeats this lane of this vector.
    int lane = 0;
    Reg wide_mask;
    Reg split;  // See split_pairs.
    size_t split_at = 0;
  };

  Reg native(Word word, Reg a, Reg b = {}, Reg c = {}, Form form = Form::plain) {
    Instruction& instruction = function_.append(Code::native);
    instruction.opcode = static_cast<uint8_t>(form);
    instruction.args = {a, b, c};
    instruction.immediate = word;
    instruction.destructive = form == Form::select;
    if (form == Form::accumulate) {
      instruction.tied = 2;
      instruction.foldable = 1 << 2;
      instruction.bytes = vector_bytes;
    }
    return instruction.result = function_.temporary(form != Form::to_scalar);
  }
  Reg choose(Reg mask, Reg if_true, Reg if_false) { return native(0, mask, if_true, if_false, Form::select); }
  Reg high_half(Reg x) { return native(ext(8), x, x); }

  Origin& origin(Reg reg) {
    if (reg.id >= std::ssize(origins_)) origins_.resize(function_.values.size() * 2);
    return origins_[reg.id];
  }
  Reg repeat_lane(Reg vector, int size, int lane) {
    const Reg result = native(dup_lane(size, lane), vector);
    if (size == 4 && function_[vector].kind != Value::variable) origin(result) = {vector, lane};
    return result;
  }
  /// c + a * b, by the first word if no factor repeats a lane, and by the others if b or a does.
  Reg multiply_add(std::array<Word, 3> words, Reg a, Reg b, Reg c) {
    const Origin first = origin(a), second = origin(b);
    const Reg result = second.vector  ? native(by_lane(words[1], second.lane), a, second.vector, c, Form::accumulate)
                       : first.vector ? native(by_lane(words[2], first.lane), b, first.vector, c, Form::accumulate)
                                      : native(words[0], a, b, c, Form::accumulate);
    function_.instructions.back().op = Op::fma;
    return result;
  }

  // The emitter reaches any such offset.
  bool is_immediate(int64_t value) const override { return value == static_cast<int32_t>(value); }

  void constrain_scalar(Instruction& instruction) const override {
    if (!instruction.args[1] && (instruction.op == Op::mul || !add_immediate(instruction.immediate)))
      instruction.args[1] = function_.scalar(instruction.immediate);
  }

  static Instruction access_piece(bool loads, Reg packed, Address address, int size, int lane) {
    if (lane == 0)
      return {.code = loads ? Code::load : Code::store,
              .bytes = static_cast<uint8_t>(size),
              .args = {packed},
              .address = address};
    return {.code = Code::native,
            .opcode = static_cast<uint8_t>(loads ? Form::load_lane : Form::store_lane),
            .args = {packed},
            .address = address,
            .immediate = access_lane(loads, size, lane)};
  }

  Reg insert_element(Reg packed, int lane, Address address, int size) override {
    return define(access_piece(true, packed, address, size, lane));
  }

  Reg load_packed(Address address, int bytes) override {
    Reg packed;
    for (int size = vector_bytes, done = 0; done < bytes; done += bytes & size, size /= 2)
      if (bytes & size) packed = insert_element(packed, done / size, address + done, size);
    return packed;
  }

  void store_packed(Address address, Reg packed, int bytes) override {
    for (int size = vector_bytes, done = 0; done < bytes; done += bytes & size, size /= 2)
      if (bytes & size) append(access_piece(false, packed, address + done, size, done / size));
  }

  void store_elements(std::span<const Address> addresses, Reg packed, int size) override {
    for (int i = 0; i < std::ssize(addresses); ++i) append(access_piece(false, packed, addresses[i], size, i));
  }

  Reg broadcast_packed(Address address, int size) override { return repeat_lane(load_packed(address, size), size, 0); }

  Reg unpack(DType storage, Reg packed) override {
    if (storage == f16) return native(fcvtl, packed);
    for (int size = size_of(storage); size < 4; size *= 2)
      packed = native(storage == s8 || storage == s16 ? sxtl(size) : uxtl(size), packed);
    return packed;
  }

  Reg pack(DType storage, Reg value, int) override {
    if (storage == f16) return native(fcvtn, value);
    for (int size = 2; size >= size_of(storage); size /= 2) value = native(xtn(size), value);
    return value;
  }

  void load_transposed(DType storage, std::span<const Address> rows, std::span<Reg> columns) override {
    if (size_of(storage) == 8 || columns.size() == 1) return Expander::load_transposed(storage, rows, columns);
    std::array<Reg, 2> even, odd;  // Of the columns, for each pair of rows. Unused ones are dead code.
    const auto row = [&](size_t i) { return load(storage, rows[i], static_cast<int>(columns.size())); };
    for (size_t pair = 0; 2 * pair < rows.size(); ++pair) {
      const Reg upper = row(2 * pair), lower = 2 * pair + 1 < rows.size() ? row(2 * pair + 1) : upper;
      even[1] = even[pair] = native(trn1, upper, lower);
      odd[1] = odd[pair] = native(trn2, upper, lower);
    }
    for (size_t j = 0; j < columns.size(); ++j) {
      const std::array<Reg, 2>& from = j % 2 ? odd : even;
      columns[j] = native((j < 2 ? zip1 : zip2) | wide, from[0], from[1]);
    }
  }

  Reg first_lane(DType type, Reg vector) override {
    return native(move_to_scalar(lane_bytes(type)), vector, {}, {}, Form::to_scalar);
  }

  Reg splat(DType type, Reg scalar) override {
    return native(dup_scalar(lane_bytes(type)), scalar, {}, {}, Form::from_scalar);
  }

  Reg shuffle(Reg x, std::span<const int> pattern) override {
    const int first = pattern[0];
    const auto matches = [&](auto source_of) {
      for (int i = 0; i < std::ssize(pattern); ++i)
        if (pattern[i] != source_of(i)) return false;
      return true;
    };
    if (matches([&](int i) { return (first + i) % 4; })) return first ? native(ext(4 * first), x, x) : x;
    if (matches([&](int) { return first; })) return repeat_lane(x, 4, first);
    if (matches([](int i) { return i ^ 1; })) return native(rev64, x);
    std::array<uint64_t, 4> bytes = {};
    std::ranges::transform(pattern, bytes.begin(), [](uint64_t lane) { return lane * byte_step + first_bytes; });
    return native(tbl, x, function_.table(s32, bytes));
  }

  Reg permute(Reg x, Reg numbers) override {
    const Reg lanes = native(and_bits, numbers, constant(s32, 3));
    return native(tbl, x, op(Op::fma, s32, lanes, constant(s32, byte_step), constant(s32, first_bytes)));
  }

  Reg operate(Op op, DType type, Reg a, Reg b, Reg c, int places) override {
    const bool is_wide = width_of(type);
    switch (op) {
      case Op::bit_and: return native(and_bits, a, b);
      case Op::bit_or: return native(orr, a, b);
      case Op::bit_xor: return native(eor, a, b);
      case Op::select: {
        const Reg known = origin(a).wide_mask;
        return choose(!is_wide ? a : known ? known : native(sxtl(4), a), b, c);
      }
      case Op::equal:
      case Op::not_equal:
      case Op::less:
      case Op::less_equal: {
        const Reg mask = compare(op, type, a, b);
        if (!is_wide) return mask;
        const Reg narrow = native(xtn(4), mask);
        origin(narrow).wide_mask = mask;
        return narrow;
      }
      case Op::min:
      case Op::max: return extreme(op == Op::min, type, a, b);
      default:
        return is_float(type) ? operate_on_floats(op, type, a, b, c) : operate_on_integers(op, type, a, b, c, places);
    }
  }

  Reg compare(Op op, DType type, Reg a, Reg b) {
    if (op == Op::not_equal) return native(mvn, compare(Op::equal, type, a, b));
    const bool real = is_float(type);
    const Word word = op == Op::equal  ? (real ? fcmeq : cmeq)
                      : op == Op::less ? (real ? fcmgt : cmgt)
                                       : (real ? fcmge : cmge);
    return native(word | width_of(type), b, a);
  }

  Reg extreme(bool least, DType type, Reg a, Reg b) {
    if (type == s32) return native(least ? smin : smax, a, b);
    // fmin and fmax differ from the formula only where a is NaN or both are zeros.
    if (is_float(type) && function_.is_constant(a) && std::abs(expr::number_of(type, function_[a].bits)) > 0)
      return native((least ? fmin : fmax) | width_of(type), a, b);
    return choose(least ? compare(Op::less, type, a, b) : compare(Op::less, type, b, a), a, b);
  }

  Reg operate_on_floats(Op op, DType type, Reg a, Reg b, Reg c) {
    const Word width = width_of(type);
    switch (op) {
      case Op::add: return native(fadd | width, a, b);
      case Op::sub: return native(fsub | width, a, b);
      case Op::mul: return native(fmul | width, a, b);
      case Op::div: return native(fdiv | width, a, b);
      case Op::sqrt: return native(fsqrt | width, a);
      case Op::round: return native(frintn | width, a);
      case Op::floor: return native(frintm | width, a);
      case Op::ceil: return native(frintp | width, a);
      case Op::trunc: return native(frintz | width, a);
      case Op::fma:
        return width ? native(fmla | wide, a, b, c, Form::accumulate)
                     : multiply_add({fmla, fmla_lane, fmla_lane}, a, b, c);
      default: unsupported("operation {} is not defined on floats", static_cast<int>(op));
    }
  }

  Reg operate_on_integers(Op op, DType type, Reg a, Reg b, Reg c, int places) {
    const Word width = width_of(type);
    const int size = lane_bytes(type);
    switch (op) {
      case Op::add: return native(add | width, a, b);
      case Op::sub: return native(sub | width, a, b);
      case Op::mul: return width ? multiply_s64(a, b) : native(mul, a, b);
      case Op::fma: return width ? native(add | wide, multiply_s64(a, b), c) : native(mla, a, b, c, Form::accumulate);
      case Op::div:
      case Op::rem: return width ? divide_s64(op, a, b) : divide_s32(op, a, b);
      case Op::shift_left: return native(shl(size, places), a);
      case Op::shift_right: return places ? native(ushr(size, places), a) : a;
      case Op::shift_right_signed: return places ? native(sshr(size, places), a) : a;
      default: unsupported("operation {} is not defined on integers", static_cast<int>(op));
    }
  }

  void dot(Reg sum, DType a_type, Reg a, DType b_type, Reg b, int lanes) override {
    if (a_type == s8 && b_type == u8) return dot(sum, b_type, b, a_type, a, lanes);
    if (a_type == bf16 && features_.bf16) return copy(sum, multiply_add({bfdot, bfdot_lane, bfdot_lane}, a, b, sum));
    if (a_type == s8 && features_.dot) return copy(sum, multiply_add({sdot, sdot_lane, sdot_lane}, a, b, sum));
    if (b_type == u8 && features_.dot) return copy(sum, multiply_add({udot, udot_lane, udot_lane}, a, b, sum));
    if (a_type != b_type && features_.i8mm) return copy(sum, multiply_add({usdot, usdot_lane, sudot_lane}, a, b, sum));
    if (a_type != s16) return Expander::dot(sum, a_type, a, b_type, b, lanes);
    const Reg x = split_pairs(a), y = split_pairs(b);
    copy(sum, native(smlal, x, y, sum, Form::accumulate));
    copy(sum, multiply_add({smlal2}, x, y, sum));
  }

  /// The first s16 of each pair, and then the second. All the products of a block share this.
  Reg split_pairs(Reg x) {
    const auto ends_block = [](const Instruction& instruction) { return instruction.code == Code::end; };
    const std::span<const Instruction> since = std::span(function_.instructions).subspan(origin(x).split_at);
    if (!origin(x).split || function_[x].kind == Value::variable || std::ranges::any_of(since, ends_block)) {
      constexpr uint64_t bytes[] = {0x0d0c090805040100, 0x0f0e0b0a07060302};
      origin(x).split_at = function_.instructions.size();
      origin(x).split = native(tbl, x, function_.table(s64, bytes));
    }
    return origin(x).split;
  }

  Reg load_pairs(DType storage, Address address, int lanes) override {
    return native(storage == s8 ? sxtl(1) : uxtl(1), load_packed(address, 2 * lanes));
  }

  Reg multiply_s64(Reg a, Reg b) {
    const Reg cross = native(shl(8, 32), native(uaddlp, native(mul, a, native(rev64, b))));
    const Reg low_a = native(xtn(4), a);
    return native(add | wide, cross, native(umull, low_a, native(xtn(4), b)));
  }

  /// An f64 quotient is close enough to truncate to the right integer.
  Reg divide_s32(Op op, Reg a, Reg b) {
    const auto divide_half = [&](Reg x, Reg y) {
      const Reg dividend = convert(s32, f64, x);
      return native(fcvtzs | wide, native(fdiv | wide, dividend, convert(s32, f64, y)));
    };
    const Reg low = divide_half(a, b), high_a = high_half(a);
    Reg result = native(uzp1, low, divide_half(high_a, high_half(b)));
    if (op == Op::rem) result = native(sub, a, native(mul, result, b));
    return native(bic, result, native(cmeq, b, constant(s32, 0)));
  }

  Reg convert(DType from, DType to, Reg x) override {
    if (from == s32)
      return to == f32 ? native(scvtf, x) : to == s64 ? native(sxtl(4), x) : convert(s64, to, convert(s32, s64, x));
    if (from == s64) return to == s32 ? native(xtn(4), x) : to == f64 ? native(scvtf | wide, x) : s64_to_float(to, x);
    if (is_float(to)) return native((to == f64 ? fcvtl : fcvtn) | wide, x);
    if (from == f32 && to == s64) return convert(f64, to, convert(f32, f64, x));
    // fcvtzs saturates, which is right only at the low end.
    const Reg fits = compare(Op::less, from, x, constant(from, expr::bits_of(from, to == s32 ? 0x1p31 : 0x1p63)));
    const Reg lowest = from == f32 ? constant(s32, uint64_t{1} << 31) : constant(s64, uint64_t{1} << 63);
    const Reg whole = choose(fits, native(fcvtzs | width_of(from), x), lowest);
    return from == f64 && to == s32 ? native(sqxtn(4), whole) : whole;
  }

  /// tbl picks bytes: those of lane i are i * byte_step + first_bytes.
  static constexpr uint64_t byte_step = 0x04040404, first_bytes = 0x03020100;

  const Features features_;
  std::vector<Origin> origins_;
};

}  // namespace

void expand(vir::Function& function, const Features& features) { NeonExpander(function, features).run(); }

}  // namespace kiln::cpu::a64

// Picks x86 instructions, for any level from SSE4.1 to AVX-512.
#pragma once

#include "cpu/vir/expander.hpp"
#include "cpu/x86/instructions.hpp"

namespace kiln::cpu::x86 {

class Expander final : public vir::Expander {
 public:
  Expander(vir::Function& function, const Features& features)
      : vir::Expander(function), features_(features), level_(features.level), vector_bytes_(features.vector_bytes()) {}

 private:
  using Address = vir::Address;
  using Instruction = vir::Instruction;
  using Reg = vir::Reg;
  using enum Features::Level;

  /// Most shuffles stay within parts of this many bytes.
  static constexpr int part = 16;
  // Masks of the arguments that may be in memory. The emitter swaps those of a commutative instruction.
  static constexpr uint8_t first = 1, second = 2, either = 3, any = 7;

  // Forms of instruction.

  Reg native(Opcode opcode, Reg a, Reg b, uint8_t foldable, int bytes, int immediate = 0) {
    Instruction& instruction = function_.append(vir::Code::native);
    instruction.opcode = static_cast<uint8_t>(opcode);
    instruction.foldable = foldable;
    // SSE needs whole operands aligned, as only constants and spills are known to be, so no load is long enough.
    instruction.bytes = static_cast<uint8_t>(level_ == sse41 && bytes == part ? UINT8_MAX : bytes);
    instruction.args[0] = a;
    instruction.args[1] = b;
    instruction.immediate = immediate;
    return instruction.result = function_.temporary(opcode != Opcode::to_scalar);
  }
  Instruction& latest() { return function_.instructions.back(); }
  Reg unary(Opcode opcode, Reg x, int immediate = 0) { return native(opcode, x, {}, first, vector_bytes_, immediate); }
  Reg in_registers(Opcode opcode, Reg x, int immediate = 0) { return native(opcode, x, {}, 0, 0, immediate); }
  Reg widening(Opcode opcode, Reg x, int bytes) { return native(opcode, x, {}, first, bytes); }
  Reg binary(Opcode opcode, Reg a, Reg b, int immediate = 0) {
    return native(opcode, a, b, second, vector_bytes_, immediate);
  }
  Reg commutative(Opcode opcode, Reg a, Reg b) { return native(opcode, a, b, either, vector_bytes_); }
  Reg ternary(Opcode opcode, Reg a, Reg b, Reg c, uint8_t foldable) {
    native(opcode, a, b, foldable, vector_bytes_);
    latest().args[2] = c;
    return latest().result;
  }
  /// Makes the latest instruction work on one part alone.
  Reg on_first_part(Reg result) {
    latest().width = part;
    return result;
  }
  /// An instruction whose last argument is in memory.
  Reg from_memory(Opcode opcode, Reg a, Address address, int bytes, int immediate = 0);
  /// These two go a part at a time where integer instructions are no wider.
  Reg integer(Opcode opcode, Reg a, Reg b, uint8_t foldable, int immediate = 0);
  Reg widen_integers(Opcode opcode, Reg x, int bytes);

  // Movement.

  Reg part_of(Reg x, int index, int bytes = part);
  Reg with_part(Reg x, int index, Reg piece, int bytes = part);
  Reg high_half(Reg x);
  Reg join_halves(Reg low, Reg high);
  Reg low_words(Reg x);
  Reg repeat_first(Reg x, int size);
  Reg mask_constant(uint64_t bits);
  Reg mask_of_first(int bytes);
  void store_piece(Address address, Reg packed, int size, int index);
  /// Part p of result [q][i] holds columns 4q to 4q + 3 of row 4p + i.
  std::array<std::array<Reg, 4>, 4> load_quads_by_rows(DType storage, std::span<const Address> rows, int columns);

  Reg load_packed(Address address, int bytes) override;
  void store_packed(Address address, Reg packed, int bytes) override;
  Reg broadcast_packed(Address address, int size) override;
  Reg insert_element(Reg packed, int lane, Address address, int size) override;
  void store_elements(std::span<const Address> addresses, Reg packed, int size) override;
  Reg load_pairs(DType storage, Address address, int lanes) override;
  Reg unpack(DType storage, Reg packed) override;
  Reg pack(DType storage, Reg value, int lanes) override;
  void load_transposed(DType storage, std::span<const Address> rows, std::span<Reg> columns) override;
  Reg first_lane(DType type, Reg vector) override;
  Reg splat(DType type, Reg scalar) override;
  Reg shuffle(Reg x, std::span<const int> pattern) override;
  Reg permute(Reg x, Reg numbers) override;

  // Arithmetic.

  /// A boolean is a vector of 32-bit lanes. Its twin is the same in a mask register or, below AVX-512, in 64-bit lanes.
  /// A select reads the twin, and then the vector is often dead code.
  Reg twin_of(Reg boolean) const { return boolean.id < std::ssize(twins_) ? twins_[boolean.id] : Reg{}; }
  Reg with_twin(Reg boolean, Reg twin);
  /// Makes the latest result a mask, and gives the boolean for that.
  Reg from_mask(Reg mask);
  Reg mask_of(Reg boolean);
  Reg blend(Reg lanes, Reg if_true, Reg if_false);
  Reg select(bool wide, Reg boolean, Reg if_true, Reg if_false);
  Reg operate_on_bits(Op op, bool wide, Reg a, Reg b);
  Reg compare_floats(Op op, bool wide, Reg a, Reg b);
  Reg compare_integers(Op op, bool wide, Reg a, Reg b);
  Reg operate_on_floats(Op op, bool wide, Reg a, Reg b, Reg c);
  Reg operate_on_integers(Op op, DType type, Reg a, Reg b, Reg c, int places);
  Reg multiply_s64(Reg a, Reg b);
  Reg divide_s32(Op op, Reg a, Reg b);

  bool is_immediate(int64_t value) const override { return value == static_cast<int32_t>(value); }
  void constrain_scalar(Instruction& instruction) const override;
  Reg operate(Op op, DType type, Reg a, Reg b, Reg c, int places) override;
  Reg convert(DType from, DType to, Reg x) override;
  void dot(Reg sum, DType a_type, Reg a, DType b_type, Reg b, int lanes) override;
  void short_dot(Reg sum, Reg a, Reg b) override;

  const Features features_;
  const Features::Level level_;
  const int vector_bytes_;
  std::vector<Reg> twins_;
  Reg earlier_parts_, latest_part_;  // Of the vector that insert_element is filling.
};

}  // namespace kiln::cpu::x86

// Rewrites a function into instructions that a target has. The parts that any target can use are here; each emitter
// derives a class that supplies the primitives.
#pragma once

#include <span>
#include <vector>

#include "cpu/vir/function.hpp"

namespace kiln::cpu::vir {

class Expander {
 public:
  explicit Expander(Function& function) : function_(function) {}
  Expander(const Expander&) = delete;
  virtual ~Expander() = default;

  /// Afterwards a loop's argument is a variable that its end counts down, and its immediate is 1 if it surely runs.
  void run();

 protected:
  using Op = expr::Op;

  // The primitives. A packed vector holds elements as memory does.

  /// Whether an instruction can hold this offset or scalar.
  virtual bool is_immediate(int64_t value) const = 0;
  /// Says what the allocator must know about a scalar_op.
  virtual void constrain_scalar(Instruction& instruction) const = 0;
  virtual Reg load_packed(Address address, int bytes) = 0;
  virtual void store_packed(Address address, Reg packed, int bytes) = 0;
  virtual Reg broadcast_packed(Address address, int size) = 0;
  /// Sets one element of a packed vector. For lane 0 there is no vector yet.
  virtual Reg insert_element(Reg packed, int lane, Address address, int size) = 0;
  virtual void store_elements(std::span<const Address> addresses, Reg packed, int size) = 0;
  /// Between packed elements and lanes, for f16 and the integers narrower than s32.
  virtual Reg unpack(DType storage, Reg packed) = 0;
  virtual Reg pack(DType storage, Reg value, int lanes) = 0;
  virtual Reg first_lane(DType type, Reg vector) = 0;
  virtual Reg splat(DType type, Reg scalar) = 0;
  /// The pattern is in 32-bit lanes.
  virtual Reg shuffle(Reg x, std::span<const int> pattern) = 0;
  virtual Reg permute(Reg x, Reg numbers) = 0;
  /// Any operation of a formula but convert, bitcast and narrow. `type` is that of the values, not of a mask.
  virtual Reg operate(Op op, DType type, Reg a, Reg b, Reg c, int places) = 0;
  virtual Reg convert(DType from, DType to, Reg x) = 0;
  virtual void load_transposed(DType storage, std::span<const Address> rows, std::span<Reg> columns);

  /// Adds to the variable itself. This version takes the elements apart.
  virtual void dot(Reg sum, DType a_type, Reg a, DType b_type, Reg b, int lanes);
  virtual void short_dot(Reg sum, Reg a, Reg b);
  virtual Reg load_pairs(DType storage, Address address, int lanes);

  // For the primitives to build on.

  /// These two bring the address within reach.
  void append(const Instruction& instruction);
  Reg define(const Instruction& instruction, bool vector = true);
  Reg op(Op op, DType type, Reg a, Reg b = {}, Reg c = {}) { return operate(op, type, a, b, c, 0); }
  Reg shift(Op op, DType type, Reg x, int places) { return operate(op, type, x, {}, {}, places); }
  Reg constant(DType type, uint64_t bits) { return function_.constant(type, bits); }
  Reg load(DType storage, Address address, int lanes);
  void copy(Reg to, Reg from);

  // For targets that lack these on s64.

  Reg shift_right_signed_s64(Reg x, int places);
  Reg divide_s64(Op op, Reg a, Reg b);
  Reg s64_to_float(DType type, Reg x);
  Reg f64_to_s64(Reg x);

  /// For targets that lack FMA: the product's rounding error is added back.
  Reg multiply_add_exactly(DType type, Reg a, Reg b, Reg c);

  // For targets that lack conversions of f16, which is in the low half of each lane here.

  Reg f16_bits_to_f32(Reg x);
  Reg f32_to_f16_bits(Reg x);

  Function& function_;

 private:
  using Addresses = std::array<Address, max_lanes>;

  Reg expand(const Instruction& instruction);
  Reg expand_operation(const Instruction& instruction);
  Reg expand_shuffle(const Instruction& instruction);
  Reg gather(const Instruction& instruction);

  Reg scalar_op(Op op, Reg a, Reg b);
  /// The same address, with no index.
  Address flatten(Address address);
  Addresses strided(Address address, Reg stride, int lanes);
  Reg load_elements(DType storage, std::span<const Address> addresses);
  Reg widen(DType storage, Reg packed);
  Reg narrow(DType storage, Reg value, int lanes);
  /// The result is in the high half of each lane.
  Reg round_to_bf16(Reg x);
  Reg round_to(DType storage, Reg x);
  /// Puts a vector where scalar loads can reach its lanes. There are two such places.
  Address park(Reg vector, int place);

  Reg parking_;
  Addresses rows_;
  std::array<Reg, max_lanes> columns_;
  size_t column_count_ = 0;
};

}  // namespace kiln::cpu::vir

// The vector IR: a flat list of instructions on virtual registers, with structured loops and branches.
#pragma once

#include <array>
#include <cstdint>
#include <kiln/dtype.hpp>
#include <span>
#include <string>
#include <vector>

#include "expr/formula.hpp"

namespace kiln::cpu::vir {

constexpr int max_vector_bytes = 64;
constexpr int max_lanes = max_vector_bytes / 4;
using VectorBytes = std::array<uint8_t, max_vector_bytes>;

/// A matrix register has up to `max_lanes` rows, and each is a vector.
constexpr int matrix_registers = 8;

/// The bytes that one lane of a compute type takes.
constexpr int lane_bytes(DType type) { return size_of(type) == 8 ? 8 : 4; }

/// A virtual register.
struct Reg {
  int32_t id = -1;
  explicit operator bool() const { return id >= 0; }
  friend bool operator==(Reg, Reg) = default;
};

/// base + index + offset, in bytes. The index is optional and the offset may be of any size.
struct Address {
  Reg base;
  int64_t offset = 0;
  Reg index = {};
  uint8_t scale = 1;  ///< Multiplies the index: 1, 2, 4 or 8.

  Address operator+(int64_t bytes) const { return {base, offset + bytes, index, scale}; }
};

/// The kinds of register that a target may have.
enum BankNumber : uint8_t { scalars, vectors, masks, bank_count };

/// What a register holds.
struct Value {
  enum Kind : uint8_t {
    temporary,
    variable,
    // No instruction sets the rest: they can be fetched anywhere.
    argument,  // Word `bits` of the argument array.
    local,     // The address of byte `bits` of the local memory.
    constant,  // A scalar, or a vector that repeats these 64 bits.
    table,     // The vector `Function::tables[bits]`.
  };

  Kind kind = temporary;
  bool vector = false;
  DType type = s64;
  int64_t bits = 0;
  bool mask = false;  ///< Only after expansion: a bit for each lane, on a target with registers for those.

  int bank() const { return mask ? masks : vector ? vectors : scalars; }
  bool is_given() const { return kind >= argument; }
  friend bool operator==(const Value&, const Value&) = default;
};

enum class Code : uint8_t {
  copy,
  scalar_op,    // With `immediate` in place of a missing second argument.
  load_scalar,  // Of type s64, or s32 with its sign.
  prefetch,     // Into level `immediate`.
  loop,         // `immediate` is the position of its end, until expansion.
  branch,       // Likewise.
  end,
  load,   // After expansion: moves `bytes` bytes and clears the rest of the vector.
  store,  // After expansion: moves `bytes` bytes.
  store_streaming,
  // Each byte of `immediate` names a matrix register, or here gives the rows of one.
  shape_matrices,
  clear_matrix,
  load_matrix,  // The argument is the stride.
  store_matrix,
  matrix_dot,

  // Only before expansion.
  first_lane,
  splat,
  broadcast,
  load_strided,
  store_strided,
  gather,
  row,     // Row `immediate` of a transposed load, `lanes` elements long.
  column,  // Column `immediate` of the `lanes` rows just named.
  op,
  shuffle,  // The second argument is a table of s32 lane numbers.
  permute,  // It is any s32 vector.
  dot,      // Of elements of the types `source` and `type`.
  short_dot,
  load_pairs,

  native,  // Only after expansion: `opcode` means something to the emitter.
};

struct Instruction {
  Code code = Code::copy;
  expr::Op op = expr::Op::constant;
  DType type = s64;    ///< The result's, or the storage type for an access to memory.
  DType source = s64;  ///< The first argument's.
  uint8_t lanes = 0;

  // What expansion tells the allocator.
  uint8_t opcode = 0;
  uint8_t foldable = 0;      ///< A mask of the arguments of which any one may be in memory.
  uint8_t bytes = 0;         ///< How much of that argument is read.
  int8_t folded = -1;        ///< The argument that is at `address`, and so has no register.
  bool destructive = false;  ///< The result must replace an argument, whichever one.
  int8_t tied = -1;  ///< The one argument that it must replace. If that is foldable, it is loaded into the result.

  uint8_t broadcast = 0;  ///< The size of the element that a load repeats, or that a folded load may.
  uint8_t width = 0;      ///< The bytes that it works on, if not a whole vector.

  Reg result;  ///< An instruction without one is there for its effect.
  std::array<Reg, 3> args;
  Address address;
  int64_t immediate = 0;

  bool opens_block() const { return code == Code::loop || code == Code::branch; }
  int byte_of_immediate(int index) const { return static_cast<uint8_t>(immediate >> 8 * index); }
  template <class Visit>
  [[gnu::always_inline]] void for_each_input(Visit visit) const {
    if (args[0]) visit(args[0]);
    if (args[1]) visit(args[1]);
    if (args[2]) visit(args[2]);
    if (address.base) visit(address.base);
    if (address.index) visit(address.index);
  }
};

class Function {
 public:
  int vector_bytes = 0;
  int64_t local_bytes = 0;
  std::vector<Instruction> instructions;
  std::vector<Value> values;
  std::vector<VectorBytes> tables;

  const Value& operator[](Reg reg) const { return values[reg.id]; }
  int lanes(DType type) const { return vector_bytes / lane_bytes(type); }
  bool is_constant(Reg reg) const { return (*this)[reg].kind == Value::constant; }
  /// The contents of a vector constant or table.
  VectorBytes bytes_of(Reg reg) const;

  Reg add(const Value& value) {
    values.push_back(value);
    return {static_cast<int32_t>(values.size() - 1)};
  }
  Reg temporary(bool vector, DType type = s64) {
    Value& value = values.emplace_back();
    value.vector = vector;
    value.type = type;
    return {static_cast<int32_t>(values.size() - 1)};
  }
  /// Appends an instruction to be filled in where it lies, which is several times as fast as copying one there.
  Instruction& append(Code code) {
    Instruction& instruction = instructions.emplace_back();
    instruction.code = code;
    return instruction;
  }
  /// Equal values get the same register from these.
  Reg given(const Value& value);
  Reg scalar(int64_t value) { return given({Value::constant, false, s64, value}); }
  Reg constant(DType type, uint64_t bits);
  Reg table(DType type, std::span<const uint64_t> bits);
  Reg local_memory(int64_t bytes);

 private:
  std::vector<Reg> given_;  // A hash table with open addressing.
  size_t given_count_ = 0;
};

/// A scalar_op's meaning.
int64_t evaluate_scalar(expr::Op op, int64_t a, int64_t b);

/// Lists a function that has not been expanded.
std::string to_string(const Function& function);

}  // namespace kiln::cpu::vir

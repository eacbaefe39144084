// Builds a kernel in the vector IR. Nothing is reordered, so the order of the calls is the schedule.
//
// A register holds a scalar (a 64-bit integer or pointer) or one whole vector of f32, f64, s32 or s64. A kernel that
// mixes widths works on as many lanes as fit the wide type, and its 32-bit values use the low half of a vector.
// Lanes that a load leaves out are unspecified but never denormal. A boolean is an s32 lane of all zeros or all ones.
#pragma once

#include <cstdint>
#include <kiln/dtype.hpp>
#include <span>
#include <vector>

#include "cpu/vir/function.hpp"
#include "expr/formula.hpp"

namespace kiln::cpu::vir {

class Builder {
 public:
  /// For the machine that this process runs on.
  Builder();
  Function finish() &&;

  // Scalars. Arguments and constants cost nothing until used, and hold a register only while there is room.

  /// Word `index` of the array that the kernel is called with.
  Reg argument(int index);
  Reg scalar(int64_t value);
  /// add, sub, mul, min or max.
  Reg scalar_op(expr::Op op, Reg a, Reg b);
  Reg offset(Reg pointer, int64_t bytes);
  /// Of type s64, or s32 with its sign.
  Reg load_scalar(Address address, DType type = s64);
  /// Lane 0 of an s32 or s64 vector.
  Reg first_lane(Reg vector);
  /// A pointer to `bytes` of the kernel's stack, aligned for vectors.
  Reg local_memory(int bytes);

  // Vectors. `type` is a compute type, and `storage` any element type: loads widen it and stores narrow it.
  // Only the first `lanes` elements are touched in memory.

  Reg constant(DType type, uint64_t bits);
  /// One value for each of the first lanes; the rest are 0.
  Reg constant_lanes(DType type, std::span<const uint64_t> bits);
  /// A scalar in every lane of an s32 or s64 vector.
  Reg splat(DType type, Reg scalar);
  Reg load(DType storage, Address address, int lanes);
  Reg broadcast(DType storage, Address address);
  /// Two s8 or u8 for each lane of an s32 vector, as the s16 pairs that `dot` takes.
  Reg load_pairs(DType storage, Address address, int lanes);
  void store(DType storage, Address address, Reg value, int lanes);
  /// A whole, aligned f32 vector, written past the caches. The kernel fences before it returns.
  void store_streaming(Address address, Reg value);
  /// Lane i is at address + i * stride, where the stride is a scalar, in bytes.
  Reg load_strided(DType storage, Address address, Reg stride, int lanes);
  void store_strided(DType storage, Address address, Reg stride, Reg value, int lanes);
  /// Lane i is `offsets[i]` elements from the address. The offsets are s32 or s64.
  Reg gather(DType storage, Address address, Reg offsets, int lanes);
  /// Reads `columns` adjacent elements at each address, and gives each column as a vector: lane i of result j is
  /// element j of row i. Neither count exceeds the lanes of a vector.
  std::vector<Reg> load_transposed(DType storage, std::span<const Address> rows, int columns);
  /// Asks for a line in cache level 1 or 2. Any address is safe.
  void prefetch(Address address, int level);

  /// A formula's operation, from `add` to `narrow`, with the meaning that expr::evaluate gives it. `type` is the
  /// result's compute type and `bits` is as in expr::Node. Conversions never involve booleans.
  Reg op(expr::Op op, DType type, Reg a, Reg b = {}, Reg c = {}, uint64_t bits = 0);
  /// Lane i of the result is lane pattern[i] of x; further lanes are unspecified.
  Reg shuffle(Reg x, std::span<const int> pattern);
  /// The same for f32 or s32, by an s32 vector of lane numbers, which count modulo the number of lanes.
  Reg permute(Reg x, Reg numbers);

  // Variables are the registers that may change. Every other register is set once, and is not used after the loop or
  // branch in which it was made. Arguments and constants may be used anywhere.

  Reg variable(Reg initial);
  void assign(Reg variable, Reg value);
  /// variable = op(a, b, c), with no move. For a scalar variable too.
  void update(Reg variable, expr::Op op, Reg a, Reg b, Reg c = {});
  /// Each 32-bit lane of a and b holds several elements, as memory does: four of s8 or u8, or two of s16 or bf16. This
  /// adds their products to that lane of an s32 variable, exactly, or for bf16 to an f32 one. A target's own bf16
  /// instruction may round differently and flush denormals. Given a number of lanes, the rest become unspecified.
  void dot(Reg variable, DType a_type, Reg a, DType b_type, Reg b, int lanes = max_lanes);
  /// Only where Dots::short_sums. Each 16 bits of the variable take the products of two u8 of a and two s8 of b. The
  /// caller makes sure that no sum leaves the range of s16.
  void short_dot(Reg variable, Reg a, Reg b);
  /// Moves a pointer.
  void advance(Reg variable, int64_t bytes);
  void advance(Reg variable, Reg bytes);

  // Matrix registers, only where Dots::matrices. They are named by number, and last until the kernel returns.

  /// Says how many rows each has, and clears them all. One with no rows may not be used.
  void shape_matrices(const std::array<uint8_t, matrix_registers>& rows);
  void clear_matrix(int matrix);
  /// The address has no index. The stride is a scalar, in bytes.
  void load_matrix(int matrix, Address address, Reg stride);
  void store_matrix(int matrix, Address address, Reg stride);
  /// For each row i of `sums` and each k, does a `dot` of lane k of a's row i, broadcast, with b's row k. It takes
  /// bytes or bf16, and b has as many rows as a vector has lanes.
  void matrix_dot(int sums, DType a_type, int a, DType b_type, int b);

  /// Runs the body `count` times, or not at all if that is 0 or less. The count is read once.
  template <class Body>
  void loop(Reg count, Body body) {
    begin_loop(count);
    body();
    end_block();
  }
  /// Runs the body if the scalar is above 0.
  template <class Body>
  void when(Reg condition, Body body) {
    begin_branch(condition);
    body();
    end_block();
  }

 private:
  void begin_loop(Reg count);
  void begin_branch(Reg condition);
  void end_block();

  /// Appends an instruction, and gives it a new register for its result.
  Reg define_scalar(const Instruction& instruction);
  Reg define_vector(const Instruction& instruction);
  void append(const Instruction& instruction) { function_.instructions.push_back(instruction); }
  void compute(Reg result, expr::Op op, Reg a, Reg b, Reg c, uint64_t bits);
  uint8_t checked_lanes(DType type, int64_t lanes) const;

  Function function_;
  std::vector<size_t> open_blocks_;
};

}  // namespace kiln::cpu::vir

#include "cpu/vir/interpreter.hpp"

#include <algorithm>
#include <cstring>

#include "expr/scalar.hpp"

namespace kiln::cpu::vir {
namespace {

using expr::Bits;

/// A scalar is lane 0 of type s64.
Bits lane_of(const VectorBytes& vector, DType type, size_t lane) {
  Bits bits = 0;
  if (lane_bytes(type) == 8)
    std::memcpy(&bits, &vector[lane * 8], 8);
  else
    std::memcpy(&bits, &vector[lane * 4], 4);
  return bits;
}

void set_lane(VectorBytes& vector, DType type, size_t lane, Bits bits) {
  if (type == boolean && bits) bits = UINT32_MAX;
  if (lane_bytes(type) == 8)
    std::memcpy(&vector[lane * 8], &bits, 8);
  else
    std::memcpy(&vector[lane * 4], &bits, 4);
}

class Interpreter {
 public:
  Interpreter(const Function& function, const int64_t* arguments)
      : function_(function),
        arguments_(arguments),
        registers_(function.values.size()),
        locals_(function.local_bytes / max_vector_bytes) {
    for (Reg reg = {0}; reg.id < std::ssize(registers_); ++reg.id) {
      const Value& value = function[reg];
      VectorBytes& contents = registers_[reg.id];
      if (value.kind == Value::local)
        set_lane(contents, s64, 0, reinterpret_cast<Bits>(locals_.data()) + value.bits);
      else if (value.kind > Value::local)
        contents = function.bytes_of(reg);
    }
  }

  void run(int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const Instruction& instruction = function_.instructions[at];
      if (instruction.opens_block()) {
        const int64_t count = scalar(instruction.args[0]);
        for (int64_t left = instruction.code == Code::loop ? count : count > 0; left > 0; --left)
          run(at + 1, instruction.immediate);
        at = instruction.immediate;
      } else if (instruction.result) {
        registers_[instruction.result.id] = compute(instruction);
      } else {
        perform(instruction);
      }
    }
  }

 private:
  struct alignas(max_vector_bytes) Line {
    VectorBytes bytes;
  };

  Bits lane(Reg reg, DType type, int index) const { return reg ? lane_of(registers_[reg.id], type, index) : 0; }

  /// The argument array may lack those that no instruction uses.
  int64_t scalar(Reg reg) const {
    if (reg && function_[reg].kind == Value::argument) return arguments_[function_[reg].bits];
    return static_cast<int64_t>(lane(reg, s64, 0));
  }

  uintptr_t locate(const Address& address) const {
    return static_cast<uintptr_t>(scalar(address.base)) +
           static_cast<uintptr_t>(scalar(address.index)) * address.scale + address.offset;
  }

  /// Where one lane of an access to memory is.
  void* element(const Instruction& instruction, int64_t i) const {
    const int64_t size = size_of(instruction.type);
    int64_t bytes = i * size;
    switch (instruction.code) {
      case Code::column: return reinterpret_cast<void*>(rows_[i] + instruction.immediate * size);
      case Code::broadcast: bytes = 0; break;
      case Code::load_strided: bytes = i * scalar(instruction.args[0]); break;
      case Code::store_strided: bytes = i * scalar(instruction.args[1]); break;
      case Code::gather: bytes = integer(instruction, static_cast<int>(i)) * size; break;
      default: break;
    }
    return reinterpret_cast<void*>(locate(instruction.address) + bytes);
  }

  int64_t integer(const Instruction& instruction, int i) const {
    const DType type = lane_bytes(instruction.source) == 8 ? s64 : s32;
    return expr::integer_of(type, lane(instruction.args[0], type, i));
  }

  void perform(const Instruction& instruction) {
    if (instruction.code == Code::prefetch) return;
    if (instruction.code >= Code::shape_matrices && instruction.code <= Code::matrix_dot)
      return on_matrices(instruction);
    if (instruction.code == Code::row) {
      rows_[instruction.immediate] = locate(instruction.address);
      return;
    }
    for (int i = 0; i < instruction.lanes; ++i) {
      const Bits bits = lane(instruction.args[0], instruction.type, i);
      expr::store_element(instruction.type, element(instruction, i), instruction.type == boolean ? bits & 1 : bits);
    }
  }

  /// Adds the products of as many elements as fill one sum of `type`.
  static void dot(const Instruction& instruction, DType type, uint8_t* sum, const uint8_t* a, const uint8_t* b) {
    const DType wide = expr::compute_type(type);
    Bits bits = expr::load_element(type, sum);
    for (int at = 0; at < size_of(type); at += size_of(instruction.type))
      bits = expr::evaluate({expr::Op::fma, wide}, wide, expr::load_element(instruction.source, a + at),
                            expr::load_element(instruction.type, b + at), bits);
    expr::store_element(type, sum, bits);
  }

  void on_matrices(const Instruction& instruction) {
    if (instruction.code == Code::shape_matrices) {
      for (int i = 0; i < matrix_registers; ++i) matrices_[i].assign(instruction.byte_of_immediate(i), {});
      return;
    }
    const auto matrix = [&](int i) -> auto& { return matrices_[instruction.byte_of_immediate(i)]; };
    const int bytes = function_.vector_bytes;
    for (int64_t i = 0; i < std::ssize(matrix(0)); ++i) {
      VectorBytes& row = matrix(0)[i];
      void* memory = reinterpret_cast<void*>(locate(instruction.address) + i * scalar(instruction.args[0]));
      if (instruction.code == Code::clear_matrix) row = {};
      if (instruction.code == Code::load_matrix) std::memcpy(row.data(), memory, bytes);
      if (instruction.code == Code::store_matrix) std::memcpy(memory, row.data(), bytes);
      for (int k = 0; k < bytes && instruction.code == Code::matrix_dot; k += 4)
        for (int at = 0; at < bytes; at += 4)
          dot(instruction, expr::compute_type(instruction.type), &row[at], &matrix(1)[i][k], &matrix(2)[k / 4][at]);
    }
  }

  VectorBytes compute(const Instruction& instruction) const {
    const auto [a, b, c] = instruction.args;
    const DType type = instruction.type;
    VectorBytes result = {};
    const auto fill = [&](int lanes, auto bits_of_lane) {
      for (int i = 0; i < lanes; ++i) set_lane(result, type, i, bits_of_lane(i));
      return result;
    };
    const auto load = [&](int i) { return expr::load_element(type, element(instruction, i)); };
    switch (instruction.code) {
      case Code::copy: return function_[a].vector ? registers_[a.id] : fill(1, [&, a = a](int) { return scalar(a); });
      case Code::scalar_op:
        set_lane(result, s64, 0, evaluate_scalar(instruction.op, scalar(a), scalar(b)));
        return result;
      case Code::load_scalar: set_lane(result, s64, 0, expr::integer_of(type, load(0))); return result;
      case Code::first_lane: return fill(1, [&](int) { return integer(instruction, 0); });
      case Code::splat: return fill(function_.lanes(type), [bits = scalar(a)](int) { return bits; });
      case Code::broadcast: return fill(function_.lanes(type), [bits = load(0)](int) { return bits; });
      case Code::shuffle:
      case Code::permute:
        for (int i = 0; i < instruction.lanes; ++i)
          set_lane(result, type, i, lane(a, type, static_cast<int>(lane(b, s32, i) % function_.lanes(type))));
        return result;
      case Code::dot:
      case Code::short_dot: {
        const DType sums = instruction.code == Code::dot ? expr::compute_type(type) : s16;
        result = registers_[c.id];
        for (int at = 0; at < function_.vector_bytes; at += size_of(sums))
          dot(instruction, sums, &result[at], &registers_[a.id][at], &registers_[b.id][at]);
        return result;
      }
      case Code::load_pairs:
        for (int at = 0; at < 4 * instruction.lanes; at += 2) expr::store_element(s16, &result[at], load(at / 2));
        return result;
      case Code::op: {
        const DType source = instruction.source, others = instruction.op == expr::Op::select ? type : source;
        const expr::Node node = {
            .op = instruction.op, .type = type, .bits = static_cast<uint64_t>(instruction.immediate)};
        for (int i = 0, lanes = std::min(function_.lanes(type), function_.lanes(source)); i < lanes; ++i)
          set_lane(result, type, i,
                   expr::evaluate(node, source, lane(a, source, i), lane(b, others, i), lane(c, others, i)));
        return result;
      }
      default: return fill(instruction.lanes, load);
    }
  }

  const Function& function_;
  const int64_t* arguments_;
  std::vector<VectorBytes> registers_;
  std::vector<Line> locals_;
  std::array<uintptr_t, max_lanes> rows_ = {};
  std::array<std::vector<VectorBytes>, matrix_registers> matrices_;
};

}  // namespace

void interpret(const Function& function, const int64_t* arguments) {
  Interpreter(function, arguments).run(0, std::ssize(function.instructions));
}

}  // namespace kiln::cpu::vir

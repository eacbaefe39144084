#include <cstring>

#include "base/errors.hpp"
#include "cpu/vir/function.hpp"

namespace kiln::cpu::vir {
namespace {

std::string_view name_of(Code code) {
  constexpr std::string_view names[] = {
      "copy",           "scalar",       "load_scalar", "prefetch",     "loop",
      "when",           "end",          "load",        "store",        "store_streaming",
      "shape_matrices", "clear_matrix", "load_matrix", "store_matrix", "matrix_dot",
      "first_lane",     "splat",        "broadcast",   "load_strided", "store_strided",
      "gather",         "row",          "column",      "op",           "shuffle",
      "permute",        "dot",          "short_dot",   "load_pairs",   "native"};
  static_assert(std::size(names) == static_cast<size_t>(Code::native) + 1);
  return names[static_cast<int>(code)];
}

std::string_view operation_name(expr::Op op) {
  constexpr std::string_view names[] = {"add",
                                        "sub",
                                        "mul",
                                        "div",
                                        "rem",
                                        "fma",
                                        "min",
                                        "max",
                                        "sqrt",
                                        "floor",
                                        "ceil",
                                        "round",
                                        "trunc",
                                        "and",
                                        "or",
                                        "xor",
                                        "shift_left",
                                        "shift_right",
                                        "shift_right_signed",
                                        "equal",
                                        "not_equal",
                                        "less",
                                        "less_equal",
                                        "select",
                                        "convert",
                                        "bitcast",
                                        "narrow"};
  constexpr int first = static_cast<int>(expr::Op::add);
  static_assert(std::size(names) == static_cast<int>(expr::Op::narrow) - first + 1);
  return names[static_cast<int>(op) - first];
}

std::string describe(const Function& function, Reg reg) {
  const Value& value = function[reg];
  switch (value.kind) {
    case Value::temporary: return text("{}{}", value.vector ? 'v' : 's', reg.id);
    case Value::variable: return text("{}{}", value.vector ? 'V' : 'S', reg.id);
    case Value::argument: return text("argument{}", value.bits);
    case Value::local: return text("local{}", value.bits);
    default: break;
  }
  if (!value.vector) return std::to_string(value.bits);
  const VectorBytes bytes = function.bytes_of(reg);
  const size_t size = lane_bytes(value.type), lanes = value.kind == Value::table ? function.lanes(value.type) : 1;
  std::string list;
  for (size_t lane = 0; lane < lanes; ++lane) {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes[lane * size], size);
    list += text("{}{:#x}", lane ? " " : "{", bits);
  }
  return list + "}";
}

std::string describe(const Function& function, const Instruction& instruction) {
  std::string line = instruction.result ? describe(function, instruction.result) + " = " : "";
  const bool is_arithmetic = instruction.code == Code::op || instruction.code == Code::scalar_op;
  line += is_arithmetic ? operation_name(instruction.op) : name_of(instruction.code);
  if (instruction.code >= Code::load) line += text(".{}", instruction.type);
  if (instruction.lanes) line += text(" x{}", int{instruction.lanes});
  if (const Address& address = instruction.address; address.base) {
    line += " [" + describe(function, address.base);
    if (address.index) line += " + " + describe(function, address.index);
    if (address.scale != 1) line += text(" * {}", int{address.scale});
    line += address.offset ? text(" + {}]", address.offset) : "]";
  }
  for (Reg arg : instruction.args)
    if (arg) line += " " + describe(function, arg);
  if (instruction.immediate && !instruction.opens_block()) line += text(" #{}", instruction.immediate);
  return line;
}

}  // namespace

std::string to_string(const Function& function) {
  std::string listing;
  size_t depth = 0;
  for (const Instruction& instruction : function.instructions) {
    depth -= instruction.code == Code::end;
    listing += std::string(2 * depth, ' ') + describe(function, instruction) + '\n';
    depth += instruction.opens_block();
  }
  return listing;
}

}  // namespace kiln::cpu::vir

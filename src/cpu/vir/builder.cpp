#include "cpu/vir/builder.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/errors.hpp"
#include "cpu/machine.hpp"

namespace kiln::cpu::vir {

using expr::Op;

Builder::Builder() {
  function_.vector_bytes = machine().vector_bytes;
  function_.instructions.reserve(512);
  function_.values.reserve(1024);
}

Function Builder::finish() && { return std::move(function_); }

Reg Builder::define_scalar(const Instruction& instruction) {
  append(instruction);
  return function_.instructions.back().result = function_.temporary(false);
}

Reg Builder::define_vector(const Instruction& instruction) {
  append(instruction);
  return function_.instructions.back().result = function_.temporary(true, expr::compute_type(instruction.type));
}

uint8_t Builder::checked_lanes(DType type, int64_t lanes) const {
  const int most = function_.lanes(type);
  require(lanes >= 1 && lanes <= most, "a kernel asks for {} lanes of {}; expected 1 to {}", lanes, type, most);
  return static_cast<uint8_t>(lanes);
}

Reg Builder::argument(int index) { return function_.given({Value::argument, false, s64, index}); }

Reg Builder::scalar(int64_t value) { return function_.scalar(value); }

Reg Builder::scalar_op(Op op, Reg a, Reg b) {
  if (op != Op::sub && function_.is_constant(a)) std::swap(a, b);
  if (const Value first = function_[a]; function_.is_constant(b)) {
    const int64_t second = function_[b].bits;
    if (first.kind == Value::constant) return scalar(evaluate_scalar(op, first.bits, second));
    if (op == Op::mul && second == 0) return b;
    const bool is_neutral = op == Op::mul ? second == 1 : (op == Op::add || op == Op::sub) && second == 0;
    if (is_neutral && first.kind != Value::variable) return a;
  }
  return define_scalar({.code = Code::scalar_op, .op = op, .args = {a, b}});
}

Reg Builder::offset(Reg pointer, int64_t bytes) { return scalar_op(Op::add, pointer, scalar(bytes)); }

Reg Builder::load_scalar(Address address, DType type) {
  return define_scalar({.code = Code::load_scalar, .type = type, .address = address});
}

Reg Builder::first_lane(Reg vector) {
  return define_scalar({.code = Code::first_lane, .source = function_[vector].type, .args = {vector}});
}

Reg Builder::local_memory(int bytes) { return function_.local_memory(bytes); }

Reg Builder::constant(DType type, uint64_t bits) { return function_.constant(type, bits); }

Reg Builder::constant_lanes(DType type, std::span<const uint64_t> bits) { return function_.table(type, bits); }

Reg Builder::splat(DType type, Reg scalar) {
  if (function_.is_constant(scalar)) return constant(type, function_[scalar].bits);
  return define_vector({.code = Code::splat, .type = type, .args = {scalar}});
}

Reg Builder::load(DType storage, Address address, int lanes) {
  return define_vector(
      {.code = Code::load, .type = storage, .lanes = checked_lanes(storage, lanes), .address = address});
}

Reg Builder::broadcast(DType storage, Address address) {
  return define_vector({.code = Code::broadcast, .type = storage, .address = address});
}

Reg Builder::load_pairs(DType storage, Address address, int lanes) {
  return define_vector(
      {.code = Code::load_pairs, .type = storage, .lanes = checked_lanes(s32, lanes), .address = address});
}

void Builder::store(DType storage, Address address, Reg value, int lanes) {
  append({.code = Code::store,
          .type = storage,
          .lanes = checked_lanes(storage, lanes),
          .args = {value},
          .address = address});
}

void Builder::store_streaming(Address address, Reg value) {
  const auto lanes = static_cast<uint8_t>(function_.lanes(f32));
  append({.code = Code::store_streaming, .type = f32, .lanes = lanes, .args = {value}, .address = address});
}

Reg Builder::load_strided(DType storage, Address address, Reg stride, int lanes) {
  const uint8_t count = checked_lanes(storage, lanes);
  return define_vector(
      {.code = Code::load_strided, .type = storage, .lanes = count, .args = {stride}, .address = address});
}

void Builder::store_strided(DType storage, Address address, Reg stride, Reg value, int lanes) {
  const uint8_t count = checked_lanes(storage, lanes);
  append({.code = Code::store_strided, .type = storage, .lanes = count, .args = {value, stride}, .address = address});
}

Reg Builder::gather(DType storage, Address address, Reg offsets, int lanes) {
  const DType source = function_[offsets].type;
  const uint8_t count = checked_lanes(source, checked_lanes(storage, lanes));
  return define_vector(
      {.code = Code::gather, .type = storage, .source = source, .lanes = count, .args = {offsets}, .address = address});
}

std::vector<Reg> Builder::load_transposed(DType storage, std::span<const Address> rows, int columns) {
  const uint8_t width = checked_lanes(storage, columns), height = checked_lanes(storage, std::ssize(rows));
  for (int i = 0; i < height; ++i)
    append({.code = Code::row, .type = storage, .lanes = width, .address = rows[i], .immediate = i});
  std::vector<Reg> results(width);
  for (int j = 0; j < width; ++j)
    results[j] = define_vector({.code = Code::column, .type = storage, .lanes = height, .immediate = j});
  return results;
}

void Builder::prefetch(Address address, int level) {
  append({.code = Code::prefetch, .address = address, .immediate = level});
}

void Builder::compute(Reg result, Op op, Reg a, Reg b, Reg c, uint64_t bits) {
  const DType source = function_[a].type;
  if (source == boolean) {
    // A true lane is -1, so masks are in the opposite order to booleans.
    if (op == Op::less || op == Op::less_equal) std::swap(a, b);
    if (op == Op::min || op == Op::max) op = op == Op::min ? Op::bit_and : Op::bit_or;
  }
  Instruction& instruction = function_.append(Code::op);
  instruction.op = op;
  instruction.type = function_[result].type;
  instruction.source = source;
  instruction.result = result;
  instruction.args = {a, b, c};
  instruction.immediate = static_cast<int64_t>(bits);
}

Reg Builder::op(Op op, DType type, Reg a, Reg b, Reg c, uint64_t bits) {
  const Reg result = function_.temporary(true, type);
  compute(result, op, a, b, c, bits);
  return result;
}

Reg Builder::shuffle(Reg x, std::span<const int> pattern) {
  const DType type = function_[x].type;
  const uint8_t lanes = checked_lanes(type, std::ssize(pattern));
  std::array<uint64_t, max_lanes> numbers = {};
  std::ranges::copy(pattern, numbers.begin());
  return define_vector(
      {.code = Code::shuffle, .type = type, .lanes = lanes, .args = {x, function_.table(s32, numbers)}});
}

Reg Builder::permute(Reg x, Reg numbers) {
  const DType type = function_[x].type;
  return define_vector(
      {.code = Code::permute, .type = type, .lanes = checked_lanes(type, function_.lanes(s32)), .args = {x, numbers}});
}

Reg Builder::variable(Reg initial) {
  const Reg result = function_.add({Value::variable, function_[initial].vector, function_[initial].type});
  assign(result, initial);
  return result;
}

void Builder::assign(Reg variable, Reg value) {
  require(function_[variable].kind == Value::variable, "a kernel assigns to a register that is no variable");
  append({.code = Code::copy, .result = variable, .args = {value}});
}

void Builder::update(Reg variable, Op op, Reg a, Reg b, Reg c) {
  const Value value = function_[variable];
  require(value.kind == Value::variable, "a kernel updates a register that is no variable");
  if (value.vector)
    compute(variable, op, a, b, c, 0);
  else
    append({.code = Code::scalar_op, .op = op, .result = variable, .args = {a, b}});
}

void Builder::dot(Reg variable, DType a_type, Reg a, DType b_type, Reg b, int lanes) {
  require(function_[variable].kind == Value::variable, "a kernel updates a register that is no variable");
  const auto is_byte = [](DType type) { return type == s8 || type == u8; };
  require((is_byte(a_type) && is_byte(b_type)) || (a_type == b_type && (a_type == s16 || a_type == bf16)),
          "a kernel asks for a dot product of {} and {}; expected bytes, s16 or bf16", a_type, b_type);
  append({.code = Code::dot,
          .type = b_type,
          .source = a_type,
          .lanes = static_cast<uint8_t>(lanes),
          .result = variable,
          .args = {a, b, variable}});
}

void Builder::short_dot(Reg variable, Reg a, Reg b) {
  require(function_[variable].kind == Value::variable, "a kernel updates a register that is no variable");
  append({.code = Code::short_dot, .type = s8, .source = u8, .result = variable, .args = {a, b, variable}});
}

void Builder::advance(Reg variable, int64_t bytes) { advance(variable, scalar(bytes)); }

void Builder::advance(Reg variable, Reg bytes) {
  if (!function_.is_constant(bytes) || function_[bytes].bits != 0) update(variable, Op::add, variable, bytes);
}

void Builder::shape_matrices(const std::array<uint8_t, matrix_registers>& rows) {
  append({.code = Code::shape_matrices, .immediate = std::bit_cast<int64_t>(rows)});
}

void Builder::clear_matrix(int matrix) { append({.code = Code::clear_matrix, .immediate = matrix}); }

void Builder::load_matrix(int matrix, Address address, Reg stride) {
  append({.code = Code::load_matrix, .args = {stride}, .address = address, .immediate = matrix});
}

void Builder::store_matrix(int matrix, Address address, Reg stride) {
  append({.code = Code::store_matrix, .args = {stride}, .address = address, .immediate = matrix});
}

void Builder::matrix_dot(int sums, DType a_type, int a, DType b_type, int b) {
  append({.code = Code::matrix_dot,
          .op = Op::fma,
          .type = b_type,
          .source = a_type,
          .immediate = sums | a << 8 | b << 16});
}

void Builder::begin_loop(Reg count) {
  open_blocks_.push_back(function_.instructions.size());
  append({.code = Code::loop, .args = {count}});
}

void Builder::begin_branch(Reg condition) {
  open_blocks_.push_back(function_.instructions.size());
  append({.code = Code::branch, .args = {condition}});
}

void Builder::end_block() {
  function_.instructions[open_blocks_.back()].immediate = std::ssize(function_.instructions);
  open_blocks_.pop_back();
  append({.code = Code::end});
}

}  // namespace kiln::cpu::vir

#include "cpu/vir/expander.hpp"

#include <bit>
#include <cstring>
#include <utility>

#include "base/errors.hpp"

namespace kiln::cpu::vir {

void Expander::run() {
  std::vector<Instruction> original = std::exchange(function_.instructions, {});
  function_.instructions.reserve(original.size() * 3 / 2 + 16);
  std::vector<Reg> replacements(function_.values.size());
  const auto replace = [&](Reg& reg) {
    if (reg && replacements[reg.id]) reg = replacements[reg.id];
  };
  struct Block {
    bool is_kept;
    Reg counter;
  };
  std::vector<Block> blocks;

  for (size_t at = 0; at < original.size(); ++at) {
    Instruction& instruction = original[at];
    for (Reg& arg : instruction.args) replace(arg);
    replace(instruction.address.base);
    replace(instruction.address.index);

    if (instruction.opens_block()) {
      const Reg count = instruction.args[0];
      const bool is_known = function_.is_constant(count), is_loop = instruction.code == Code::loop;
      if (is_known && function_[count].bits <= 0) {
        at = instruction.immediate;
        continue;
      }
      Block block = {!is_known || (is_loop && function_[count].bits > 1), {}};
      if (block.is_kept) {
        if (is_loop) copy(block.counter = function_.add({Value::variable}), count);
        append({.code = instruction.code,
                .foldable = 1,
                .args = {is_loop ? block.counter : count},
                .immediate = is_known});
      }
      blocks.push_back(block);
    } else if (instruction.code == Code::end) {
      const Block block = blocks.back();
      blocks.pop_back();
      if (block.is_kept) append({.code = Code::end, .foldable = 1, .result = block.counter, .args = {block.counter}});
    } else if (const Reg value = expand(instruction)) {
      const Reg result = instruction.result;
      if (function_[result].kind == Value::variable || function_[value].kind == Value::variable)
        copy(result, value);
      else
        replacements[result.id] = value;
    }
  }
}

Reg Expander::expand(const Instruction& instruction) {
  const Reg a = instruction.args[0], b = instruction.args[1];
  const Address& address = instruction.address;
  const DType type = instruction.type;
  const int size = size_of(type), lanes = instruction.lanes;
  switch (instruction.code) {
    case Code::copy: return a;
    case Code::scalar_op: return scalar_op(instruction.op, a, b);
    case Code::load_scalar: return define(instruction, false);
    case Code::first_lane: return first_lane(instruction.source, a);
    case Code::splat: return splat(type, a);
    case Code::op: return expand_operation(instruction);
    case Code::shuffle: return expand_shuffle(instruction);
    case Code::permute: return permute(a, instruction.args[1]);
    case Code::load: return load(type, address, lanes);
    case Code::load_strided:
      return load_elements(type, std::span<const Address>(strided(address, a, lanes)).first(lanes));
    case Code::gather: return gather(instruction);
    case Code::broadcast: {
      const Reg packed = broadcast_packed(address, size);
      return type == bf16 ? shift(Op::shift_left, s32, packed, 16) : widen(type, packed);
    }
    case Code::column:
      if (instruction.immediate == 0)
        load_transposed(type, std::span(rows_).first(lanes), std::span(columns_).first(column_count_));
      return columns_[instruction.immediate];
    case Code::row:
      rows_[instruction.immediate] = address;
      column_count_ = lanes;
      break;
    case Code::dot: dot(instruction.result, instruction.source, a, type, b, lanes); break;
    case Code::short_dot: short_dot(instruction.result, a, b); break;
    case Code::load_pairs: return load_pairs(type, address, lanes);
    case Code::store: store_packed(address, narrow(type, a, lanes), lanes * size); break;
    case Code::store_strided: {
      const Addresses addresses = strided(address, b, lanes);
      store_elements(std::span(addresses).first(lanes), narrow(type, a, lanes), size);
      break;
    }
    default: append(instruction);
  }
  return {};
}

Reg Expander::expand_operation(const Instruction& instruction) {
  const auto [a, b, c] = instruction.args;
  switch (instruction.op) {
    case Op::bitcast: return a;
    case Op::convert:
      return instruction.source == instruction.type ? a : convert(instruction.source, instruction.type, a);
    case Op::narrow: return round_to(static_cast<DType>(instruction.immediate), a);
    default: break;
  }
  const DType type = instruction.op == Op::select ? instruction.type : instruction.source;
  return operate(instruction.op, type == boolean ? s32 : type, a, b, c, static_cast<int>(instruction.immediate));
}

Reg Expander::expand_shuffle(const Instruction& instruction) {
  std::array<int, max_lanes> lanes, words;
  std::memcpy(lanes.data(), function_.bytes_of(instruction.args[1]).data(), sizeof lanes);
  const int parts = lane_bytes(instruction.type) / 4, count = instruction.lanes * parts;
  for (int i = 0; i < count; ++i) words[i] = lanes[i / parts] * parts + i % parts;
  return shuffle(instruction.args[0], std::span(words).first(count));
}

void Expander::append(const Instruction& instruction) {
  Address address = instruction.address;
  if (address.index && function_.is_constant(address.index))
    address = {address.base, address.offset + function_[address.index].bits * address.scale};
  // The frame's own offset is added to that of a local.
  const bool is_local = address.base && function_[address.base].kind == Value::local;
  if (!is_immediate(address.offset + (is_local ? function_[address.base].bits : 0)))
    address.base = scalar_op(Op::add, address.base, function_.scalar(std::exchange(address.offset, 0)));
  function_.instructions.emplace_back(instruction).address = address;
}

Reg Expander::define(const Instruction& instruction, bool vector) {
  append(instruction);
  return function_.instructions.back().result = function_.temporary(vector);
}

void Expander::copy(Reg to, Reg from) {
  Instruction& instruction = function_.append(Code::copy);
  instruction.foldable = 1;
  instruction.bytes = static_cast<uint8_t>(function_.vector_bytes);
  instruction.result = to;
  instruction.args[0] = from;
}

Reg Expander::scalar_op(Op op, Reg a, Reg b) {
  Instruction instruction = {.code = Code::scalar_op, .op = op, .args = {a, b}};
  if ((op == Op::add || op == Op::sub || op == Op::mul) && function_.is_constant(b)) {
    const int64_t value = op == Op::sub ? evaluate_scalar(op, 0, function_[b].bits) : function_[b].bits;
    if (is_immediate(value))
      instruction = {.code = Code::scalar_op, .op = op == Op::mul ? op : Op::add, .args = {a}, .immediate = value};
  }
  constrain_scalar(instruction);
  return define(instruction, false);
}

Address Expander::flatten(Address address) {
  if (!address.index) return address;
  const Reg bytes =
      address.scale == 1 ? address.index : scalar_op(Op::mul, address.index, function_.scalar(address.scale));
  return {scalar_op(Op::add, address.base, bytes), address.offset};
}

Expander::Addresses Expander::strided(Address address, Reg stride, int lanes) {
  Addresses addresses;
  if (function_.is_constant(stride)) {
    for (int i = 0; i < lanes; ++i) addresses[i] = address + i * function_[stride].bits;
    return addresses;
  }
  address = flatten(address);
  const Reg twice = scalar_op(Op::add, stride, stride);
  for (int i = 0; i < lanes; i += 2) {
    if (i > 0) address.base = scalar_op(Op::add, address.base, twice);
    addresses[i] = address;
    addresses[i + 1] = {address.base, address.offset, stride};
  }
  return addresses;
}

Address Expander::park(Reg vector, int place) {
  const int64_t bytes = function_.vector_bytes;
  if (!parking_) parking_ = function_.local_memory(2 * bytes);
  const Address address = {parking_, place * bytes};
  store_packed(address, vector, function_.vector_bytes);
  return address;
}

Reg Expander::load(DType storage, Address address, int lanes) {
  return widen(storage, load_packed(address, lanes * size_of(storage)));
}

Reg Expander::load_elements(DType storage, std::span<const Address> addresses) {
  Reg packed;
  for (int i = 0; i < std::ssize(addresses); ++i) packed = insert_element(packed, i, addresses[i], size_of(storage));
  return widen(storage, packed);
}

Reg Expander::gather(const Instruction& instruction) {
  const Address start = flatten(instruction.address), offsets = park(instruction.args[0], 0);
  const auto size = static_cast<uint8_t>(size_of(instruction.type));
  const int64_t step = lane_bytes(instruction.source);
  Reg packed;
  for (int i = 0; i < instruction.lanes; ++i) {
    const Reg index =
        define({.code = Code::load_scalar, .type = instruction.source, .address = offsets + i * step}, false);
    packed = insert_element(packed, i, {start.base, start.offset, index, size}, size);
  }
  return widen(instruction.type, packed);
}

void Expander::load_transposed(DType storage, std::span<const Address> rows, std::span<Reg> columns) {
  for (int64_t j = 0; j < std::ssize(columns); ++j) {
    Addresses addresses;
    for (size_t i = 0; i < rows.size(); ++i) addresses[i] = rows[i] + j * size_of(storage);
    columns[j] = load_elements(storage, std::span(addresses).first(rows.size()));
  }
}

void Expander::dot(Reg sum, DType a_type, Reg a, DType b_type, Reg b, int) {
  const int bits = 8 * size_of(a_type);
  for (int low = 0; low < 32; low += bits) {
    const auto element = [&](DType type, Reg x) {
      if (low + bits < 32) x = shift(Op::shift_left, s32, x, 32 - bits - low);
      if (type == bf16) return low ? op(Op::bit_and, s32, x, constant(s32, 0xffff0000)) : x;
      return shift(type == u8 ? Op::shift_right : Op::shift_right_signed, s32, x, 32 - bits);
    };
    const Reg first = element(a_type, a);
    copy(sum, op(Op::fma, expr::compute_type(a_type), first, element(b_type, b), sum));
  }
}

void Expander::short_dot(Reg, Reg, Reg) { unsupported("this CPU has no dot product with sums of 16 bits"); }

Reg Expander::load_pairs(DType storage, Address address, int lanes) {
  const Reg x = load(storage == s8 ? s16 : u16, address, lanes);
  const Reg low = op(Op::bit_and, s32, round_to(storage, x), constant(s32, 0xffff));
  return op(Op::bit_or, s32, low, op(Op::bit_and, s32, shift(Op::shift_left, s32, x, 8), constant(s32, 0xffff0000)));
}

Reg Expander::widen(DType storage, Reg packed) {
  if (storage == bf16) return shift(Op::shift_left, s32, unpack(u16, packed), 16);
  if (storage == boolean) return op(Op::less, s32, constant(s32, 0), unpack(u8, packed));
  return size_of(storage) < 4 ? unpack(storage, packed) : packed;
}

Reg Expander::narrow(DType storage, Reg value, int lanes) {
  if (storage == bf16) return pack(u16, shift(Op::shift_right, s32, round_to_bf16(value), 16), lanes);
  if (storage == boolean) return pack(u8, op(Op::bit_and, s32, value, constant(s32, 1)), lanes);
  return size_of(storage) < 4 ? pack(storage, value, lanes) : value;
}

Reg Expander::round_to_bf16(Reg x) {
  const Reg is_odd = op(Op::bit_and, s32, shift(Op::shift_right, s32, x, 16), constant(s32, 1));
  const Reg rounded = op(Op::add, s32, op(Op::add, s32, is_odd, constant(s32, 0x7fff)), x);
  const Reg quiet = op(Op::bit_or, s32, x, constant(s32, 0x400000));
  return op(Op::select, s32, op(Op::not_equal, f32, x, x), quiet, rounded);
}

Reg Expander::round_to(DType storage, Reg x) {
  const int spare = 32 - 8 * size_of(storage);
  switch (storage) {
    case f16: return unpack(f16, pack(f16, x, function_.lanes(f32)));
    case bf16: return op(Op::bit_and, s32, round_to_bf16(x), constant(s32, 0xffff0000));
    case u8:
    case u16: return op(Op::bit_and, s32, x, constant(s32, UINT32_MAX >> spare));
    case s8:
    case s16: return shift(Op::shift_right_signed, s32, shift(Op::shift_left, s32, x, spare), spare);
    default: return x;
  }
}

Reg Expander::shift_right_signed_s64(Reg x, int places) {
  const Reg sign = constant(s64, uint64_t{1} << (63 - places));
  return op(Op::sub, s64, op(Op::bit_xor, s64, shift(Op::shift_right, s64, x, places), sign), sign);
}

Reg Expander::divide_s64(Op which, Reg a, Reg b) {
  const Address dividends = park(a, 0), divisors = park(b, 1);
  Reg result;
  for (int64_t i = 0; i < function_.lanes(s64); ++i) {
    const Reg dividend = define({.code = Code::load_scalar, .address = dividends + 8 * i}, false);
    const Reg divisor = define({.code = Code::load_scalar, .address = divisors + 8 * i}, false);
    std::array<uint64_t, max_lanes / 2> mask = {};
    mask[i] = UINT64_MAX;
    const Reg lane = op(Op::bit_and, s64, splat(s64, scalar_op(which, dividend, divisor)), function_.table(s64, mask));
    result = result ? op(Op::bit_or, s64, result, lane) : lane;
  }
  return result;
}

Reg Expander::s64_to_float(DType type, Reg x) {
  if (type == f32) {
    // Rounding twice would go wrong, so the bits that f64 would round away become one sticky bit first.
    const Reg low = constant(s64, 0x7ff);
    const Reg sticky = op(Op::bit_or, s64, x, op(Op::add, s64, op(Op::bit_and, s64, x, low), low));
    const Reg coarse = op(Op::bit_and, s64, sticky, constant(s64, ~uint64_t{0x7ff}));
    const Reg excess = shift(Op::shift_right, s64, op(Op::add, s64, x, constant(s64, uint64_t{1} << 53)), 54);
    const Reg is_exact = op(Op::equal, s64, excess, constant(s64, 0));
    return convert(f64, f32, s64_to_float(f64, op(Op::select, s64, is_exact, x, coarse)));
  }
  // Each half goes into the significand of a large power of two. Only the last addition rounds.
  const auto number = [&](double value) { return constant(f64, std::bit_cast<uint64_t>(value)); };
  const Reg low = op(Op::bit_or, s64, op(Op::bit_and, s64, x, constant(s64, UINT32_MAX)), number(0x1p52));
  const Reg high = op(Op::bit_xor, s64, shift(Op::shift_right, s64, x, 32), number(0x1p84 + 0x1p63));
  return op(Op::add, f64, op(Op::sub, f64, high, number(0x1p84 + 0x1p63 + 0x1p52)), low);
}

Reg Expander::f64_to_s64(Reg x) {
  const auto number = [&](double value) { return constant(f64, std::bit_cast<uint64_t>(value)); };
  const Reg whole = op(Op::trunc, f64, x);
  const Reg high = op(Op::floor, f64, op(Op::mul, f64, whole, number(0x1p-32)));
  const Reg low = op(Op::fma, f64, high, number(-0x1p32), whole);
  // Adding these leaves each half in the low bits of the significand.
  const Reg high_bits = shift(Op::shift_left, s64, op(Op::add, f64, high, number(0x1.8p52)), 32);
  const Reg low_bits = op(Op::bit_and, s64, op(Op::add, f64, low, number(0x1p52)), constant(s64, UINT32_MAX));
  const Reg bits = op(Op::bit_or, s64, high_bits, low_bits);
  const Reg fits = op(Op::less, f64, op(Op::bit_and, f64, x, constant(s64, INT64_MAX)), number(0x1p63));
  return op(Op::select, s64, fits, bits, constant(s64, uint64_t{1} << 63));
}

Reg Expander::multiply_add_exactly(DType type, Reg a, Reg b, Reg c) {
  // Dekker's product: halves of significands multiply exactly. Those of f64 are short enough only if rounded.
  const auto halves = [&](Reg x) {
    const Reg rounded = type == f32 ? x : op(Op::add, s64, x, constant(s64, 1 << 26));
    const Reg high = op(Op::bit_and, type, rounded, constant(type, UINT64_MAX << (type == f32 ? 12 : 27)));
    return std::array{high, op(Op::sub, type, x, high)};
  };
  const std::array<Reg, 2> x = halves(a), y = halves(b);
  const Reg product = op(Op::mul, type, a, b);
  Reg error = op(Op::sub, type, op(Op::mul, type, x[0], y[0]), product);
  for (int i = 1; i < 4; ++i) error = op(Op::fma, type, x[i / 2], y[i % 2], error);
  const Reg sum = op(Op::add, type, product, c);
  const Reg is_finite = op(Op::equal, type, op(Op::sub, type, error, error), constant(type, 0));
  return op(Op::select, type, is_finite, op(Op::add, type, sum, error), sum);
}

Reg Expander::f16_bits_to_f32(Reg x) {
  const auto number = [&](uint32_t bits) { return constant(s32, bits); };
  const Reg magnitude = op(Op::bit_and, s32, x, number(0x7fff));
  const Reg normal = op(Op::add, s32, shift(Op::shift_left, s32, magnitude, 13), number(112 << 23));
  const Reg special = op(Op::bit_and, s32, op(Op::less, s32, number(0x7bff), magnitude), number(0x7f800000));
  const Reg denormal = op(Op::mul, f32, convert(s32, f32, magnitude), number(std::bit_cast<uint32_t>(0x1p-24F)));
  const Reg value = op(Op::select, s32, op(Op::less, s32, magnitude, number(0x400)), denormal, normal);
  const Reg sign = shift(Op::shift_left, s32, op(Op::bit_xor, s32, x, magnitude), 16);
  return op(Op::bit_or, s32, op(Op::bit_or, s32, value, special), sign);
}

/// The same steps as float_to_f16.
Reg Expander::f32_to_f16_bits(Reg x) {
  const auto number = [&](uint32_t bits) { return constant(s32, bits); };
  const Reg magnitude = op(Op::bit_and, s32, x, number(INT32_MAX)), top = shift(Op::shift_right, s32, magnitude, 13);
  const Reg rounding = op(Op::add, s32, op(Op::bit_and, s32, top, number(1)), number(0xfffU - 0x38000000));
  const Reg normal = shift(Op::shift_right, s32, op(Op::add, s32, magnitude, rounding), 13);
  const Reg denormal = op(Op::add, f32, magnitude, number(std::bit_cast<uint32_t>(0.5F)));
  Reg bits = op(Op::select, s32, op(Op::less, s32, magnitude, number(std::bit_cast<uint32_t>(0x1p-14F))),
                op(Op::bit_and, s32, denormal, number(0x7ff)), op(Op::min, s32, normal, number(0x7c00)));
  const Reg nan = op(Op::bit_or, s32, op(Op::bit_and, s32, top, number(0x3ff)), number(0x7e00));
  bits = op(Op::select, s32, op(Op::less, s32, number(0x7f800000), magnitude), nan, bits);
  return op(Op::bit_or, s32, bits, shift(Op::shift_right, s32, op(Op::bit_xor, s32, x, magnitude), 16));
}

}  // namespace kiln::cpu::vir

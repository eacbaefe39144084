#include "cpu/vir/function.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "expr/scalar.hpp"

namespace kiln::cpu::vir {
namespace {

uint64_t lane_bits(DType type, uint64_t bits) {
  if (type == boolean) return bits ? UINT32_MAX : 0;
  return lane_bytes(type) == 4 ? bits & UINT32_MAX : bits;
}

}  // namespace

VectorBytes Function::bytes_of(Reg reg) const {
  const Value& value = (*this)[reg];
  if (value.kind == Value::table) return tables[value.bits];
  VectorBytes bytes;
  for (int at = 0; at < max_vector_bytes; at += 8) std::memcpy(&bytes[at], &value.bits, 8);
  return bytes;
}

Reg Function::given(const Value& value) {
  const auto entry_for = [&](const Value& key) -> Reg& {
    const auto bits = static_cast<uint64_t>(key.bits);
    size_t at = ((bits ^ bits >> 29) * 8 + key.kind) * 0x9e3779b97f4a7c15 >> 40;
    for (;; ++at) {
      Reg& entry = given_[at & (given_.size() - 1)];
      if (!entry || (*this)[entry] == key) return entry;
    }
  };
  if (2 * given_count_ >= given_.size()) {
    for (Reg old : std::exchange(given_, std::vector<Reg>(std::max<size_t>(128, 2 * given_.size()))))
      if (old) entry_for((*this)[old]) = old;
  }
  Reg& entry = entry_for(value);
  if (!entry) {
    entry = add(value);
    ++given_count_;
  }
  return entry;
}

Reg Function::constant(DType type, uint64_t bits) {
  bits = lane_bits(type, bits);
  if (lane_bytes(type) == 4) bits |= bits << 32;
  return given({Value::constant, true, type, static_cast<int64_t>(bits)});
}

Reg Function::table(DType type, std::span<const uint64_t> bits) {
  VectorBytes bytes = {};
  const size_t size = lane_bytes(type);
  for (size_t lane = 0; lane < bits.size(); ++lane) {
    const uint64_t value = lane_bits(type, bits[lane]);
    std::memcpy(&bytes.at(lane * size), &value, size);
  }
  const int64_t index = std::ranges::find(tables, bytes) - tables.begin();
  if (index == std::ssize(tables)) tables.push_back(bytes);
  return given({Value::table, true, type, index});
}

Reg Function::local_memory(int64_t bytes) {
  const int64_t start = local_bytes;
  local_bytes += (bytes + max_vector_bytes - 1) / max_vector_bytes * max_vector_bytes;
  return given({Value::local, false, s64, start});
}

int64_t evaluate_scalar(expr::Op op, int64_t a, int64_t b) {
  return static_cast<int64_t>(expr::evaluate({op, s64}, s64, a, b, 0));
}

}  // namespace kiln::cpu::vir

// Encodes allocated NEON code for the AAPCS64 calling convention.
#include <algorithm>
#include <cstring>
#include <utility>

#include "base/errors.hpp"
#include "base/shapes.hpp"
#include "cpu/a64/instructions.hpp"

namespace kiln::cpu::a64 {
namespace {

using expr::Op;
using vir::Code;
using vir::Instruction;
using vir::Place;
using vir::Placed;

constexpr int arguments = 0;
/// The two that any call may overwrite. They hold what is too long for an instruction, and only until the next.
constexpr int scratch = 16, spare = 17;
constexpr int entry_stack = 29;

// The allocator's low numbers are the registers that a callee may overwrite.
constexpr int first_preserved_scalar = 15, first_preserved_vector = 24;
constexpr int scalar(int number) { return number < first_preserved_scalar ? number + 1 : number + 4; }
constexpr int vector(int number) {
  return number < 8 ? number : number < first_preserved_vector ? number + 8 : number - 16;
}
constexpr int scalar(Place place) { return scalar(place.number); }
constexpr int vector(Place place) { return vector(place.number); }

class Emitter {
 public:
  explicit Emitter(const vir::Function& function) : function_(function), pool_indices_(function.values.size(), -1) {}

  vir::MachineCode run(const vir::Allocation& allocation) {
    words_.reserve(allocation.code.size() * 5 / 4 + 64);
    std::vector<std::pair<bool, int>> preserved;  // Whether each is a vector, of which the low half counts.
    for (int i = first_preserved_scalar; i < allocation.scalar_registers; ++i) preserved.emplace_back(false, scalar(i));
    for (int i = first_preserved_vector, used = vectors_used(allocation); i < used; ++i)
      preserved.emplace_back(true, vector(i));
    if (allocation.frame_bytes) preserved.emplace_back(false, entry_stack);
    const int64_t preserved_bytes = round_up(8 * std::ssize(preserved), 16);
    const auto move_preserved = [&](bool loads) {
      for (int64_t offset = 0; const auto& [is_vector, number] : preserved) {
        const Access access = is_vector ? Access::of_vector(loads, 8) : Access::of_scalar(loads);
        reach(access, number, stack_pointer, std::exchange(offset, offset + 8));
      }
    };

    add_to(stack_pointer, stack_pointer, -preserved_bytes);
    move_preserved(false);
    if (allocation.frame_bytes) {
      add_to(entry_stack, stack_pointer, 0);
      add_to(scratch, stack_pointer, -allocation.frame_bytes);
      put(round_down(vir::max_vector_bytes), stack_pointer, scratch);
    }
    for (const Placed& placed : allocation.code) encode(placed);
    if (allocation.frame_bytes) add_to(stack_pointer, entry_stack, 0);
    move_preserved(true);
    add_to(stack_pointer, stack_pointer, preserved_bytes);
    put(ret);
    return with_constants();
  }

 private:
  struct Block {
    int skip;  // The branch past it, or -1.
    int top;
  };
  struct Link {
    int load;
    int constant;
  };

  int vectors_used(const vir::Allocation& allocation) const {
    int count = 0;
    for (const Placed& placed : allocation.code)
      if (placed.result.is_reg() && (placed.instruction ? function_[placed.instruction->result].vector : placed.vector))
        count = std::max(count, placed.result.number + 1);
    return count;
  }

  int here() const { return static_cast<int>(words_.size()); }
  void put(Word word, int d = 0, int n = 0, int m = 0) { words_.push_back(with_registers(word, d, n, m)); }

  void link(int from, int to) {
    if (std::abs(to - from) > most_distance) unsupported("a kernel has more than {} instructions", most_distance);
    words_[from] = at_distance(words_[from], to - from);
  }

  vir::MachineCode with_constants() {
    const size_t pool = round_up(4 * int64_t{here()}, vir::MachineCode::alignment);
    vir::MachineCode code = {std::vector<uint8_t>(pool + constants_.size() * vector_bytes), 4 * words_.size()};
    for (const auto [load, constant] : links_) link(load, (static_cast<int>(pool) + constant * vector_bytes) / 4);
    std::memcpy(code.bytes.data(), words_.data(), code.instruction_bytes);
    for (size_t i = 0; i < constants_.size(); ++i)
      std::memcpy(&code.bytes[pool + i * vector_bytes], function_.bytes_of({constants_[i]}).data(), vector_bytes);
    return code;
  }

  void set(int to, int64_t value) {
    const auto part = [&](int i) { return static_cast<uint16_t>(value >> 16 * i); };
    put(value < 0 ? move_part(movn, 0, ~part(0)) : move_part(movz, 0, part(0)), to);
    for (int i = 1; i < 4; ++i)
      if (part(i) != (value < 0 ? UINT16_MAX : 0)) put(move_part(movk, i, part(i)), to);
  }

  void add_to(int to, int from, int64_t value) {
    if (to == from && value == 0) return;
    if (const std::optional<Word> word = add_immediate(value)) return put(*word, to, from);
    set(spare, value);
    put(add_shifted(0), to, from, spare);
  }

  /// The register that holds a place's base plus its index.
  int base_of(Place place) {
    if (place.kind == Place::argument) return arguments;
    const int base = place.number < 0 ? stack_pointer : scalar(place);
    if (place.index < 0) return base;
    put(add_shifted(static_cast<int>(log2_of(place.scale))), scratch, base, scalar(place.index));
    return scratch;
  }

  void reach(Access access, int number, int base, int64_t offset) {
    if (const std::optional<Word> word = access.at_offset(offset)) return put(*word, number, base);
    set(spare, offset);
    put(access.at_index(1).value_or(0), number, base, spare);
  }

  void reach(Access access, int number, Place place) {
    if (const std::optional<Word> word = access.at_index(place.scale); word && place.index >= 0 && place.offset == 0)
      return put(*word, number, place.number < 0 ? stack_pointer : scalar(place), scalar(place.index));
    reach(access, number, base_of(place), int64_t{place.offset} * (place.kind == Place::argument ? 8 : 1));
  }

  void reach_lane(Word word, int number, Place place) {
    const int base = base_of(place);
    if (place.offset) add_to(scratch, base, place.offset);
    put(word, number, place.offset ? scratch : base);
  }

  void encode(const Placed& placed) {
    const Place to = placed.result, a = placed.args[0];
    if (!placed.instruction) return placed.vector ? copy_vector(to, a) : copy_scalar(to, a);
    const Instruction& instruction = *placed.instruction;
    if (const std::optional<Access> access = access_of(instruction)) {
      const int number = instruction.code == Code::prefetch      ? 0
                         : instruction.code == Code::load_scalar ? scalar(to)
                                                                 : vector(to.is_reg() ? to : a);
      return reach(*access, number, placed.address);
    }
    switch (instruction.code) {
      case Code::native: return encode_native(instruction, placed);
      case Code::scalar_op: return encode_scalar(instruction, scalar(to), scalar(a), placed.args[1]);
      case Code::end: return close_block(a);
      default: return open_block(instruction, a);
    }
  }

  int in_register(Place place) {
    if (place.is_reg()) return scalar(place);
    reach(Access::of_scalar(true), scratch, place);
    return scratch;
  }

  void open_block(const Instruction& instruction, Place count) {
    if (instruction.immediate) return blocks_.push_back({-1, here()});
    put(subs_immediate(0), zero_register, in_register(count));
    blocks_.push_back({here(), here() + 1});
    put(branch_if(Condition::less_equal));
  }

  void close_block(Place counter) {
    const Block block = blocks_.back();
    blocks_.pop_back();
    if (counter.kind != Place::none) {
      const int number = in_register(counter);
      put(subs_immediate(1), number, number);
      if (!counter.is_reg()) reach(Access::of_scalar(false), number, counter);
      put(branch_if(Condition::not_equal));
      link(here() - 1, block.top);
    }
    if (block.skip >= 0) link(block.skip, here());
  }

  void copy_vector(Place to, Place from) {
    if (!to.is_reg()) return reach(Access::of_vector(false, vector_bytes), vector(from), to);
    if (from.is_reg()) return put(orr, vector(to), vector(from), vector(from));
    if (from.kind != Place::constant) return reach(Access::of_vector(true, vector_bytes), vector(to), from);
    const int id = from.offset;
    if (function_.is_constant({id}) && function_[{id}].bits == 0) return put(movi_zero, vector(to));
    if (pool_indices_[id] < 0) {
      pool_indices_[id] = static_cast<int>(constants_.size());
      constants_.push_back(id);
    }
    links_.push_back({here(), pool_indices_[id]});
    put(load_literal, vector(to));
  }

  void copy_scalar(Place to, Place from) {
    if (!to.is_reg()) return reach(Access::of_scalar(false), scalar(from), to);
    switch (from.kind) {
      case Place::reg: return put(orr_x, scalar(to), zero_register, scalar(from));
      case Place::immediate: return set(scalar(to), function_[{from.offset}].bits);
      case Place::frame_address: return add_to(scalar(to), stack_pointer, from.offset);
      default: return reach(Access::of_scalar(true), scalar(to), from);
    }
  }

  void encode_scalar(const Instruction& instruction, int to, int a, Place second) {
    if (second.kind == Place::none) return add_to(to, a, instruction.immediate);
    const int b = scalar(second);
    switch (instruction.op) {
      case Op::add: return put(add_x, to, a, b);
      case Op::sub: return put(sub_x, to, a, b);
      case Op::mul: return put(mul_x, to, a, b);
      case Op::div: return put(sdiv_x, to, a, b);
      case Op::rem:
        put(sdiv_x, scratch, a, b);
        put(msub_x(a), scratch, scratch, b);
        put(subs_immediate(0), zero_register, b);
        return put(csel(Condition::not_equal), to, scratch, zero_register);
      default:
        put(subs_x, zero_register, a, b);
        return put(csel(instruction.op == Op::min ? Condition::less : Condition::greater), to, a, b);
    }
  }

  void encode_native(const Instruction& instruction, const Placed& placed) {
    const auto word = static_cast<Word>(instruction.immediate);
    const Place to = placed.result;
    const auto [a, b, c] = placed.args;
    switch (static_cast<Form>(instruction.opcode)) {
      case Form::plain:
      case Form::accumulate: return put(word, vector(to), vector(a), b.is_reg() ? vector(b) : 0);
      case Form::select:
        if (to == a) return put(bsl, vector(to), vector(b), vector(c));
        return to == c ? put(bit, vector(to), vector(b), vector(a)) : put(bif, vector(to), vector(c), vector(a));
      case Form::from_scalar: return put(word, vector(to), scalar(a));
      case Form::to_scalar: return put(word, scalar(to), vector(a));
      case Form::load_lane:
        if (to != a) copy_vector(to, a);
        return reach_lane(word, vector(to), placed.address);
      case Form::store_lane: return reach_lane(word, vector(a), placed.address);
    }
  }

  const vir::Function& function_;
  std::vector<Word> words_;
  std::vector<Block> blocks_;
  std::vector<int> constants_;     // Virtual registers, in the pool's order.
  std::vector<int> pool_indices_;  // By virtual register.
  std::vector<Link> links_;
};

}  // namespace

vir::MachineCode emit(const vir::Function& function, const vir::Allocation& allocation) {
  return Emitter(function).run(allocation);
}

}  // namespace kiln::cpu::a64

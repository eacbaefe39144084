#include "cpu/vir/allocator.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "cpu/vir/liveness.hpp"

namespace kiln::cpu::vir {
namespace {

constexpr int max_registers = 32;

Place in_register(int number) { return {Place::reg, static_cast<int8_t>(number)}; }

/// The registers of one kind.
struct Bank {
  int count = 0;
  uint32_t free = 0;
  std::array<Reg, max_registers> holders;

  uint32_t all() const { return static_cast<uint32_t>((uint64_t{1} << count) - 1); }
};

/// A loop or branch. It ends with the registers as they were at its head, so all paths agree.
struct Block {
  int head = 0;
  int end = Liveness::never;
  std::array<Bank, bank_count> banks;
  std::array<uint32_t, bank_count> saved = {};  // The registers whose values were in memory too.
};

struct Location {
  int8_t number = -1;
  int8_t home = -1;       // Its register at the head of the block.
  bool is_saved = false;  // Its current value can be fetched from memory.
  uint8_t bank = scalars;
  int slot = -1;
  int next_use = Liveness::never;
};

class Allocator {
 public:
  Allocator(const Function& function, std::array<int, bank_count> counts)
      : function_(function), liveness_(function), locations_(function.values.size()), blocks_(1) {
    for (int kind : {scalars, vectors, masks}) {
      banks_[kind].count = counts[kind];
      banks_[kind].free = banks_[kind].all();
    }
    for (Reg reg = {0}; reg.id < std::ssize(locations_); ++reg.id)
      at(reg) = {.is_saved = function[reg].is_given(),
                 .bank = static_cast<uint8_t>(function[reg].bank()),
                 .next_use = liveness_[reg].first_use};
    result_.frame_bytes = static_cast<int>(function.local_bytes);
    result_.code.reserve(function.instructions.size() * 3 / 2 + 16);
  }

  Allocation run() && {
    for (const Instruction& instruction : function_.instructions) {
      const Liveness::Point& point = liveness_[position_];
      if (instruction.code == Code::loop) prepare_loop();
      if (instruction.code == Code::end) leave_block();
      if (instruction.code == Code::end || instruction.opens_block())
        place_control(instruction);
      else
        place(instruction, point);

#pragma GCC unroll 6
      for (int k = Liveness::result; k >= 0; --k)
        if (point.operands[k]) at(point.operands[k]).next_use = point.next_use[k];
      for (Reg reg = point.first_to_end; reg; reg = liveness_[reg].next_to_end) {
        release(reg);
        if (at(reg).slot >= 0) free_slots_[at(reg).bank].push_back(at(reg).slot);
      }
      if (instruction.opens_block()) enter_block(point.block_end);
      ++position_;
    }
    return std::move(result_);
  }

 private:
  Location& at(Reg reg) { return locations_[reg.id]; }

  Place source_of(Reg reg) {
    const Value& value = function_[reg];
    const auto bits = static_cast<int32_t>(value.bits);
    switch (value.kind) {
      case Value::temporary:
      case Value::variable: return {.kind = Place::slot, .offset = at(reg).slot};
      case Value::argument: return {.kind = Place::argument, .offset = bits};
      case Value::local: return {.kind = Place::frame_address, .offset = bits};
      default: return {.kind = value.bank() == scalars ? Place::immediate : Place::constant, .offset = reg.id};
    }
  }

  Place place_of(Reg reg) { return at(reg).number >= 0 ? in_register(at(reg).number) : source_of(reg); }

  void copy(int bank, Place to, Place from) {
    if (to != from) result_.code.push_back({nullptr, bank == vectors, to, {from}, {}, bank == masks});
  }

  void occupy(Reg reg, int number) {
    Location& location = at(reg);
    Bank& bank = banks_[location.bank];
    location.number = static_cast<int8_t>(number);
    bank.holders[number] = reg;
    bank.free &= ~(1U << number);
    if (location.bank == scalars) result_.scalar_registers = std::max(result_.scalar_registers, number + 1);
  }

  void release(Reg reg) {
    Location& location = at(reg);
    if (location.number < 0) return;
    Bank& bank = banks_[location.bank];
    bank.holders[location.number] = {};
    bank.free |= 1U << location.number;
    location.number = -1;
  }

  int new_slot(int bank) {
    if (std::vector<int>& slots = free_slots_[bank]; !slots.empty()) {
      const int slot = slots.back();
      slots.pop_back();
      return slot;
    }
    const int size = bank == vectors ? function_.vector_bytes : 8;
    const int slot = (result_.frame_bytes + size - 1) / size * size;
    result_.frame_bytes = slot + size;
    return slot;
  }

  void evict(Reg reg) {
    if (Location& location = at(reg); !location.is_saved) {
      if (location.slot < 0) location.slot = new_slot(location.bank);
      copy(location.bank, source_of(reg), in_register(location.number));
      location.is_saved = true;
    }
    release(reg);
  }

  bool has_home(Reg reg) {
    const Location& location = at(reg);
    return location.home >= 0 && blocks_.back().banks[location.bank].holders[location.home] == reg;
  }

  /// The furthest next use goes, and sooner if it needs no store. But first go the values from outside the block
  /// that it has to leave in memory anyway.
  Reg choose_victim(const Bank& bank, uint32_t pinned) {
    const Block& block = blocks_.back();
    Reg victim;
    int64_t best = -1;
    for (int number = 0; number < bank.count; ++number) {
      if (pinned >> number & 1) continue;
      const Reg reg = bank.holders[number];
      int64_t score = int64_t{std::min(at(reg).next_use, block.end) - position_} << at(reg).is_saved;
      if (liveness_[reg].begin < block.head && !has_home(reg)) score += int64_t{1} << 40;
      if (score > best) {
        best = score;
        victim = reg;
      }
    }
    return victim;
  }

  int find_register(Reg reg, uint32_t pinned) {
    const Bank& bank = banks_[at(reg).bank];
    if (!bank.free) evict(choose_victim(bank, pinned));
    const int home = at(reg).home;
    return home >= 0 && (bank.free >> home & 1) ? home : std::countr_zero(bank.free);
  }

  void fetch(Reg reg, int number) {
    copy(at(reg).bank, in_register(number), source_of(reg));
    occupy(reg, number);
  }

  uint32_t registers_of_inputs(const Liveness::Point& point, int bank) {
    uint32_t mask = 0;
    for (Reg reg : std::span(point.operands).first(Liveness::result))
      if (reg && at(reg).bank == bank && at(reg).number >= 0) mask |= 1U << at(reg).number;
    return mask;
  }

  /// Brings the inputs into registers, but for one that may stay in memory.
  void fetch_inputs(const Instruction& instruction, const Liveness::Point& point) {
    unsigned foldable = instruction.foldable;
#pragma GCC unroll 6
    for (int k = Liveness::index; k >= 0; --k) {
      const Reg reg = point.operands[k];
      if (!reg || at(reg).number >= 0) continue;
      if ((foldable >> k & 1) && reg != instruction.result && source_of(reg).kind < Place::immediate) {
        foldable = 0;
        continue;
      }
      fetch(reg, find_register(reg, registers_of_inputs(point, at(reg).bank)));
    }
  }

  Place place_of(const Address& address) {
    const Value& base = function_[address.base];
    const bool is_local = base.kind == Value::local;
    return {Place::memory, is_local ? int8_t{-1} : at(address.base).number,
            address.index ? at(address.index).number : int8_t{-1}, address.scale,
            static_cast<int32_t>(address.offset + (is_local ? base.bits : 0))};
  }

  void place(const Instruction& instruction, const Liveness::Point& point) {
    fetch_inputs(instruction, point);
    const auto input = [&](int k) {
      if (k == instruction.folded) return place_of(instruction.address);
      const Reg arg = instruction.args[k];
      return !arg ? Place{} : point.operands[k] ? place_of(arg) : source_of(arg);
    };
    Place a = input(0), b = input(1), c = input(2), result;
    const Place address = instruction.address.base ? place_of(instruction.address) : Place{};

    if (instruction.tied >= 0) tie(instruction, point, instruction.tied == 0 ? a : instruction.tied == 1 ? b : c);

    int bank = scalars;
    if (instruction.result) {
      Location& location = at(instruction.result);
      if (location.number < 0) occupy(instruction.result, find_result_register(instruction, point));
      location.is_saved = false;
      bank = location.bank;
      result = in_register(location.number);
    }
    if (instruction.code == Code::copy) return copy(bank, result, a);
    if (instruction.destructive && a != result && b != result && c != result) {
      // The copy can be the load of an argument that is in memory, unless that is a broadcast.
      const auto is_whole = [&](Place place) { return place.kind != Place::memory || !instruction.broadcast; };
      const auto is_load = [&](Place place) { return place.kind > Place::reg && is_whole(place); };
      copy(bank, result, std::exchange(is_load(c) ? c : is_load(b) || !is_whole(a) ? b : a, result));
    }
    Placed& placed = result_.code.emplace_back();
    placed.instruction = &instruction;
    placed.result = result;
    placed.args = {a, b, c};
    placed.address = address;
    for (int k : {0, 1})
      if (point.operands[k] && liveness_[point.operands[k]].end == position_ && placed.args[k].is_reg())
        placed.expiring = placed.args[k];
  }

  /// Gives the result a register that holds the tied argument, and no other that is still needed.
  void tie(const Instruction& instruction, const Liveness::Point& point, Place& argument) {
    const Reg result = instruction.result, tied = instruction.args[instruction.tied];
    const Location& location = at(result);
    const uint32_t inputs = registers_of_inputs(point, location.bank);
    if (location.number < 0 || (tied != result && (inputs >> location.number & 1))) {
      const bool inherits = argument.is_reg() && liveness_[tied].end == position_;
      const int number = inherits ? argument.number : find_register(result, inputs);
      if (inherits) release(tied);
      release(result);
      occupy(result, number);
    }
    const Place place = in_register(location.number);
    copy(location.bank, place, std::exchange(argument, place));
  }

  /// An instruction reads before it writes, so its result may take the register of any input.
  int find_result_register(const Instruction& instruction, const Liveness::Point& point) {
    const Reg result = instruction.result;
    int inherited = -1;
#pragma GCC unroll 6
    for (int k = Liveness::index; k >= 0; --k) {
      const Reg reg = point.operands[k];
      if (!reg || liveness_[reg].end != position_ || at(reg).number < 0) continue;
      if (at(reg).bank == at(result).bank) inherited = at(reg).number;
      release(reg);
    }
    return inherited >= 0 && !has_home(result) ? inherited : find_register(result, 0);
  }

  void place_control(const Instruction& instruction) {
    Placed placed = {&instruction, false};
    if (instruction.args[0]) placed.args[0] = place_of(instruction.args[0]);
    if (placed.args[0].kind >= Place::immediate) {
      fetch(instruction.args[0], find_register(instruction.args[0], 0));
      placed.args[0] = place_of(instruction.args[0]);
    }
    if (instruction.result) placed.result = placed.args[0];
    result_.code.push_back(placed);
  }

  /// Decides which values from outside the loop stay in registers while it runs.
  void prepare_loop() {
    Liveness::Demand demand = liveness_.demand_of_loop(position_);
    std::ranges::sort(demand.imports, [](const auto& a, const auto& b) {
      return a.benefit != b.benefit ? a.benefit > b.benefit : a.reg.id < b.reg.id;
    });
    auto first = demand.imports.begin();
    for (int kind : {scalars, vectors, masks}) {
      const auto end = std::stable_partition(first, demand.imports.end(),
                                             [&](const auto& import) { return at(import.reg).bank == kind; });
      prepare_bank(kind, {std::exchange(first, end), end}, demand);
    }
  }

  void prepare_bank(int kind, std::span<const Liveness::Import> imports, const Liveness::Demand& demand) {
    const Bank& bank = banks_[kind];
    int spare = bank.count - demand.peak[kind] - static_cast<int>(imports.size());
    if (spare < 0) {
      // What is left out has to pass through a register now and then.
      const int room = bank.count - demand.peak_fetching[kind];
      const bool leaves_out_more =
          std::ranges::any_of(imports.subspan(std::clamp<int>(room, 0, static_cast<int>(imports.size()))),
                              [&](const auto& import) { return !function_[import.reg].is_given(); });
      imports = imports.first(std::max(0, leaves_out_more ? std::min(room, bank.count - demand.peak[kind] - 1) : room));
      spare = 0;
    }

    uint32_t idle = ~bank.free & bank.all();
    for (const Liveness::Import& import : imports)
      if (at(import.reg).number >= 0) idle &= ~(1U << at(import.reg).number);
    while (std::popcount(idle) > spare) {
      const Reg victim = choose_victim(bank, ~idle);
      idle &= ~(1U << at(victim).number);
      evict(victim);
    }
    for (const Liveness::Import& import : imports) {
      if (at(import.reg).number < 0) fetch(import.reg, find_register(import.reg, 0));
      if (import.is_written) at(import.reg).is_saved = false;
    }
  }

  void enter_block(int end) {
    Block& block = blocks_.emplace_back(Block{position_, end, banks_});
    for (int kind : {scalars, vectors, masks})
      for (int number = 0; number < banks_[kind].count; ++number)
        if (const Reg reg = banks_[kind].holders[number]; reg && at(reg).is_saved) block.saved[kind] |= 1U << number;
    mark_homes();
  }

  void mark_homes() {
    for (const Bank& bank : blocks_.back().banks)
      for (int number = 0; number < bank.count; ++number)
        if (const Reg reg = bank.holders[number]) at(reg).home = static_cast<int8_t>(number);
  }

  void leave_block() {
    for (int kind : {scalars, vectors, masks}) restore_bank(kind);
    blocks_.pop_back();
    mark_homes();
  }

  void restore_bank(int kind) {
    const Block& block = blocks_.back();
    const Bank& bank = banks_[kind];
    uint32_t misplaced = 0;
    for (int number = 0; number < bank.count; ++number) {
      const Reg reg = bank.holders[number];
      if (reg && !has_home(reg))
        evict(reg);
      else if (reg && at(reg).home != number)
        misplaced |= 1U << number;
    }
    while (misplaced) {
      uint32_t movable = misplaced;
      while (movable && bank.holders[at(bank.holders[std::countr_zero(movable)]).home]) movable &= movable - 1;
      const int number = std::countr_zero(movable ? movable : misplaced);
      const Reg reg = bank.holders[number];
      misplaced &= ~(1U << number);
      if (movable) {
        copy(kind, in_register(at(reg).home), in_register(number));
        release(reg);
        occupy(reg, at(reg).home);
      } else {
        evict(reg);  // Breaks a cycle.
      }
    }
    for (int number = 0; number < bank.count; ++number) {
      const Reg reg = block.banks[kind].holders[number];
      if (!reg || liveness_[reg].end < position_) continue;
      if (at(reg).number < 0) fetch(reg, number);
      if (!(block.saved[kind] >> number & 1)) at(reg).is_saved = false;
    }
  }

  const Function& function_;
  Liveness liveness_;
  std::vector<Location> locations_;
  std::array<Bank, bank_count> banks_;
  std::vector<Block> blocks_;  // The first stands for the whole function.
  std::array<std::vector<int>, bank_count> free_slots_;
  int position_ = 0;
  Allocation result_;
};

}  // namespace

Allocation allocate(const Function& function, int scalar_registers, int vector_registers, int mask_registers) {
  return Allocator(function, {scalar_registers, vector_registers, mask_registers}).run();
}

HotLoop Allocation::hot_loop() const {
  HotLoop hottest, current;
  int most_arithmetic = -1, arithmetic = 0;
  bool is_innermost = false;
  for (const Placed& placed : code) {
    const Instruction* instruction = placed.instruction;
    if (instruction && instruction->code == Code::loop) {
      current = {};
      arithmetic = 0;
      is_innermost = true;
      continue;
    }
    if (!is_innermost) continue;
    const auto is_slot = [](Place place) { return place.kind == Place::slot; };
    ++current.instructions;
    current.spills += is_slot(placed.result) || std::ranges::any_of(placed.args, is_slot);
    current.moves += !instruction && placed.result.is_reg() && placed.args[0].is_reg();
    if (!instruction) continue;
    current.multiply_adds += instruction->op == expr::Op::fma;
    arithmetic += instruction->code == Code::native && placed.args[1].kind != Place::none;
    if (instruction->code == Code::matrix_dot) arithmetic += max_lanes * max_lanes;
    if (instruction->code == Code::end && instruction->result) {
      is_innermost = false;
      if (std::pair(current.multiply_adds, arithmetic) > std::pair(hottest.multiply_adds, most_arithmetic))
        hottest = current, most_arithmetic = arithmetic;
    }
  }
  return hottest;
}

}  // namespace kiln::cpu::vir

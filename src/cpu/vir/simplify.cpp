#include "cpu/vir/simplify.hpp"

namespace kiln::cpu::vir {
namespace {

struct Usage {
  int reads = 0;
  int written_at = -1;
  int touched_at = -1;  // The latest read or write.
  bool was_skipped = false;
};

/// Marks what has an effect or leads to one, and counts the reads of each register.
std::vector<uint8_t> find_live(const Function& function, std::vector<Usage>& usage) {
  const std::vector<Instruction>& instructions = function.instructions;
  std::vector<uint8_t> live(instructions.size());
  std::vector<int> ends;
  // A variable's read may come before its write in a loop, and then one pass is not enough.
  for (bool again = true; again;) {
    again = false;
    int next_live = INT32_MAX;
    for (int at = static_cast<int>(instructions.size()) - 1; at >= 0; --at) {
      const Instruction& instruction = instructions[at];
      if (instruction.code == Code::end) {
        ends.push_back(at);
        continue;
      }
      bool is_needed = !instruction.result || usage[instruction.result.id].reads > 0;
      if (instruction.opens_block()) {
        is_needed = next_live < ends.back();
        live[ends.back()] = is_needed;
        ends.pop_back();
      }
      if (!is_needed) {
        if (instruction.result) usage[instruction.result.id].was_skipped = true;
        continue;
      }
      next_live = at;
      if (live[at]) continue;
      live[at] = true;
      instruction.for_each_input(
          [&](Reg input) { again |= usage[input.id].reads++ == 0 && usage[input.id].was_skipped; });
    }
  }
  return live;
}

}  // namespace

void simplify(Function& function) {
  std::vector<Instruction>& instructions = function.instructions;
  std::vector<Usage> usage(function.values.size());
  std::vector<uint8_t> live = find_live(function, usage);

  int boundary = -1, barrier = -1;  // The latest edge of a block; that or the latest store.
  int latest_load = -1;
  const auto only_use_since = [&](Reg reg, int start) {
    return reg && usage[reg.id].reads == 1 && usage[reg.id].written_at > start &&
           function[reg].kind == Value::temporary;
  };
  const auto fold_a_load = [&](Instruction& user) {
    for (int8_t k = 2; k >= 0; --k) {
      if (!(user.foldable >> k & 1) || !only_use_since(user.args[k], barrier)) continue;
      const int from = usage[user.args[k].id].written_at;
      const Instruction& load = instructions[from];
      const auto has_moved = [&](Reg reg) { return reg && usage[reg.id].written_at > from; };
      if (load.code != Code::load || (load.broadcast ? load.broadcast != user.broadcast : load.bytes < user.bytes))
        continue;
      if (has_moved(load.address.base) || has_moved(load.address.index)) continue;
      user.address = load.address;
      user.args[k] = {};
      user.folded = k;
      user.broadcast = load.broadcast;
      user.foldable = 0;
      live[from] = false;
      return;
    }
  };

  for (int at = 0; at < std::ssize(instructions); ++at) {
    if (!live[at]) continue;
    Instruction& instruction = instructions[at];
    const Reg result = instruction.result;
    if (instruction.code == Code::copy && only_use_since(instruction.args[0], boundary)) {
      const int from = usage[instruction.args[0].id].written_at;
      if (Usage& target = usage[result.id]; target.touched_at <= from) {
        instructions[from].result = result;
        target.written_at = target.touched_at = from;
        live[at] = false;
        continue;
      }
    }
    if (instruction.foldable && latest_load > barrier) fold_a_load(instruction);
    if (instruction.code == Code::load) latest_load = at;
    instruction.for_each_input([&](Reg input) { usage[input.id].touched_at = at; });
    if (result) usage[result.id].written_at = usage[result.id].touched_at = at;
    if (instruction.opens_block() || instruction.code == Code::end)
      boundary = barrier = at;
    else if (!result && instruction.code != Code::prefetch)
      barrier = at;
  }

  size_t kept = 0;
  for (size_t at = 0; at < instructions.size(); ++at)
    if (live[at]) instructions[kept++] = instructions[at];
  instructions.resize(kept);
}

}  // namespace kiln::cpu::vir

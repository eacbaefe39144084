#include "cpu/vir/liveness.hpp"

#include <algorithm>

namespace kiln::cpu::vir {

Liveness::Liveness(const Function& function)
    : function_(function),
      ranges_(function.values.size()),
      points_(function.instructions.size()),
      import_numbers_(function.values.size(), -1) {
  const std::vector<Instruction>& instructions = function.instructions;
  const int count = static_cast<int>(instructions.size());
  std::vector<int> open;

  for (int at = count - 1; at >= 0; --at) {
    const Instruction& instruction = instructions[at];
    Point& point = points_[at];
    const auto& [a, b, c] = instruction.args;
    point.operands = {a, b, c, instruction.address.base, instruction.address.index, instruction.result};
    // A copy fetches a constant or an argument straight into its result, and the stack pointer reaches locals.
    if (instruction.code == Code::copy && a && function[a].is_given()) point.operands[0] = {};
    if (point.operands[base] && function[point.operands[base]].kind == Value::local) point.operands[base] = {};

// The first of an instruction's equal operands is the one that learns of the next use.
#pragma GCC unroll 6
    for (int k = 0; k <= result; ++k)
      if (const Reg reg = point.operands[k]) {
        Range& range = ranges_[reg.id];
        point.next_use[k] = range.first_use;
        range.first_use = at;
        if (k == result) range.begin = at;
      }
    if (instruction.code == Code::end) open.push_back(at);
    if (instruction.opens_block()) {
      point.block_end = open.back();
      open.pop_back();
    }
  }

  for (int at = 0; at < count; ++at) {
#pragma GCC unroll 6
    for (Reg reg : points_[at].operands) {
      if (!reg) continue;
      Range& range = ranges_[reg.id];
      if (range.end >= at) continue;
      const auto loop = std::ranges::find_if(open, [&](int head) { return head > range.begin; });
      range.end = loop == open.end() ? at : points_[*loop].block_end;
    }
    if (instructions[at].code == Code::loop) open.push_back(at);
    if (!open.empty() && points_[open.back()].block_end == at) open.pop_back();
  }

  for (Reg reg = {0}; reg.id < std::ssize(ranges_); ++reg.id) {
    Range& range = ranges_[reg.id];
    if (range.end < 0) continue;
    range.next_to_end = points_[range.end].first_to_end;
    points_[range.end].first_to_end = reg;
  }
}

Liveness::Demand Liveness::demand_of_loop(int head) {
  Demand demand;
  demand.imports.reserve(64);
  std::array<int, bank_count> live = {};
  int depth = 0;
  const auto note_pressure = [&](std::array<int, bank_count> fetched) {
    for (int kind : {scalars, vectors, masks}) {
      demand.peak[kind] = std::max(demand.peak[kind], live[kind]);
      demand.peak_fetching[kind] = std::max(demand.peak_fetching[kind], live[kind] + fetched[kind]);
    }
  };

  for (int at = head + 1; at <= points_[head].block_end; ++at) {
    const Instruction& instruction = function_.instructions[at];
    const Point& point = points_[at];
    std::array<int, bank_count> fetched = {};
    unsigned foldable = instruction.foldable;
#pragma GCC unroll 6
    for (int k = result; k >= 0; --k) {
      const Reg reg = point.operands[k];
      if (!reg || ranges_[reg.id].begin > head) continue;
      int& number = import_numbers_[reg.id];
      if (number < 0) {
        number = static_cast<int>(demand.imports.size());
        demand.imports.push_back({reg});
      }
      // A memory operand costs less than a load, and that less than a store.
      const bool folds = k < base && (foldable >> k & 1) && reg != instruction.result;
      demand.imports[number].benefit += int64_t{k == result ? 8 : folds ? 1 : 2} << 3 * std::min(depth, 8);
      demand.imports[number].is_written |= k == result;
      if (!function_[reg].is_given()) continue;
      if (folds)
        foldable = 0;
      else
        ++fetched[function_[reg].bank()];
    }
    note_pressure(fetched);

    for (Reg reg = point.first_to_end; reg; reg = ranges_[reg.id].next_to_end)
      if (ranges_[reg.id].begin > head) --live[function_[reg].bank()];
    if (instruction.result && ranges_[instruction.result.id].begin == at) ++live[function_[instruction.result].bank()];
    depth += (instruction.code == Code::loop) - (instruction.code == Code::end && instruction.result);
  }
  for (const Import& import : demand.imports) import_numbers_[import.reg.id] = -1;
  return demand;
}

}  // namespace kiln::cpu::vir

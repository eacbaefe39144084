// Fits a function's accesses to memory to AArch64, whose offsets are short and whose broadcasts are slow.
#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "cpu/a64/instructions.hpp"

namespace kiln::cpu::a64 {
namespace {

using namespace vir;

bool is_block_edge(const Instruction& instruction) {
  return instruction.opens_block() || instruction.code == Code::end;
}

bool moves_a_pointer(const Function& function, const Instruction& instruction) {
  const Reg result = instruction.result;
  return result && !function[result].vector && function[result].kind == Value::variable;
}

/// Makes room for instructions before the positions that they are listed by.
void insert(Function& function, const std::map<size_t, Instruction>& additions, bool blocks_name_their_ends) {
  if (additions.empty()) return;
  const std::vector<Instruction> original = std::exchange(function.instructions, {});
  std::vector<Instruction>& result = function.instructions;
  result.reserve(original.size() + additions.size());
  std::vector<size_t> heads;
  auto next = additions.begin();
  for (size_t at = 0; at < original.size(); ++at) {
    if (next != additions.end() && next->first == at) result.push_back(next++->second);
    if (original[at].opens_block()) heads.push_back(result.size());
    if (original[at].code == Code::end) {
      if (blocks_name_their_ends) result[heads.back()].immediate = std::ssize(result);
      heads.pop_back();
    }
    result.push_back(original[at]);
  }
}

using AddressKey = std::tuple<int, int, int, int64_t>;
AddressKey key_of(const Address& address) { return {address.base.id, address.index.id, address.scale, address.offset}; }

}  // namespace

std::optional<Access> access_of(const Instruction& instruction) {
  switch (instruction.code) {
    case Code::load: return Access::of_vector(true, instruction.bytes);
    case Code::store: return Access::of_vector(false, instruction.bytes);
    case Code::store_streaming: return Access::of_vector(false, vector_bytes);  // The cores detect streams themselves.
    case Code::load_scalar: return Access::of_scalar(true, size_of(instruction.type));
    case Code::prefetch: return Access::of_prefetch(static_cast<int>(instruction.immediate));
    default: return {};
  }
}

void merge_broadcasts(Function& function) {
  constexpr int lanes = vector_bytes / 4;
  std::vector<Instruction>& instructions = function.instructions;
  std::map<size_t, Instruction> loads;
  std::map<AddressKey, size_t> unmerged;

  const auto merge_from = [&](size_t first) {
    const Instruction leader = instructions[first];
    std::array<size_t, lanes> members;
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const auto found = unmerged.find(key_of(leader.address + 4 * lane));
      if (found == unmerged.end() || found->second < first) return;
      members[lane] = found->second;
    }
    const Reg all = function.temporary(true, leader.type);
    loads[first] = {.code = Code::load, .type = leader.type, .lanes = lanes, .result = all, .address = leader.address};
    for (uint64_t lane = 0; lane < lanes; ++lane) {
      Instruction& member = instructions[members[lane]];
      unmerged.erase(key_of(member.address));
      const Reg pattern = function.table(s32, std::array{lane, lane, lane, lane});
      member = {
          .code = Code::shuffle, .type = member.type, .lanes = lanes, .result = member.result, .args = {all, pattern}};
    }
  };
  const auto is_candidate = [&](size_t at) {
    return instructions[at].code == Code::broadcast && size_of(instructions[at].type) == 4;
  };

  for (size_t start = 0, end = 0; start < instructions.size(); start = ++end) {
    unmerged.clear();
    for (; end < instructions.size(); ++end) {
      const Instruction& instruction = instructions[end];
      const bool has_effect = !instruction.result && instruction.code != Code::prefetch;
      if (has_effect || moves_a_pointer(function, instruction)) break;
      if (is_candidate(end)) unmerged.emplace(key_of(instruction.address), end);
    }
    for (size_t at = start; at < end; ++at)
      if (is_candidate(at)) merge_from(at);
  }
  insert(function, loads, true);
}

void share_bases(Function& function) {
  struct Group {
    Address start;  // An index and an offset never come together here.
    std::vector<size_t> members;
  };
  std::vector<Group> groups;
  std::map<size_t, Instruction> sums;
  std::vector<Instruction>& instructions = function.instructions;

  const auto settle = [&](const Group& group) {
    const Address& start = group.start;
    const Reg distance = start.index ? start.index : function.scalar(start.offset);
    if (group.members.size() == 1) {
      if (!start.index) instructions[group.members[0]].address = {start.base, 0, distance};
      return;
    }
    const Reg base = function.temporary(false);
    Instruction& sum = sums[group.members[0]];
    sum = {.code = Code::scalar_op, .op = expr::Op::add, .result = base, .args = {start.base, distance}};
    if (!start.index && add_immediate(start.offset)) sum.args[1] = {}, sum.immediate = start.offset;
    for (size_t at : group.members) instructions[at].address = {base, instructions[at].address.offset - start.offset};
  };

  for (size_t at = 0; at < instructions.size(); ++at) {
    const Instruction& instruction = instructions[at];
    const Address& address = instruction.address;
    const std::optional<Access> access = access_of(instruction);
    if (access && function[address.base].kind != Value::local && address.scale == 1 &&
        (address.index ? address.offset != 0 : !access->at_offset(address.offset))) {
      const auto near = std::ranges::find_if(groups, [&](const Group& group) {
        return group.start.base == address.base && group.start.index == address.index &&
               access->at_offset(address.offset - group.start.offset);
      });
      if (near != groups.end())
        near->members.push_back(at);
      else if (!address.index || access->at_offset(address.offset))
        groups.push_back({{address.base, address.index ? 0 : address.offset, address.index}, {at}});
    }
    const bool ends_all = is_block_edge(instruction) || at + 1 == instructions.size();
    if (!ends_all && !moves_a_pointer(function, instruction)) continue;
    std::erase_if(groups, [&](const Group& group) {
      const bool ends = ends_all || instruction.result == group.start.base || instruction.result == group.start.index;
      if (ends) settle(group);
      return ends;
    });
  }
  insert(function, sums, false);
}

}  // namespace kiln::cpu::a64

#include "cpu/machine.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <fstream>
#include <kiln/advanced.hpp>

#include "base/errors.hpp"
#include "base/settings.hpp"
#include "cpu/a64/target.hpp"
#include "cpu/vir/code_pages.hpp"
#include "cpu/x86/target.hpp"

namespace kiln::cpu {
namespace {

/// The x86 levels are in rising order.
constexpr std::array<std::string_view, 10> levels = {"interpreter", "neon",   "sse41",       "avx",         "avx2",
                                                     "avx2_vnni",   "avx512", "avx512_vnni", "avx512_bf16", "amx"};

ptrdiff_t rank_of(std::string_view level) {
  const auto found = std::ranges::find(levels, level);
  if (found != levels.end()) return found - levels.begin();
  std::string known;
  for (std::string_view name : levels) known += text("{}{}", known.empty() ? "" : ", ", name);
  invalid("KILN_ISA is '{}'; expected one of {}", level, known);
}

/// The rank that `limit_cpu_isa` asks for, until `detect` takes it.
constexpr ptrdiff_t too_late = -1;
std::atomic<ptrdiff_t> limit = levels.size() - 1;

/// Linux lists the caches of one core. sysconf would add up the L3 slices of a whole AMD package.
void read_caches(Machine& machine) {
  for (int index = 0;; ++index) {
    const std::string folder = text("/sys/devices/system/cpu/cpu0/cache/index{}/", index);
    int level = 0;
    int64_t kibibytes = 0;
    std::string type;
    if (!(std::ifstream(folder + "level") >> level)) return;
    std::ifstream(folder + "type") >> type;
    std::ifstream(folder + "size") >> kibibytes;
    if (type == "Instruction" || kibibytes <= 0 || level > 3) continue;
    (level == 1 ? machine.l1_bytes : level == 2 ? machine.l2_bytes : machine.l3_bytes) = kibibytes << 10;
  }
}

Machine detect() {
  Machine machine = {.isa = levels[0],
                     .model = "unknown",
                     .vector_bytes = 32,
                     .vector_registers = 16,
                     .l1_bytes = 32 << 10,
                     .l2_bytes = 512 << 10,
                     .l3_bytes = 8 << 20};
  read_caches(machine);

  const std::string& cap = settings().isa;
  const ptrdiff_t highest = cap.empty() ? limit.exchange(too_late) : rank_of(cap);
  std::string_view isa;
  const vir::Target* target = nullptr;
#if defined(__x86_64__)
  machine.model = x86::model_name();
  for (ptrdiff_t rank = highest; rank > 0 && !target; --rank) target = x86::target_for(isa = levels[rank]);
#elif defined(__aarch64__)
  isa = "neon";
  machine.model = a64::model_name();
  target = a64::neon_target();
#endif
  if (highest == 0) {
    machine.note = "KILN_ISA asks for it";
  } else if (!target) {
    machine.note = text("Kiln generates no code for this CPU{}{}", cap.empty() ? "" : " under KILN_ISA=", cap);
  } else if (!vir::CodePages::are_allowed()) {
    machine.note = "the host forbids executable memory";
  } else {
    machine.isa = isa;
    machine.target = target;
    machine.vector_bytes = target->vector_bytes;
    machine.vector_registers = target->vector_registers;
    machine.multiplies_by_lane = target->multiplies_by_lane;
    machine.dots = target->dots;
    machine.fuses_multiply_add = target->fuses_multiply_add;
  }
  // The interpreter is quickest where one instruction does most.
  if (!machine.target) machine.dots = {.u8_s8 = true, .s8_s8 = true, .s16 = true, .bf16 = true, .matrices = true};
  return machine;
}

}  // namespace

const Machine& machine() {
  // Never destroyed: other threads may still run programs while the process exits.
  static const Machine* const detected = new Machine(detect());
  return *detected;
}

}  // namespace kiln::cpu

std::string_view kiln::cpu_isa() { return cpu::machine().isa; }

bool kiln::limit_cpu_isa(std::string_view level) {
  ptrdiff_t before = cpu::limit;
  return before != cpu::too_late && cpu::limit.compare_exchange_strong(before, cpu::rank_of(level));
}

#include "cpu/x86/target.hpp"

#if defined(__x86_64__)

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <utility>

#include "cpu/vir/simplify.hpp"
#include "cpu/x86/instructions.hpp"

namespace kiln::cpu::x86 {
namespace {

enum Word { eax, ebx, ecx, edx };

/// Zeros if there is no such leaf.
std::array<unsigned, 4> cpuid(unsigned leaf, unsigned subleaf = 0) {
  std::array<unsigned, 4> words = {};
  __get_cpuid_count(leaf, subleaf, &words[eax], &words[ebx], &words[ecx], &words[edx]);
  return words;
}

bool has_all(unsigned word, unsigned bits) { return (word & bits) == bits; }

/// Which registers the operating system saves when it switches tasks.
unsigned saved_state() {
  unsigned low = 0, high = 0;
  if (cpuid(1)[ecx] & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

/// Linux enlarges a process's signal frames for the tiles only on request, and refuses if a signal stack is too small.
bool may_use_tiles() {
  constexpr int request_permission = 0x1023, tile_data = 18;
  return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

bool is_usable(const Features& wanted) {
  constexpr unsigned ymm_state = 0b110, zmm_state = 0b1110'0000, tile_state = 0b11 << 17;
  constexpr unsigned amx_bf16 = 1 << 22, amx_tile = 1 << 24, amx_int8 = 1 << 25;
  // Each of these takes microseconds in a virtual machine.
  static const unsigned basic = cpuid(1)[ecx], state = saved_state();
  static const std::array<unsigned, 4> extended = cpuid(7);
  static const unsigned later = extended[eax] >= 1 ? cpuid(7, 1)[eax] : 0;
  const bool has_level[] = {
      has_all(basic, bit_SSSE3 | bit_SSE4_1), has_all(basic, bit_AVX) && has_all(state, ymm_state),
      has_all(basic, bit_FMA | bit_F16C) && has_all(extended[ebx], bit_AVX2),
      has_all(extended[ebx], bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ) && has_all(state, zmm_state)};
  for (int level = 0; level <= wanted.level; ++level)
    if (!has_level[level]) return false;
  const bool has_vnni = wanted.level == Features::avx512 ? extended[ecx] & bit_AVX512VNNI : later & bit_AVXVNNI;
  const bool has_amx = has_all(extended[edx], amx_bf16 | amx_tile | amx_int8) && has_all(state, tile_state);
  return (!wanted.vnni || has_vnni) && (!wanted.bf16 || (later & bit_AVX512BF16)) &&
         (!wanted.amx || (has_amx && may_use_tiles()));
}

struct Level {
  std::string_view name;
  Features features;
};
constexpr Level levels[] = {{"sse41", {Features::sse41}},
                            {"avx", {Features::avx}},
                            {"avx2", {Features::avx2}},
                            {"avx2_vnni", {Features::avx2, true}},
                            {"avx512", {Features::avx512}},
                            {"avx512_vnni", {Features::avx512, true}},
                            {"avx512_bf16", {Features::avx512, true, true}},
                            {"amx", {Features::avx512, true, true, true}}};

Features tuned(Features features) {
  // On Zen 5, streams that are fetched only into the second cache run a quarter slower.
  static const bool is_amd = cpuid(0)[ebx] == signature_AMD_ebx;
  features.fills_first_cache = is_amd;
  return features;
}

template <size_t index>
constexpr vir::Target target_of() {
  constexpr Features features = levels[index].features;
  return {.vector_bytes = features.vector_bytes(),
          .vector_registers = features.vector_registers(),
          .compile = [](vir::Function function) { return compile(std::move(function), tuned(levels[index].features)); },
          .dots = {.u8_s8 = features.vnni,
                   .s16 = features.vnni,
                   .bf16 = features.bf16,
                   .short_sums = true,
                   .matrices = features.amx,
                   .spare_for_s16 = !features.vnni,
                   .s16_parts = features.level == Features::avx ? 2 : 1},
          .fuses_multiply_add = features.level >= Features::avx2};
}

constexpr auto targets = []<size_t... index>(std::index_sequence<index...>) {
  return std::array{target_of<index>()...};
}
(std::make_index_sequence<std::size(levels)>());

const Level* usable_level(std::string_view name) {
  for (const Level& level : levels)
    if (level.name == name && is_usable(level.features)) return &level;
  return nullptr;
}

}  // namespace

std::optional<Features> features_of(std::string_view name) {
  const Level* level = usable_level(name);
  return level ? std::optional(level->features) : std::nullopt;
}

const vir::Target* target_for(std::string_view name) {
  const Level* level = usable_level(name);
  return level ? &targets[level - levels] : nullptr;
}

vir::MachineCode compile(vir::Function function, const Features& features) {
  expand(function, features);
  vir::simplify(function);
  const vir::Allocation allocation =
      vir::allocate(function, scalar_registers, features.vector_registers(), features.mask_registers());
  vir::MachineCode code = emit(function, allocation, features);
  code.hot_loop = allocation.hot_loop();
  return code;
}

std::string model_name() {
  const std::array<std::array<unsigned, 4>, 4> words = {cpuid(0x80000002), cpuid(0x80000003), cpuid(0x80000004)};
  std::string name = reinterpret_cast<const char*>(words.data());
  name.erase(name.find_last_not_of(' ') + 1);
  return name.erase(0, name.find_first_not_of(' '));
}

}  // namespace kiln::cpu::x86

#endif

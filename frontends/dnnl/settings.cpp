#include "settings.hpp"

#include <atomic>
#include <cstdlib>
#include <kiln/advanced.hpp>

#include "attributes.hpp"

namespace kiln::dnnl {
namespace {

struct Level {
  dnnl_cpu_isa_t isa;
  std::string_view name, kiln_name;
};

/// Where several are one level to Kiln, the first stands for it.
constexpr Level levels[] = {
    {dnnl_cpu_isa_sse41, "sse41", "sse41"},
    {dnnl_cpu_isa_avx, "avx", "avx"},
    {dnnl_cpu_isa_avx2, "avx2", "avx2"},
    {dnnl_cpu_isa_avx2_vnni, "avx2_vnni", "avx2_vnni"},
    {dnnl_cpu_isa_avx2_vnni_2, "avx2_vnni_2", "avx2_vnni"},
    {dnnl_cpu_isa_avx512_core, "avx512_core", "avx512"},
    {dnnl_cpu_isa_avx512_core_vnni, "avx512_core_vnni", "avx512_vnni"},
    {dnnl_cpu_isa_avx512_core_bf16, "avx512_core_bf16", "avx512_bf16"},
    {dnnl_cpu_isa_avx10_1_512, "avx512_core_fp16", "avx512_bf16"},
    {dnnl_cpu_isa_avx10_1_512, "avx10_1_512", "avx512_bf16"},
    {dnnl_cpu_isa_avx10_2, "avx10_2", "avx512_bf16"},
    {dnnl_cpu_isa_avx10_2, "avx10_2_512", "avx512_bf16"},
    {dnnl_cpu_isa_avx10_1_512_amx, "avx512_core_amx", "amx"},
    {dnnl_cpu_isa_avx10_1_512_amx_fp16, "avx512_core_amx_fp16", "amx"},
    {dnnl_cpu_isa_avx10_2_amx_2, "avx10_2_amx_2", "amx"},
    {dnnl_cpu_isa_default, "default", "amx"},
};

std::atomic<bool> is_isa_set = false;
std::atomic<dnnl_cpu_isa_hints_t> hints = dnnl_cpu_isa_no_hints;

std::atomic<dnnl_fpmath_mode_t>& math_mode() {
  static std::atomic<dnnl_fpmath_mode_t> mode = [] {
    for (const auto known : {dnnl_fpmath_mode_bf16, dnnl_fpmath_mode_f16, dnnl_fpmath_mode_any, dnnl_fpmath_mode_tf32})
      if (variable("DEFAULT_FPMATH_MODE") == dnnl_fpmath_mode2str(known)) return known;
    return dnnl_fpmath_mode_strict;
  }();
  return mode;
}

}  // namespace

std::string variable(const std::string& name) {
  const char* value = std::getenv(("ONEDNN_" + name).c_str());
  if (!value) value = std::getenv(("DNNL_" + name).c_str());
  std::string lowered = value ? value : "";
  for (char& letter : lowered) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lowered;
}

int number_variable(const std::string& name, int otherwise) {
  const std::string value = variable(name);
  return value.empty() ? otherwise
                       : static_cast<int>(std::clamp<int64_t>(std::strtol(value.c_str(), nullptr, 10), 0, INT32_MAX));
}

bool multiplies_bf16_faster() { return is_one_of(cpu_isa(), "avx512_bf16", "amx"); }

void apply_isa_limit() {
  [[maybe_unused]] static const bool is_applied = [] {
    const auto* level = std::ranges::find(levels, variable("MAX_CPU_ISA"), &Level::name);
    return !is_isa_set.exchange(true) && level != std::end(levels) && limit_cpu_isa(level->kiln_name);
  }();
}

dnnl_fpmath_mode_t default_math_mode() { return math_mode(); }

}  // namespace kiln::dnnl

using namespace kiln::dnnl;

dnnl_status_t dnnl_set_max_cpu_isa(dnnl_cpu_isa_t isa) {
  return guarded([&] {
    const auto* level = std::ranges::find(levels, isa, &Level::isa);
    require(level != std::end(levels), "the instruction set is unknown");
    require(!is_isa_set.exchange(true) && kiln::limit_cpu_isa(level->kiln_name),
            "the instruction set can be limited only once, before its first use");
  });
}

dnnl_cpu_isa_t dnnl_get_effective_cpu_isa() {
  dnnl_cpu_isa_t isa = dnnl_cpu_isa_default;
  guarded([&] {
    apply_isa_limit();
    if (const auto* level = std::ranges::find(levels, kiln::cpu_isa(), &Level::kiln_name); level != std::end(levels))
      isa = level->isa;
  });
  return isa;
}

dnnl_status_t dnnl_set_cpu_isa_hints(dnnl_cpu_isa_hints_t isa_hints) {
  hints = isa_hints;
  return dnnl_success;
}

dnnl_cpu_isa_hints_t dnnl_get_cpu_isa_hints() { return hints; }

dnnl_status_t dnnl_get_default_fpmath_mode(dnnl_fpmath_mode_t* mode) {
  return guarded([&] { at(mode) = math_mode(); });
}

dnnl_status_t dnnl_set_default_fpmath_mode(dnnl_fpmath_mode_t mode) {
  return guarded([&] {
    require(static_cast<unsigned>(mode) <= dnnl_fpmath_mode_tf32, "the math mode is unknown");
    math_mode() = mode;
  });
}

const dnnl_version_t* dnnl_version() {
  static const dnnl_version_t version = {DNNL_VERSION_MAJOR, DNNL_VERSION_MINOR, DNNL_VERSION_PATCH, "kiln",
                                         DNNL_RUNTIME_OMP,   DNNL_RUNTIME_NONE};
  return &version;
}

// KILN_DUMP and KILN_PERF do these jobs. A program that asks for them goes on without.
dnnl_status_t dnnl_set_jit_dump(int) { return dnnl_success; }
dnnl_status_t dnnl_set_jit_profiling_flags(unsigned) { return dnnl_success; }
dnnl_status_t dnnl_set_jit_profiling_jitdumpdir(const char*) { return dnnl_success; }

// The names of enumerators, from the lists that the build makes of oneDNN's headers.
#include <algorithm>
#include <span>

#include "enumerators.hpp"
#include "status.hpp"

namespace {

struct Name {
  int value;
  const char* text;
};

const char* name_of(int value, std::span<const Name> names, std::string_view prefix) {
  const bool is_in_place = value >= 0 && value < std::ssize(names) && names[value].value == value;
  const auto name = is_in_place ? names.begin() + value : std::ranges::find(names, value, &Name::value);
  if (name == names.end()) return "unknown";
  const std::string_view text = name->text;
  if (text.ends_with("_undef") || text.starts_with("undefined")) return "undef";
  return name->text + (text.starts_with(prefix) ? prefix.size() : 0);
}

}  // namespace

#define KILN_NAME(member) {dnnl_##member, #member},
#define KILN_NAMES(function, type, prefix)                         \
  const char* dnnl_##function##2str(dnnl_##type##_t value) {       \
    static constexpr Name names[] = {KILN_EACH_##type(KILN_NAME)}; \
    return name_of(value, names, prefix);                          \
  }

KILN_NAMES(status, status, "")
KILN_NAMES(dt, data_type, "")
KILN_NAMES(fpmath_mode, fpmath_mode, "fpmath_mode_")
KILN_NAMES(accumulation_mode, accumulation_mode, "accumulation_mode_")
KILN_NAMES(engine_kind, engine_kind, "")
KILN_NAMES(sparse_encoding, sparse_encoding, "")
KILN_NAMES(fmt_tag, format_tag, "format_tag_")
KILN_NAMES(fmt_kind, format_kind, "format_kind_")
KILN_NAMES(prop_kind, prop_kind, "")
KILN_NAMES(prim_kind, primitive_kind, "")
KILN_NAMES(alg_kind, alg_kind, "")
KILN_NAMES(rnn_flags, rnn_flags, "")
KILN_NAMES(rnn_direction, rnn_direction, "")
KILN_NAMES(scratchpad_mode, scratchpad_mode, "scratchpad_mode_")
KILN_NAMES(rounding_mode, rounding_mode, "rounding_mode_")
KILN_NAMES(quantization_mode, quantization_mode, "quantization_mode_")
KILN_NAMES(cpu_isa, cpu_isa, "")
KILN_NAMES(cpu_isa_hints, cpu_isa_hints, "")

const char* dnnl_runtime2str(unsigned v) {
  static constexpr Name names[] = {
      {DNNL_RUNTIME_NONE, "none"}, {DNNL_RUNTIME_SEQ, "sequential"},        {DNNL_RUNTIME_OMP, "OpenMP"},
      {DNNL_RUNTIME_TBB, "TBB"},   {DNNL_RUNTIME_THREADPOOL, "threadpool"}, {DNNL_RUNTIME_OCL, "OpenCL"},
      {DNNL_RUNTIME_SYCL, "DPC++"}};
  return name_of(static_cast<int>(v), names, "");
}

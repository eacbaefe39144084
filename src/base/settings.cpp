#include "base/settings.hpp"

#include <algorithm>
#include <cstdlib>

namespace kiln {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

bool is_on(const std::string& value) { return !value.empty() && value != "0"; }

std::string cache_folder() {
  if (const char* chosen = std::getenv("KILN_CACHE_DIR")) return chosen;
  if (const std::string caches = variable("XDG_CACHE_HOME"); !caches.empty()) return caches + "/kiln";
  return variable("HOME").empty() ? "" : variable("HOME") + "/.cache/kiln";
}

int64_t bytes_in(const char* name, double fallback_megabytes) {
  const std::string given = variable(name);
  char* end = nullptr;
  const double megabytes = std::strtod(given.c_str(), &end);
  const bool is_size = !given.empty() && *end == '\0' && megabytes >= 0;
  return static_cast<int64_t>((is_size ? std::min(megabytes, 1e12) : fallback_megabytes) * (1 << 20));
}

}  // namespace

const Settings& settings() {
  // Never destroyed: other threads may still run programs while the process exits.
  static const Settings* const read = new Settings{variable("KILN_ISA"),
                                                   is_on(variable("KILN_VERBOSE")),
                                                   variable("KILN_DUMP"),
                                                   is_on(variable("KILN_PERF")),
                                                   cache_folder(),
                                                   bytes_in("KILN_CACHE_MB", 1024),
                                                   bytes_in("KILN_MEMORY_MB", 0),
                                                   !variable("OMP_NUM_THREADS").empty()};
  return *read;
}

}  // namespace kiln

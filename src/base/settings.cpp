#include "base/settings.hpp"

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

}  // namespace

const Settings& settings() {
  // Never destroyed: other threads may still run programs while the process exits.
  static const Settings* const read = new Settings{variable("KILN_ISA"), is_on(variable("KILN_VERBOSE")),
                                                   variable("KILN_DUMP"), is_on(variable("KILN_PERF")), cache_folder()};
  return *read;
}

}  // namespace kiln

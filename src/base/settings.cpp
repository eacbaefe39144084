#include "base/settings.hpp"

#include <cstdlib>

namespace kiln {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

bool is_on(const std::string& value) { return !value.empty() && value != "0"; }

}  // namespace

const Settings& settings() {
  // Never destroyed: other threads may still run programs while the process exits.
  static const Settings* const read = new Settings{variable("KILN_ISA"), is_on(variable("KILN_VERBOSE")),
                                                   variable("KILN_DUMP"), is_on(variable("KILN_PERF"))};
  return *read;
}

}  // namespace kiln

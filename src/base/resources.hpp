// What this process may use of the machine.
#pragma once

#include <cstdint>
#include <string>

namespace kiln {

struct Resources {
  int64_t cores = INT64_MAX;
  int64_t bytes = INT64_MAX;
};

/// The tightest quotas of the process's control groups and of those above them, in version 1 or 2. A part of a core
/// counts as a whole one. `root` stands before the paths /proc and /sys.
Resources control_group_quotas(const std::string& root = "");

/// Those quotas, with no more memory than the machine has, swap included. KILN_MEMORY_MB overrides that. Read once.
const Resources& resources();

}  // namespace kiln

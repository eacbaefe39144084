#include "base/resources.hpp"

#include <sys/sysinfo.h>

#include <algorithm>
#include <fstream>

#include "base/settings.hpp"

namespace kiln {
namespace {

/// The numbers that start a file. 0 stands for "max", -1 and a missing file, which all mean no limit.
std::pair<int64_t, int64_t> numbers_in(const std::string& path) {
  int64_t first = 0, second = 0;
  std::ifstream(path) >> first >> second;
  return {std::max<int64_t>(first, 0), std::max<int64_t>(second, 0)};
}

void tighten(Resources& quotas, const std::string& folder) {
  for (const auto& [time, period] :
       {numbers_in(folder + "/cpu.max"),
        std::pair(numbers_in(folder + "/cpu.cfs_quota_us").first, numbers_in(folder + "/cpu.cfs_period_us").first)})
    if (time > 0 && period > 0) quotas.cores = std::min(quotas.cores, (time - 1) / period + 1);
  for (const char* name : {"/memory.max", "/memory.limit_in_bytes"})
    if (const int64_t bytes = numbers_in(folder + name).first) quotas.bytes = std::min(quotas.bytes, bytes);
}

}  // namespace

Resources control_group_quotas(const std::string& root) {
  Resources quotas;
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is "number:controllers:path". Version 2 names no controllers.
  for (std::string number, controllers, path;
       std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    const std::string mount = root + "/sys/fs/cgroup/" + controllers;
    // A container may have its own group mounted at the top, where the walk ends.
    for (; path.starts_with('/'); path.resize(path.rfind('/'))) tighten(quotas, mount + path);
    tighten(quotas, mount);
  }
  return quotas;
}

const Resources& resources() {
  static const Resources found = [] {
    Resources usable = control_group_quotas();
    if (struct sysinfo machine{}; sysinfo(&machine) == 0)
      usable.bytes = std::min<int64_t>(usable.bytes,
                                       static_cast<int64_t>(machine.totalram + machine.totalswap) * machine.mem_unit);
    if (settings().memory_bytes > 0) usable.bytes = settings().memory_bytes;
    return usable;
  }();
  return found;
}

}  // namespace kiln

#include "base/resources.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

namespace kiln {
namespace {

using Quotas = std::pair<int64_t, int64_t>;

/// The cores and bytes of a process in these groups, on a system with these files under /sys/fs/cgroup.
Quotas quotas_of(const std::string& groups, const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = testing::TempDir() + "kiln-groups-" + std::to_string(getpid());
  const auto write = [](const std::filesystem::path& path, const std::string& text) {
    create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  };
  write(root / "proc/self/cgroup", groups);
  for (const auto& [name, text] : files) write(root / "sys/fs/cgroup" / name, text);
  const Resources found = control_group_quotas(root);
  remove_all(root);
  return {found.cores, found.bytes};
}

TEST(ControlGroups, NoQuota) {
  const Quotas none = {INT64_MAX, INT64_MAX};
  EXPECT_EQ(quotas_of("", {}), none);
  EXPECT_EQ(quotas_of("0::/", {{"cpu.max", "max 100000"}, {"memory.max", "max"}}), none);
  EXPECT_EQ(quotas_of("1:cpu:/", {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}}), none);
}

TEST(ControlGroups, TheTightestAncestorCountsAndPartsOfCoresRoundUp) {
  EXPECT_EQ(quotas_of("0::/", {{"cpu.max", "10000 100000"}, {"memory.max", "4096"}}), Quotas(1, 4096));
  EXPECT_EQ(quotas_of("0::/pods/a:b/c", {{"pods/cpu.max", "250000 100000"},
                                         {"pods/other/cpu.max", "100000 100000"},
                                         {"pods/a:b/c/cpu.max", "800000 100000"},
                                         {"pods/a:b/memory.max", "8589934592"}}),
            Quotas(3, 8589934592));
}

TEST(ControlGroups, VersionOneInAContainerThatSeesOnlyItsOwnGroup) {
  EXPECT_EQ(quotas_of("5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc\n0::/",
                      {{"cpu,cpuacct/cpu.cfs_quota_us", "200000"},
                       {"cpu,cpuacct/cpu.cfs_period_us", "50000"},
                       {"memory/memory.limit_in_bytes", "1048576"}}),
            Quotas(4, 1048576));
}

}  // namespace
}  // namespace kiln

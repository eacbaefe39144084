// Settings are read once, so each of these runs in a new process.
#include <sys/prctl.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>
#include <string>

#include "support.hpp"

namespace kiln::cpu::vir {
namespace {

namespace fs = std::filesystem;

/// Matches what `report` prints, with one variable set.
template <class Report>
void expect_report(const char* variable, const std::string& value, Report report, const char* pattern) {
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  EXPECT_EXIT(
      {
        setenv(variable, value.c_str(), 1);
        try {
          report();
        } catch (const Error& error) {
          std::cerr << error.what();
        }
        _exit(0);
      },
      testing::ExitedWithCode(0), pattern);
}

void run_a_kernel() {
  Builder b;
  b.store(s32, {b.argument(0)}, b.constant(s32, 42), 1);
  int32_t result = 0;
  const int64_t argument = word(&result);
  Kernel(std::move(b).finish(), "../odd name\n")(&argument);
  std::cerr << machine().isa << " (" << machine().note << ") gives " << result << '\n';
}

TEST(Settings, IsaIsACap) {
  expect_report("KILN_ISA", "interpreter", run_a_kernel, "^interpreter .KILN_ISA asks for it. gives 42");
#if defined(__x86_64__)
  expect_report("KILN_ISA", "sse41", run_a_kernel, "^sse41 .. gives 42");
  expect_report("KILN_ISA", "neon", run_a_kernel, "^interpreter .*KILN_ISA=neon. gives 42");
#endif
  expect_report("KILN_ISA", "avx3", run_a_kernel, "KILN_ISA is 'avx3'; expected one of interpreter, ");
}

TEST(Settings, DumpsStayInTheirFolder) {
  const auto list_dumps = [] {
    const fs::path folder = fs::path(testing::TempDir()) / ("kiln-dump-" + std::to_string(getpid()));
    setenv("KILN_DUMP", folder.c_str(), 1);
    run_a_kernel();
    const std::set<fs::path> files = {fs::directory_iterator(folder), fs::directory_iterator()};
    std::cerr << (files.size() == (machine().target ? 2 : 1)) << ' ' << files.rbegin()->filename()
              << std::ifstream(*files.rbegin()).rdbuf();
    fs::remove_all(folder);
  };
  expect_report("KILN_PERF", "0", list_dumps, "\n1 .*-___odd_name_.vir.store.s32 x1 .argument0. .0x2a.");
}

/// Each test's new process comes here again, and must not read the settings yet.
class GeneratedCode : public testing::Test {
 protected:
  void SetUp() override {
    if (!std::getenv("KILN_TEST_CHILD") && !machine().target) GTEST_SKIP() << machine().note;
    setenv("KILN_TEST_CHILD", "1", 1);
  }
  void TearDown() override { unsetenv("KILN_TEST_CHILD"); }
};

TEST_F(GeneratedCode, RunsUnderAHigherCap) {
  expect_report("KILN_ISA", "amx", run_a_kernel, "^[a-z0-9_]+ .. gives 42");
}

TEST_F(GeneratedCode, IsNamedForPerf) {
  const auto show_map = [] {
    const std::string path = "/tmp/perf-" + std::to_string(getpid()) + ".map";
    run_a_kernel();
    std::cerr << std::ifstream(path).rdbuf();
    fs::remove(path);
  };
  expect_report("KILN_PERF", "1", show_map, "\n[0-9a-f]+ [0-9a-f]+ kiln____odd_name_\n$");
}

TEST_F(GeneratedCode, GivesWayWhereExecutableMemoryIsDenied) {
  // PR_SET_MDWE and PR_GET_MDWE came with Linux 6.3, and older headers lack them.
  constexpr int set_policy = 65, get_policy = 66;
  constexpr unsigned long refuse_exec_gain = 1;
  if (prctl(get_policy, 0UL, 0UL, 0UL, 0UL) < 0) GTEST_SKIP() << "a process can't give up executable memory here";
  const auto run_without = [&] {
    prctl(set_policy, refuse_exec_gain, 0UL, 0UL, 0UL);
    run_a_kernel();
  };
  expect_report("KILN_PERF", "0", run_without, "^interpreter .the host forbids executable memory. gives 42");
}

}  // namespace
}  // namespace kiln::cpu::vir

// Kernels' lives: their pages, threads and fork.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <memory>
#include <string>
#include <thread>

#include "support.hpp"

namespace kiln::cpu::vir {
namespace {

std::unique_ptr<Kernel> kernel_that_gives(int64_t value) {
  Builder b;
  b.store(s64, {b.argument(0)}, b.constant(s64, value), 1);
  return std::make_unique<Kernel>(std::move(b).finish(), "constant");
}

int64_t result_of(const Kernel& kernel) {
  int64_t result = -1;
  const int64_t argument = word(&result);
  kernel(&argument);
  return result;
}

/// The size of this process's mappings whose permissions start so.
size_t mapped_bytes(std::string_view permissions) {
  std::ifstream maps("/proc/self/maps");
  size_t total = 0;
  for (std::string range, mode, rest; maps >> range >> mode && std::getline(maps, rest);)
    if (mode.starts_with(permissions))
      total += std::stoull(range.substr(range.find('-') + 1), nullptr, 16) - std::stoull(range, nullptr, 16);
  return total;
}

TEST(Kernels, PagesAreNeverWritableAndAreGivenBack) {
  if (!machine().target) GTEST_SKIP() << machine().note;
  const size_t before = mapped_bytes("r-x");
  std::vector<std::unique_ptr<Kernel>> kernels(100);
  for (auto& kernel : kernels) kernel = kernel_that_gives(1);
  EXPECT_GT(mapped_bytes("r-x"), before);
  EXPECT_EQ(mapped_bytes("rwx"), 0);
  kernels.clear();
  EXPECT_EQ(mapped_bytes("r-x"), before);
}

TEST(Kernels, ThreadsAndForkedChildrenMakeAndRunThemAtOnce) {
  const std::unique_ptr<Kernel> shared = kernel_that_gives(7);
  const auto works = [&](int64_t value) {
    return result_of(*kernel_that_gives(value)) == value && result_of(*shared) == 7;
  };
  std::atomic<int> failures = 0;
  std::vector<std::thread> threads(3);
  for (std::thread& thread : threads)
    thread = std::thread([&] {
      for (int i = 0; i < 500; ++i) failures += !works(i);
    });
  for (int i = 0; i < 10; ++i) {
    const pid_t child = fork();
    if (child == 0) _exit(works(-i) ? 0 : 1);
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(failures, 0);
}

TEST(Kernels, BuilderRefusesTooManyLanesAndAssignmentsToValues) {
  Builder b;
  EXPECT_THROW(b.load(f64, {b.argument(0)}, lanes_of(f64) + 1), Error);
  EXPECT_THROW(b.assign(b.argument(0), b.scalar(1)), Error);
}

}  // namespace
}  // namespace kiln::cpu::vir

#include "gpu/routine.hpp"

#include <set>

#include "base/errors.hpp"
#include "base/executor.hpp"

namespace kiln::gpu {

void load_kernels(std::span<const Routine* const> routines) {
  std::set<const Kernel*> distinct;
  for (const Routine* routine : routines)
    for (const Launch& launch : routine->launches)
      if (!launch.kernel->is_loaded()) distinct.insert(launch.kernel.get());
  if (distinct.empty()) return;
  const std::vector<const Kernel*> missing(distinct.begin(), distinct.end());
  std::vector<std::exception_ptr> failures(missing.size());
  std::atomic<size_t> next = 0;
  const auto work = [&](int) {
    for (size_t i = next++; i < missing.size(); i = next++) {
      try {
        missing[i]->handle();
      } catch (...) {
        failures[i] = std::current_exception();
      }
    }
  };
  default_executor().run(std::min(default_executor().concurrency(), static_cast<int>(missing.size())), task_of(work));
  for (const std::exception_ptr& failure : failures)
    if (failure) std::rethrow_exception(failure);
}

}  // namespace kiln::gpu

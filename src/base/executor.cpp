#include "base/executor.hpp"

#include <omp.h>
#include <pthread.h>

#include "base/resources.hpp"
#include "base/settings.hpp"

namespace kiln {
namespace {

bool is_forked_child = false;
[[maybe_unused]] const int registered = pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

class OpenMpExecutor final : public Executor {
 public:
  int concurrency() const override {
    return is_forked_child ? 1 : static_cast<int>(std::min<int64_t>(omp_get_max_threads(), most_));
  }

  void run(int count, Task task) override {
    if (is_forked_child) {
      for (int index = 0; index < count; ++index) task(index);
      return;
    }
#pragma omp parallel num_threads(count)
    for (int index = omp_get_thread_num(); index < count; index += omp_get_num_threads()) task(index);
  }

 private:
  /// OpenMP's own default follows the affinity mask, but knows nothing of a container's quota.
  const int64_t most_ = settings().has_thread_count ? INT64_MAX : resources().cores;
};

}  // namespace

Executor& default_executor() {
  static auto* const executor = new OpenMpExecutor;
  return *executor;
}

}  // namespace kiln

#include "base/team.hpp"

#include <exception>
#include <thread>
#include <vector>

namespace kiln {
namespace {

template <class Condition>
void wait_until(const Condition& condition) {
  constexpr int patience = 300;  // Some microseconds. After that, whoever is awaited may need this very core.
  for (int spins = 0; !condition(); spins += spins < patience) {
    if (spins == patience) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` does not wait at all on most cores.
#endif
  }
}

class Team final : public Executor {
 public:
  explicit Team(int members) : desks_(members) {}
  int concurrency() const override { return static_cast<int>(desks_.size()); }

  void run(int count, Task task) override {
    for (int member = 1; member < count; ++member) {
      desks_[member].task = task;
      desks_[member].state.store(offered, std::memory_order_release);
    }
    task(0);
    for (int member = 1; member < count; ++member) try_task(member);
    for (int member = 1; member < count; ++member)
      wait_until([&] { return desks_[member].state.load(std::memory_order_acquire) == idle; });
  }

  void serve(int member) {
    const std::atomic<State>& state = desks_[member].state;
    while (state.load(std::memory_order_acquire) != dismissed) {
      try_task(member);
      wait_until([&] { return state.load(std::memory_order_relaxed) >= offered; });
    }
  }

  void dismiss() {
    for (Desk& desk : desks_) desk.state.store(dismissed, std::memory_order_release);
  }

 private:
  enum State { idle, taken, offered, dismissed };
  struct alignas(64) Desk {
    std::atomic<State> state = idle;
    Task task = {};
  };

  void try_task(int member) {
    Desk& desk = desks_[member];
    State expected = offered;
    if (desk.state.load(std::memory_order_relaxed) != offered || !desk.state.compare_exchange_strong(expected, taken))
      return;
    desk.task(member);
    desk.state.store(idle, std::memory_order_release);
  }

  std::vector<Desk> desks_;
};

}  // namespace

void run_as_team(Executor& executor, int members, const std::function<void(Executor&)>& lead) {
  Team team(members);
  std::exception_ptr failure;
  const auto join = [&](int member) {
    if (member > 0) return team.serve(member);
    try {
      lead(team);
    } catch (...) {
      failure = std::current_exception();
    }
    team.dismiss();
  };
  executor.run(members, task_of(join));
  if (failure) std::rethrow_exception(failure);
}

}  // namespace kiln

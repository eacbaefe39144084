// For frameworks that embed Kiln.
#pragma once

#include <kiln/error.hpp>

namespace kiln {

/// A source of threads. Tasks never wait for each other, so they may run in any order, on any number of threads.
class KILN_API Executor {
 public:
  /// A borrowed callable. It does not throw.
  struct Task {
    void (*function)(const void* state, int index);
    const void* state;
    void operator()(int index) const { function(state, index); }
  };

  virtual ~Executor() = default;
  /// How many tasks are worth offering at once.
  virtual int concurrency() const = 0;
  /// Calls task(0) to task(count - 1) and returns when all have finished.
  virtual void run(int count, Task task) = 0;
};

}  // namespace kiln

// A generated function that can be called.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "cpu/vir/function.hpp"

namespace kiln::cpu {

class Kernel {
 public:
  /// What the innermost loop with the most arithmetic looks like after allocation, for tests of code quality.
  struct HotLoop {
    int instructions = 0;
    int multiply_adds = 0;
    int spills = 0;  ///< Stores to and loads from spill slots, folded ones too.
    int moves = 0;
  };

  /// Allocates registers and emits code, or keeps the IR for the interpreter. `name` shows in dumps and in perf.
  Kernel(vir::Function function, std::string_view name);
  ~Kernel();

  void operator()(const int64_t* arguments) const { entry_(arguments, state_.get()); }
  /// The memory that it holds.
  size_t bytes() const;
  HotLoop hot_loop() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
  void (*entry_)(const int64_t* arguments, const State* state) = nullptr;
};

}  // namespace kiln::cpu

// A generated function that can be called.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "cpu/vir/function.hpp"
#include "cpu/vir/target.hpp"

namespace kiln::cpu {

class Kernel {
 public:
  using HotLoop = vir::HotLoop;

  /// Allocates registers and emits code, or keeps the IR for the interpreter. `name` shows in dumps and in perf.
  /// `interpret` asks for the interpreter whatever the machine.
  Kernel(vir::Function function, std::string_view name, bool interpret = false);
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

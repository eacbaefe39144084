#pragma once

#include <chrono>
#include <functional>
#include <kiln/program.hpp>
#include <vector>

namespace kiln::cli {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

/// How long to measure: exactly `runs` calls or, if that is 0, for about `seconds`.
struct Repetition {
  int runs = 0;
  double seconds = 1;
};

struct Timing {
  double median, fastest;
  int64_t runs;
};

double median(std::vector<double> samples);
/// The caller has warmed `call` up. Where it only queues work on a device, calls are timed back to back, until it is
/// done.
Timing measure(const std::function<void()>& call, const Repetition& repetition, Device device = Device::cpu());
/// Each step with its median time over several runs, laid end to end.
std::vector<StepInfo> profile(const Program& program, Views inputs, Views outputs, const Repetition& repetition);

}  // namespace kiln::cli

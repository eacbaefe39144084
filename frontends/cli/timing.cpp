#include "timing.hpp"

#include <algorithm>

namespace kiln::cli {

double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

Timing measure(const std::function<void()>& call, const Repetition& repetition, Device device) {
  // Tiny calls are timed in batches, so that reading the clock or waiting for the device costs nothing beside them.
  const bool is_queued = device != Device::cpu();
  const double shortest_sample = is_queued ? 2e-3 : 20e-6;
  const Stopwatch total;
  std::vector<double> samples;
  int64_t runs = 0;
  int64_t batch = is_queued && repetition.runs > 0 ? repetition.runs : 1;
  bool has_grown = false;
  do {
    const Stopwatch sample;
    for (int64_t i = 0; i < batch; ++i) call();
    synchronize(device);
    const double seconds = sample.seconds();
    if (has_grown) samples.clear();
    samples.push_back(seconds / static_cast<double>(batch));
    runs += batch;
    has_grown = repetition.runs == 0 && seconds < shortest_sample;
    if (has_grown) batch *= 2;
  } while (repetition.runs > 0 ? runs < repetition.runs : runs < 3 || total.seconds() < repetition.seconds);
  return {median(samples), std::ranges::min(samples), runs};
}

std::vector<StepInfo> profile(const Program& program, Views inputs, Views outputs, const Repetition& repetition) {
  std::vector<StepInfo> steps;
  std::vector<std::vector<double>> samples;
  const auto run = [&] {
    steps.clear();
    program.run(inputs, outputs, {.profile = &steps});
    samples.resize(steps.size());
    for (size_t i = 0; i < steps.size(); ++i) samples[i].push_back(steps[i].seconds);
  };
  measure(run, repetition);
  double start = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    steps[i].start = start;
    steps[i].seconds = median(samples[i]);
    start += steps[i].seconds;
  }
  return steps;
}

}  // namespace kiln::cli

#include "report.hpp"

#include <algorithm>
#include <map>

#include "text.hpp"

namespace kiln::cli {
namespace {

struct Total {
  std::string kind;
  int steps = 0;
  double seconds = 0, flops = 0, bytes = 0;

  void add(const StepInfo& step) {
    ++steps;
    seconds += step.seconds;
    flops += step.flops;
    bytes += step.bytes;
  }
};

Total total_of(const Steps& steps) {
  Total total;
  for (const StepInfo& step : steps) total.add(step);
  return total;
}

std::string kind_of(const StepInfo& step) { return fmt::format("{:<9} {}", step.nest, step.operators); }

void print_heading(std::string_view first) {
  fmt::print("\n{:>5} {:>10} {:>6} {:>8} {:>7}  {:<9} operators\n", first, "time", "share", "GFLOP/s", "GB/s", "nest");
}

void print_row(size_t number, const Total& row, double all_seconds) {
  const double nanoseconds = std::max(row.seconds * 1e9, 1.0);
  fmt::print("{:>5} {:>10} {:>5.1f}% {:>8.1f} {:>7.1f}  {}\n", number, duration(row.seconds),
             100 * row.seconds / std::max(all_seconds, 1e-9), row.flops / nanoseconds, row.bytes / nanoseconds,
             row.kind);
}

}  // namespace

void print_plans(const Steps& steps) {
  for (size_t i = 0; i < steps.size(); ++i) {
    const StepInfo& step = steps[i];
    fmt::print("{:>5}  {}  {}\n       problem   {}\n       plan      {}; {} task{}\n", i, kind_of(step),
               printable(step.label), step.problem, step.plan, step.tasks, step.tasks == 1 ? "" : "s");
  }
  const Total total = total_of(steps);
  fmt::print("total    {} steps, {:.4g} GFLOP, {:.4g} MB of operands\n", total.steps, total.flops / 1e9,
             total.bytes / 1e6);
}

void print_profile(const Steps& steps) {
  const double all_seconds = total_of(steps).seconds;
  std::map<std::string, Total> kinds;
  print_heading("step");
  for (size_t i = 0; i < steps.size(); ++i) {
    const StepInfo& step = steps[i];
    const std::string kind = kind_of(step);
    Total row{fmt::format("{}  {}  {}", kind, step.problem, printable(step.label))};
    row.add(step);
    print_row(i, row, all_seconds);
    kinds.try_emplace(kind, Total{kind}).first->second.add(step);
  }
  std::multimap<double, Total, std::greater<>> slowest_first;
  for (const auto& [kind, total] : kinds) slowest_first.emplace(total.seconds, total);
  print_heading("steps");
  for (const auto& [seconds, total] : slowest_first) print_row(total.steps, total, all_seconds);
}

}  // namespace kiln::cli

// kiln bench.
#include <cstdio>

#include "batch.hpp"
#include "text.hpp"

namespace kiln::cli {
namespace {

void time_problem(const Problem& problem, const BenchCommand& command) {
  const auto [input, output, seconds, bytes, steps] = measure(problem, command);
  double flops = 0;
  for (const StepInfo& step : steps) flops += step.flops;
  for (const auto& [name, value] : problem.options)
    if (!value.empty()) fmt::print("--{}={} ", name, printable(value));
  fmt::print("{}\n  {} -> {}: {}, {:.1f} GFLOP/s, {:.1f} GB/s in and out\n", printable(problem.descriptor),
             to_string(input), to_string(output), duration(seconds), flops / seconds / 1e9, bytes / seconds / 1e9);
  for (const StepInfo& step : steps) fmt::print("  {} {}: {}\n", step.nest, step.operators, step.plan);
}

}  // namespace

bool bench(const BenchCommand& command) {
  synchronize(Device::parse(command.target.device));  // A missing device is reported once.
  if (!command.log.empty()) return replay(command);
  if (command.problems.empty()) fail("there is nothing to time; expected descriptors, batch files or --replay");
  // One bad line doesn't cost the rest of a long file.
  bool all_ran = true;
  const auto report = [&](std::string_view word, std::string_view place, std::string_view cause) {
    fmt::print(stderr, "kiln: {}{:?}: {}\n", place, word, cause);
    all_ran = false;
  };
  const auto attempt = [&](const Problem& problem, std::string_view place) {
    try {
      time_problem(problem, command);
    } catch (const Error& error) {
      report(problem.descriptor, place, error.what());
    }
  };
  for (const std::string& argument : command.problems) {
    std::error_code ignored;
    const bool names_file = argument.substr(0, argument.find('"')).find_first_of("./") != std::string::npos;
    if (!std::filesystem::exists(argument, ignored) && !names_file) {
      attempt({command.driver, argument}, "");
      continue;
    }
    BatchReader reader;
    reader.on_problem = attempt, reader.on_error = report,
    reader.driver = command.deconvolution ? "deconv" : command.driver;
    if (reader.read(argument) == 0) fail("{:?} holds no problems", argument);
    for (const std::string& name : reader.ignored)
      fmt::print(stderr, "kiln: {}: --{} is ignored\n", printable(argument), printable(name));
  }
  return all_ran;
}

}  // namespace kiln::cli

// Shows a program's steps.
#pragma once

#include <filesystem>
#include <kiln/program.hpp>

namespace kiln::cli {

using Steps = std::vector<StepInfo>;

void print_plans(const Steps& steps);
/// A line for each step, then totals for each kind of step.
void print_profile(const Steps& steps);
/// In Chrome's trace event format, which Perfetto opens.
void write_trace(const std::filesystem::path& path, const Steps& steps);

}  // namespace kiln::cli

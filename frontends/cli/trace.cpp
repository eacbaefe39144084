#include <cmath>
#include <nlohmann/json.hpp>

#include "report.hpp"
#include "text.hpp"

namespace kiln::cli {

void write_trace(const std::filesystem::path& path, const Steps& steps) {
  using nlohmann::json;
  json events = json::array();
  // Eighths of a microsecond are whole nanoseconds, so no event can overlap the next when a viewer rounds them.
  const auto microseconds = [](double seconds) { return std::floor(seconds * 1e6 * 8) / 8; };
  for (const StepInfo& step : steps) {
    const json details = {{"label", step.label}, {"problem", step.problem}, {"plan", step.plan},
                          {"tasks", step.tasks}, {"flops", step.flops},     {"bytes", step.bytes}};
    events.push_back({{"name", step.operators},
                      {"cat", step.nest},
                      {"ph", "X"},
                      {"ts", microseconds(step.start)},
                      {"dur", microseconds(step.seconds)},
                      {"pid", 1},
                      {"tid", 1},
                      {"args", details}});
  }
  // A model's names need not be UTF-8.
  write_file(path, {json{{"traceEvents", events}}.dump(-1, ' ', false, json::error_handler_t::replace), "\n"});
}

}  // namespace kiln::cli

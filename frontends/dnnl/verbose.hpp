// ONEDNN_VERBOSE, in the format of oneDNN's own lines.
#pragma once

#include <chrono>
#include <kiln/tensor.hpp>
#include <string_view>

namespace kiln::dnnl {

struct Primitive;

enum class Verbose : uint8_t { error = 1, check = 2, create = 4, execute = 8 };
bool is_verbose(Verbose what);

/// Runs only if that kind of line is wanted.
class Stopwatch {
 public:
  explicit Stopwatch(Verbose what) : runs_(is_verbose(what)), start_(runs_ ? Clock::now() : Clock::time_point()) {}
  explicit operator bool() const { return runs_; }
  double milliseconds() const { return std::chrono::duration<double, std::milli>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  bool runs_;
  Clock::time_point start_;
};

/// `subject` is what a filter may ask for, besides the component.
void log_line(std::string_view component, std::string_view subject, const std::string& line, double milliseconds);
void log_primitive(std::string_view operation, const Primitive& primitive, double milliseconds);
void log_product(const View& a, const View& b, const View& c, double milliseconds);

}  // namespace kiln::dnnl

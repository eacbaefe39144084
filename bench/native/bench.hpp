// What the benchmark's C++ contestants share. bench/cases.py defines the operators and their operands.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

namespace bench {

using Sizes = std::vector<int64_t>;

/// Memory that Python keeps alive. Strides count elements.
struct Array {
  float* data;
  Sizes shape, strides;
};
/// One copy of a problem's tensors, by name. The output is "y".
using Operands = std::map<std::string, Array>;

struct Problem {
  std::string op;
  std::vector<std::string> epilogue;
  std::map<std::string, Sizes> parameters;
  std::set<std::string> flags;
  std::set<std::string> constants;  ///< The operands that may be packed beforehand.
  std::vector<Operands> copies;     ///< Several, when the problem streams from memory. They may share constants.
  int threads;
};

/// A problem that one library is ready to run.
struct Runner {
  std::vector<std::function<void()>> calls;  ///< What is timed, for each copy.
  /// Makes one call and leaves its result in that copy's "y". Empty if the call itself does so.
  std::function<void(size_t copy)> deliver;
  std::function<std::string()> kernel;
  double setup_seconds = 0;
};

struct NarrowMatmul {
  std::vector<std::string> types;  ///< Of x, the weights and y.
  Sizes sizes;                     ///< Rows, depth and columns.
  int64_t group;                   ///< 0 if the weights have no scales.
  /// The addresses of x, the weights, y, and the scales as [groups, columns].
  std::vector<std::vector<uintptr_t>> copies;
  int threads;
};

Runner prepare_kiln(const Problem& problem);
/// The strategies are listed in bench/peers.py. A problem that oneDNN refuses gets no calls.
Runner prepare_onednn(const Problem& problem, const std::string& strategy);
Runner prepare_onednn_narrow(const NarrowMatmul& problem);
Runner prepare_onednn_recurrent(const Problem& problem);
Runner prepare_libxsmm(const Problem& problem);

/// Aligned to a cache line and, like NumPy's arrays, on huge pages from 4 MB up.
std::shared_ptr<char> allocate(size_t bytes);

double peak_flops(int threads);
/// The same for exact dot products of "bytes" and for those of "bf16", where the CPU has a way.
std::map<std::string, double> peak_dots(int threads);
/// Bytes a second, read or (for a copy) read plus written, over a working set of `bytes` in all.
double bandwidth(size_t bytes, bool copy, int threads);

double seconds_of(auto&& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace bench

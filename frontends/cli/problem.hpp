// A problem in the terms of oneDNN's benchdnn, and the program that runs it.
#pragma once

#include <array>
#include <map>

#include "commands.hpp"

namespace kiln::cli {

inline constexpr std::array<std::string_view, 20> drivers = {
    "conv",    "deconv",  "ip",    "matmul", "pool",      "resampling", "lrn",    "bnorm", "gnorm",   "lnorm",
    "softmax", "eltwise", "prelu", "binary", "reduction", "reorder",    "concat", "sum",   "shuffle", "rnn"};

/// The options that a problem's program follows.
inline constexpr std::array<std::string_view, 24> problem_options = {
    "dir",  "prop",  "dt",    "sdt",       "ddt",        "cfg",           "bia-dt",      "bia_dt",
    "tag",  "stag",  "wtag",  "dtag",      "mb",         "alg",           "alpha",       "beta",
    "axis", "flags", "group", "direction", "activation", "attr-post-ops", "attr-scales", "attr-zero-points"};

struct Problem {
  std::string driver;  ///< If it is empty, the descriptor's form decides.
  std::string descriptor;
  std::map<std::string, std::string> options;
};

struct Measurement {
  Dims input, output;
  double seconds, bytes;
  std::vector<StepInfo> steps;
};

/// Runs it on random data. The command gives what the problem leaves open.
Measurement measure(const Problem& problem, const BenchCommand& command);

}  // namespace kiln::cli

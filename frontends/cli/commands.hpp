// The subcommands. Each that can find a fault without throwing returns whether all went well.
#pragma once

#include "inputs.hpp"
#include "timing.hpp"

namespace kiln::cli {

struct Target {
  std::string device = "cpu";
  CompileOptions options;
};

struct ModelCommand {
  std::string path;
  Target target;
  InputOptions inputs;
};

struct RunCommand : ModelCommand {
  std::string output_folder;
  std::vector<std::string> expected;  ///< Each is FILE or NAME=FILE.
  double tolerance = 1e-4;
  Repetition repetition;
  bool profile = false;
  std::string trace = "kiln-trace.json";
};

struct BenchCommand {
  std::vector<std::string> problems;  ///< Descriptors, or files of them.
  std::string log;                    ///< What ONEDNN_VERBOSE printed.
  Target target;
  std::string driver;
  bool deconvolution = false;
  std::string pooling = "max";
  std::string layout = "nhwc";
  std::string type = "f32";
  int64_t batch = 0;  ///< Replaces the descriptors' mb, unless it is 0.
  Repetition repetition = {.seconds = 0.3};
};

bool run(const RunCommand& command);
void explain(const ModelCommand& command);
bool bench(const BenchCommand& command);
bool replay(const BenchCommand& command);

}  // namespace kiln::cli

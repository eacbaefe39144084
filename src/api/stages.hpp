#pragma once

#include <kiln/program.hpp>

#include "ops/network.hpp"

namespace kiln {

/// Compiles a network whose patterns have been rewritten.
Program program_of(const std::shared_ptr<ops::Network>& network, Device device, const CompileOptions& options);

/// Runs a network that is cut into segments: a program for each, with the host's own work between them.
class Stages {
 public:
  /// It takes the network's constants, which have been folded.
  Stages(ops::Network network, Device device, const CompileOptions& options);

  /// Without `outputs`, it allocates and returns them.
  std::vector<Tensor> run(Views inputs, const Views* outputs, const RunOptions& options) const;

 private:
  struct Stage {
    std::function<std::vector<Tensor>(std::span<const Tensor>, const RunOptions&)> run;
    std::vector<int> reads, writes, frees;  ///< Slots.
  };

  Device device_;
  std::vector<Tensor> slots_;  ///< The inputs come first. Only those of constants are set.
  std::vector<Stage> stages_;
  std::optional<Program> last_;
};

}  // namespace kiln

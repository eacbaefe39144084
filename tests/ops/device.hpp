// The device that the operators' tests run on: KILN_TEST_DEVICE, or the CPU.
#pragma once

#include "buffer.hpp"

namespace kiln::test {

Device tested_device();

/// A number of trials: `on_cuda` for what only has many forms there.
inline int gpu_seeds(int elsewhere, int on_cuda) {
  return tested_device().kind == Device::Kind::cuda ? on_cuda : elsewhere;
}

/// Words that force some of a GPU's strategies, or none.
std::string random_strategy(Random& random);

/// A buffer on that device, with its gaps and its poison. OpenCL is given the guarded pages themselves.
class Mirror {
 public:
  explicit Mirror(const Buffer& buffer);

  const View& view() const { return view_; }
  /// Brings what the device wrote into the buffer.
  void fetch() const;

 private:
  View view_, host_bytes_;
  Tensor bytes_;
};

}  // namespace kiln::test

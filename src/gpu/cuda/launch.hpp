// Queues commands, one by one or as a graph. The device's context must be current.
#pragma once

#include "gpu/cuda/api.hpp"
#include "gpu/driver.hpp"

namespace kiln::gpu::cuda {

/// Owns a handle, and ends it with one of the driver's functions.
class Owned {
 public:
  explicit Owned(const Api::Call<Handle>& destroy) : destroy_(destroy) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (handle && !is_forked()) destroy_.unchecked(handle);
  }

  Handle handle = nullptr;

 private:
  const Api::Call<Handle>& destroy_;
};

/// With `overlaps`, a kernel is set up while the one before it ends. It waits for that one before it touches memory.
void launch(const Command& command, Handle stream, bool overlaps);

/// Commands as a CUDA graph.
class Replay {
 public:
  Replay(Commands commands, bool overlaps);

  /// Takes the addresses of the same commands, where they have changed.
  void update(Commands commands);
  Handle instance() const { return instance_.handle; }

 private:
  struct Node {
    Handle handle;
    std::vector<Address> operands;
  };

  Owned graph_{api().destroy_graph}, instance_{api().destroy_instance};
  std::vector<Node> nodes_;
};

}  // namespace kiln::gpu::cuda

// Engines, streams and memory objects.
#pragma once

#include <kiln/advanced.hpp>

#include "layout.hpp"

namespace kiln::dnnl {

/// What packs weights for the primitive that chose their layout.
struct Packer {
  PlannedProgram program;
  size_t inputs, weights;
};

/// Packed weights start on a cache line, after another whose first word is their format. That stamp tells them from
/// memory that was filled in another way, or copied to where the lines fall differently.
inline constexpr int64_t packing_margin = 128;

/// Kiln's executor on a caller's `threadpool_iface`.
class Threadpool final : public Executor {
 public:
  explicit Threadpool(void* pool = nullptr) : pool(pool) {}
  int concurrency() const override;
  void run(int count, Task task) override;
  /// Null stands for OpenMP. Inside one of its regions, the calling thread does all the work.
  Executor* executor();

  void* pool;
};

}  // namespace kiln::dnnl

struct dnnl_engine {};

struct dnnl_stream {
  dnnl_engine_t engine;
  kiln::dnnl::Threadpool threads;
};

struct dnnl_memory {
  kiln::dnnl::Layout layout;
  dnnl_engine_t engine = nullptr;
  void* data = nullptr;
  kiln::Tensor owned;

  /// The packed form of its elements, if it holds one in this format.
  const void* packed(uint64_t format) const;
  /// Brings that up to date, after the elements were written.
  void pack(kiln::Executor* executor) const;
};

namespace kiln::dnnl {
/// The one engine, which is never destroyed: callers keep copies of its handle for longer than the handle.
dnnl_engine_t cpu_engine();
}  // namespace kiln::dnnl

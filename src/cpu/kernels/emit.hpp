// What all the kernel generators share: formulas as vector code, and the cache of kernels.
#pragma once

#include <functional>

#include "base/cache.hpp"
#include "cpu/kernel.hpp"
#include "cpu/machine.hpp"
#include "cpu/vir/builder.hpp"
#include "ops/step.hpp"

namespace kiln::cpu {

using vir::Address;
using vir::Builder;
using vir::Reg;

inline constexpr int64_t float_bytes = 4;

/// Where a vector's elements are.
struct Place {
  DType dtype;
  Address address;
  int lanes;
  int64_t lane_stride = 1;  ///< In elements.
  Reg lane_stride_bytes;    ///< Stands in for it where only the running kernel knows it.
};
Reg load(Builder& builder, const Place& place);
void store(Builder& builder, const Place& place, Reg value, bool past_caches = false);

/// `value` on the lanes from `first` up to `end`, and `otherwise` on the rest.
Reg keep_lanes(Builder& builder, DType type, Reg value, int first, int end, Reg otherwise);

/// Adds lanes that are `distance` apart. Those of x end up where that bit of the lane's number is clear, and y's where
/// it is set.
Reg fold_lanes(Builder& builder, DType type, Reg x, Reg y, int distance);

/// For one vector of elements, the register of each node that has been computed.
using NodeValues = std::vector<Reg>;
/// Gives the value of a node that has an operand, or of a reduction. Its argument has been computed.
using Leaf = std::function<Reg(int id, int slot)>;

/// Computes a node, and what it needs, for several vectors in step, so that their chains of latency overlap.
void emit_node(Builder& builder, const expr::Formula& formula, int id, std::span<NodeValues> slots, const Leaf& leaf);

/// A reduction's state in a register.
class Accumulator {
 public:
  Accumulator(Builder& builder, expr::Reducer reducer, DType type);
  Reg identity() const { return identity_; }
  Reg start() const { return builder_.variable(identity_); }
  Reg combined(Reg state, Reg x) const;
  void add(Reg variable, Reg x) const;
  /// Leaves the combination of all lanes in each of them.
  Reg across_lanes(Reg value, int lanes) const;

 private:
  Builder& builder_;
  expr::Formula formula_;
  Reg identity_;
};

/// How a nest's epilogue operand lies, in elements, along the two axes that a kernel's tile spans.
struct Stream {
  DType dtype = f32;
  int64_t row_stride = 0, lane_stride = 0;

  int64_t row_bytes() const { return row_stride * size_of(dtype); }
  int64_t lane_bytes() const { return lane_stride * size_of(dtype); }
};

/// A formula whose operand 0 is the nest's result. Stream i is its operand i + 1, and the last stream its output.
struct Epilogue {
  expr::Formula formula;
  std::vector<Stream> streams;

  bool bypasses_cache = false;  ///< Whether whole vectors of the output, which are aligned, go straight to memory.

  /// Stores the nest's result as it is.
  static Epilogue plain(const Stream& output, DType sum_type = f32);
  /// Adds it to sums of its own type, which are both of its streams.
  static Epilogue adding(const Stream& sums);
  /// A step's epilogue, for tiles whose rows and lanes lie along the given axes. -1 stands for no axis.
  static Epilogue of(const ops::Step& step, int row_axis, int lane_axis);

  /// One of the nest's results, and where it is from the streams' addresses.
  struct Slot {
    Reg value;
    int64_t row, first_lane;
    int lanes;
  };
  void emit(Builder& builder, std::span<const Reg> addresses, std::span<const Slot> slots) const;
  /// The same in a loop over rows of results that lie in memory, `pitch` bytes apart. The place is the first vector's.
  void emit_rows(Builder& builder, std::span<const Reg> addresses, const Place& results, int64_t pitch, int rows,
                 int columns) const;
};

Dims in_bytes(Dims strides, DType dtype);
/// For each of a step's streams, its strides in bytes; and where their addresses start among the step's.
std::vector<Dims> stream_steps(const ops::Step& step);
inline size_t first_stream(const ops::Step& step) { return step.sources.size() + 1; }

Key& operator<<(Key& key, const expr::Formula& formula);
Key& operator<<(Key& key, const Epilogue& epilogue);

using KernelPointer = std::shared_ptr<const Kernel>;
/// The kernel for a key, which must tell all that `generate` looks at.
KernelPointer cached_kernel(std::string_view name, Key& key, const std::function<void(Builder&)>& generate);

}  // namespace kiln::cpu

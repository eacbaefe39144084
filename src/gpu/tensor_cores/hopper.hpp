// What Hopper adds: the copy engine, its barriers, and wgmma, which a group of four warps issues together.
#pragma once

#include "gpu/source/memory.hpp"
#include "gpu/tensor_cores/types.hpp"

namespace kiln::gpu {

inline constexpr int warp_group = 128;
/// A tile in shared memory is panels whose rows have this many bytes, swizzled as the copy engine and wgmma both know.
inline constexpr int panel_bytes = 128;

/// A panel of an operand, as the copy engine finds it. With offsets, it holds the windows of a convolution.
struct Box {
  Code map;
  Codes coordinates, offsets = {};

  /// The barrier counts its bytes. A mask sends it to those blocks of the cluster.
  void load(Writer& writer, const Code& to, const Code& barrier, int mask = 0) const;
  /// Brings it into the cache, which is safe even before the kernel ahead has ended.
  void prefetch(Writer& writer) const;
  void store(Writer& writer, const Code& from) const;
};

/// An operand as the copy engine walks it: a matrix, for each index of a batch.
struct Tiles {
  /// Nothing if the engine can't reach it. `outer_axes` must continue one another, and `inner_axis` be contiguous.
  static std::optional<Tiles> of(const Operand& operand, const Dims& shape, int inner_axis, const Dims& outer_axes,
                                 const Dims& batch_axes);

  /// The panel of so many rows that starts at (inner, outer). A kernel takes one size of panel from an operand.
  Box box(Writer& writer, int panel_rows, const Code& which, const Code& inner, const Code& outer) const;

  int operand;
  TensorMap map;
  Dims batch_extents;
  Dims mapped_axes;  ///< Those of the batch that it moves along.
};

/// A ring of stages in shared memory, which one thread fills and whole warps empty. Each keeps its own place in it.
class Ring {
 public:
  /// Its barriers take 16 bytes a stage, at `barriers`. Thread 0 sets them up.
  Ring(Writer& writer, Code barriers, int stages, int emptying_warps);

  /// Waits until the stage is free, and gives the barrier that counts the bytes as they come.
  Code begin_filling(int bytes) const;
  void await_full() const;
  /// Frees the stage `back` places ago, 0 or 1, in every block of the cluster.
  void release(int back = 0) const;
  void advance() const;
  void skip(const Code& count) const;

  const Code& stage() const { return stage_; }

 private:
  Writer& w_;
  Code barriers_, stage_, phase_;
  int stages_;
};

/// After all rings are made: splits the block into its first group, of which one thread runs `produce`, and the others,
/// which run `consume` with their number. With `shifts_registers`, the first gives them most of its registers.
void specialize_warps(Writer& writer, bool shifts_registers, const std::function<void()>& produce,
                      const std::function<void(const Code&)>& consume);

/// Two consuming groups pass a turn back and forth. Group 0 has it first.
void begin_turns(Writer& writer, const Code& consumer);
void await_turn(Writer& writer, const Code& consumer);
void pass_turn(Writer& writer, const Code& consumer);

/// 64 lines or more of a tile, for one instruction's depth.
struct Panels {
  Code address;
  bool is_along_depth;
  int spacing;  ///< The bytes from one panel to the next.

  Code descriptor(int depth_bytes, int element_bytes) const;
};

/// Starts adding a product of 64 rows to a thread's sums from `first` on, or unless `adds`, setting them to it.
/// A is a descriptor, or a fragment in registers.
struct GroupProduct {
  TensorTypes types;
  int columns;
  bool is_a_turned = false, is_b_turned = false, is_a_in_registers = false;

  void start(Writer& writer, const Code& sums, int first, const Code& a, const Code& b, const Code& adds) const;
};

void begin_products(Writer& writer);
void commit_products(Writer& writer);
void await_products(Writer& writer, int pending);
/// Keeps the compiler from moving uses of an array's registers across this point.
void pin(Writer& writer, const Code& array, int count, DType type);

}  // namespace kiln::gpu

// An epilogue that Hopper's copy engine serves. Each warp computes where its sums lie, on panels of 16 rows in shared
// memory: the engine brings those of one large input, and takes the results away while the warp goes on. Rows
// that are not aligned are staged as they lie in memory, and the engine takes all but their ends.
#pragma once

#include "gpu/tensor_cores/epilogue.hpp"
#include "gpu/tensor_cores/hopper.hpp"

namespace kiln::gpu {

class CopiedEpilogue {
 public:
  /// The shared memory that a warp needs, or 0 if this epilogue can't serve.
  static int bytes(const Contraction& problem, int bands, int columns);
  /// As `epilogue_cycles`.
  static double cycles(const Contraction& problem);

  /// The panels and the barrier are the warp's own.
  CopiedEpilogue(Writer& writer, const Contraction& problem, Code panels, Code barrier);

  /// The input that the engine brings, or null.
  const Operand* input() const { return input_; }
  void start_input(const WarpTile& tile);
  void write(const WarpTile& tile, const Code& sums);
  /// Waits until the engine still has to read only so many panels.
  void await_stores(int pending);

 private:
  std::pair<Code, Code> corner_of(const WarpTile& tile, const Code& panel);
  Box box_of(const Operand& operand, const WarpTile& tile, const Code& panel);
  /// A thread's 16 pairs of results in the loop's panel.
  Codes results(const WarpTile& tile, const Code& address, const Code& sums);
  void store_panel(const WarpTile& tile, const Code& address, const Codes& pairs);
  void store_shifted(const WarpTile& tile, const Codes& pairs);

  Writer& w_;
  const Contraction& problem_;
  const Operand* input_;
  Code panels_, barrier_, phase_;
};

}  // namespace kiln::gpu

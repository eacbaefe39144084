// What a warp does on every NVIDIA GPU since Ampere: cp.async, ldmatrix and mma.sync.
#pragma once

#include "gpu/kernels/product.hpp"
#include "gpu/tensor_cores/types.hpp"

namespace kiln::gpu {

/// Declares the kernel's dynamic shared memory, `dynamic`, and gives its address in the shared space.
Code begin_dynamic_memory(Writer& writer, int bytes);

/// A tile of a matrix in shared memory, lying the way that the matrix does.
struct SharedTile {
  int lines, depth, element_bytes;
  bool is_along_depth;

  /// An odd number of 16 bytes, so that 8 rows cover all banks.
  int pitch() const { return (is_along_depth ? depth : lines) * element_bytes + 16; }
  int bytes() const { return (is_along_depth ? lines : depth) * pitch(); }

  /// Starts copying the tile from depth `first` on. What lies from `end` on, or does not exist, becomes 0.
  void fill(Writer& writer, const Code& address, const Matrix& matrix, const Code& first, const Code& end) const;
  /// Gives the four registers of 16 lines by one instruction's depth: as a whole they are an A, and 0 with 2 and 1 with
  /// 3 are two Bs.
  Code fragment(Writer& writer, const Code& address, const Code& line, int depth_index) const;
};

/// Gives four registers from the four 8 by 8 matrices whose rows the threads point at.
Code load_fragment(Writer& writer, const Code& address, bool turns);

/// Ends a group of copies, and waits until only so many groups are under way.
void commit_copies(Writer& writer);
void await_copies(Writer& writer, int pending);

/// Adds the product of 16 rows and 8 columns to 4 sums, from `first` on.
void multiply(Writer& writer, const TensorTypes& types, const Code& sums, int first, const Code& a, const Code& b_low,
              const Code& b_high);
/// Adds a 16 by 16 product to 8 sums, from `first` on.
void multiply_fragments(Writer& writer, const TensorTypes& types, const Code& sums, int first, const Code& a,
                        const Code& b);

/// Adds the product of 16 of A's lines, from `line` on, and all of B's. Both lie at their addresses.
void multiply_tiles(Writer& writer, const TensorTypes& types, const Code& sums, const SharedTile& a,
                    const Code& a_address, const Code& line, const SharedTile& b, const Code& b_address);
/// The same where A is an array of 16-bit pairs, in the order of an earlier product's sums, and for some of B's lines.
/// Those past its end repeat its last.
void multiply_held(Writer& writer, const TensorTypes& types, const Code& sums, const Code& a, const SharedTile& b,
                   const Code& b_address, const Code& line, int lines);

/// A thread's share of one of its two rows of sums, as runs of 4 with their first columns. Neighbours trade pairs for
/// that, and so the four threads of a row fill a sector of memory.
std::vector<std::pair<Code, Codes>> runs_of_row(Writer& writer, const Code& sums, int columns, int half);

}  // namespace kiln::gpu

// A matmul or a convolution as a batch of products, each rows by columns by depth. Every main loop starts from this.
#pragma once

#include "gpu/kernels/product.hpp"
#include "gpu/routine.hpp"
#include "gpu/source/printer.hpp"

namespace kiln::gpu {

class Contraction {
 public:
  /// With `whole_runs`, a load may take a run that is aligned but cut short, and a convolution's channels are counted
  /// up to a whole number of runs.
  explicit Contraction(const ops::Step& step, bool whole_runs = false);

  /// The two sides of one tile of one product. A convolution's depth goes through its taps, and in each its channels.
  Matrix a(Writer& writer, const Code& which, const Code& first_row) const;
  Matrix b(Writer& writer, const Code& which, const Code& first_column) const;

  /// Adds a run of neighbouring sums in a row, which starts at a multiple of its length and may overhang.
  void add_results(Writer& writer, std::vector<Results>& results, const Code& which, const Code& row,
                   const Code& column, std::span<const Code> sums) const;
  /// Applies the epilogue, or with more parts than one, stores the sums as a part in the scratch.
  void write(Writer& writer, std::span<const Results> results, int64_t parts, const Code& part) const;
  /// Adds the kernel that finishes such parts.
  void finish_parts(Routine& routine, const Driver& driver, int64_t parts) const;

  /// The numbers of parts that a depth might be cut into, each with its length, a multiple of `unit`.
  std::vector<std::pair<int64_t, int64_t>> depth_splits(int64_t length, int64_t unit) const;
  /// For the cost models: a main loop's cycles, with those of the memory beside it and of finishing its parts.
  double with_memory_cycles(const Capabilities& device, double cycles, int64_t parts) const;

  const ops::Step& original;
  ops::Step step;  ///< A convolution's channels are two axes here: the groups, and those in each.
  Operands operands;
  const ops::Geometry* geometry;
  Dims batch_axes, row_axes, column_axes;
  int64_t batch, rows, columns, depth;
  int64_t channels = 0;       ///< The depth of each tap.
  Matrix a_layout, b_layout;  ///< They lack `find`.

 private:
  Dims order() const { return joined(joined(batch_axes, row_axes), column_axes); }
  Code room_in_tap(Writer& writer, const Code& depth_index) const;
  Matrix::Found find_in_image(Writer& writer, const Code& which, const Code& row, const Code& depth_index) const;
};

/// Which tile a block takes. Blocks that run together take a compact patch, so that they share what is cached.
struct TilePlace {
  TilePlace(Writer& writer, const Code& block, int64_t batch, int64_t parts, int64_t row_tiles, int64_t column_tiles);
  Code which, part, row_tile, column_tile;
};

}  // namespace kiln::gpu

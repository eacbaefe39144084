// A matmul, grouped or not, a convolution or the gradient of its weights as a batch of products, each rows by columns
// by depth. Every main loop starts from this.
#pragma once

#include "gpu/kernels/bundles.hpp"
#include "gpu/kernels/product.hpp"
#include "gpu/source/printer.hpp"

namespace kiln::gpu {

/// Of a matmul, grouped or not; otherwise null.
inline const ops::Matmul* matmul_of(const ops::Step& step) {
  return step.as<ops::GroupedMatmul>() ? &step.as<ops::GroupedMatmul>()->product : step.as<ops::Matmul>();
}
/// Whether both sides are 8-bit floats. Their scales have moved into the epilogue.
inline bool multiplies_codes(const ops::Step& step) {
  return step.as<ops::Matmul>() && step.as<ops::Matmul>()->coding && step.sources.size() == 2;
}

class Contraction {
 public:
  /// With `whole_runs`, a load may take a run that is aligned but cut short. A convolution's channels are counted up to
  /// a whole number of runs, and to a multiple of `channel_unit`.
  explicit Contraction(const ops::Step& step, bool whole_runs = false, int channel_unit = 1);

  /// Adds the kernels that a grouped matmul starts with.
  void sort_rows(Routine& routine, const Driver& driver, bool gathers = false) const;
  /// Runs the statement if a product has no rows.
  void skip_if_empty(Writer& writer, const Code& which, std::string_view statement) const;
  /// The product's place in B's batch.
  Code matrix_of(Writer& writer, const Code& which) const { return bundles ? bundles->matrix(writer, which) : which; }
  /// Whether a product's rows are those of the step's row axes.
  bool has_plain_rows() const { return !bundles && !sums_positions; }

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

  /// The numbers of parts that a depth might be cut into, each with its length, a multiple of `unit`. One of them
  /// is `filling`, the most that the device can take at once.
  std::vector<std::pair<int64_t, int64_t>> depth_splits(int64_t length, int64_t unit, int64_t filling = 0) const;
  /// For the cost models: a main loop's cycles, with those of the memory beside it and of finishing its parts.
  double with_memory_cycles(const Capabilities& device, double cycles, int64_t parts) const;

  const ops::Step& original;
  ops::Step step;  ///< A convolution's channels are two axes here: the groups, and those in each.
  Operands operands;
  const ops::Geometry* geometry = nullptr;
  /// For the gradient of weights: the rows go through taps and channels, and the depth through the positions. Source 0
  /// is the image here too.
  bool sums_positions = false;
  Dims positions;  ///< Of a convolution: the samples, and its output's spatial sizes.
  std::optional<Bundles> bundles;
  Dims batch_axes, row_axes, column_axes;
  int64_t batch, rows, columns, depth;
  int64_t channels = 0;       ///< The depth of each tap.
  Matrix a_layout, b_layout;  ///< They lack `find`.

 private:
  Dims order() const { return joined(joined(batch_axes, row_axes), column_axes); }
  void describe_matmul(bool whole_runs);
  void describe_convolution(bool whole_runs, int channel_unit);
  Code room_in_tap(Writer& writer, const Code& in_window) const;
  Matrix::Found find_in_image(Writer& writer, const Code& which, const Code& position, const Code& in_window) const;
};

/// Which tile a block takes. Blocks that run together take a compact patch, so that they share what is cached.
struct TilePlace {
  TilePlace(Writer& writer, const Code& block, int64_t batch, int64_t parts, int64_t row_tiles, int64_t column_tiles);
  Code which, part, row_tile, column_tile;
};

}  // namespace kiln::gpu

// The portable tiles of attention and of its gradient: a product that gives weights, and one that takes them.
#pragma once

#include "gpu/kernels/product.hpp"

namespace kiln::gpu {

struct AttentionTiles {
  Tile scores, values;  ///< Queries by keys, and queries by the values' columns. They have the same threads.

  /// Those that fit the device.
  static std::vector<AttentionTiles> all(const Capabilities& device, int64_t columns);

  std::string name() const;
  /// The cycles that so many blocks take for each tile of keys.
  double cycles(const Capabilities& device, int64_t depth, int64_t blocks) const;
  /// Leaves each thread's weights in local memory, as the second product's A.
  Code share(Writer& writer, const TileProduct& first_product, const std::vector<Codes>& weights) const;
  /// A thread's sums in one row of the second product, as runs with their first columns.
  std::vector<std::pair<Code, Codes>> runs(Writer& writer, const TileProduct& second_product, const Code& sums, int row,
                                           const Code& first_column) const;
};

}  // namespace kiln::gpu

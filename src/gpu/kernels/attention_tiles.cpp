#include "gpu/kernels/attention_tiles.hpp"

#include <cmath>

namespace kiln::gpu {

std::vector<AttentionTiles> AttentionTiles::all(const Capabilities& device, int64_t columns) {
  std::vector<AttentionTiles> found;
  for (Tile scores : {Tile{64, 64, 0, 4, 4},
                      {64, 64, 0, 8, 4},
                      {32, 64, 0, 4, 4},
                      {32, 32, 0, 4, 4},
                      {16, 32, 0, 2, 4},
                      {4, 64, 0, 1, 2},
                      {4, 64, 0, 4, 1},
                      {4, 32, 0, 1, 2},
                      {1, 1, 0, 1, 1}})
    for (scores.depth = 8; scores.depth <= 32; scores.depth *= 2)
      for (int each = 1; each <= 8; each *= 2) {
        const Tile values{scores.rows, scores.column_threads() * each, std::min(scores.depth, scores.columns),
                          scores.thread_rows, each};
        const int local =
            std::max(scores.local_elements(), Tile{scores.rows, values.columns, scores.depth}.local_elements()) +
            scores.columns * Tile::pitch(scores.rows) + scores.threads() * scores.thread_rows;
        const int staged = std::max(scores.rows + scores.columns, values.columns) * scores.depth / scores.threads();
        if (scores.threads() > device.max_threads || (scores.threads() == 1 && device.max_threads >= 64) ||
            local * 4 > std::min<int64_t>(device.local_bytes, 48 << 10) || staged > (device.is_cpu ? 16 : 36) ||
            (device.is_cpu && scores.thread_rows * std::max(each, scores.thread_columns) > 16) ||
            (each > 1 && values.columns >= 2 * columns))
          continue;
        found.push_back({scores, values});
      }
  return found;
}

std::string AttentionTiles::name() const {
  return text("tile={}x{}x{} thread={}x{} values={}", scores.rows, scores.columns, scores.depth, scores.thread_rows,
              scores.thread_columns, values.columns);
}

double AttentionTiles::cycles(const Capabilities& device, int64_t depth, int64_t blocks) const {
  const auto step_cycles = [](const Tile& tile) {
    return (tile.threads() * (tile.thread_rows * tile.thread_columns + 2.0 * (tile.thread_rows + tile.thread_columns)) +
            6.0 * (tile.rows + tile.columns)) /
           128;
  };
  const auto steps = static_cast<double>(round_up(depth, scores.depth));
  const double busy =
      steps * step_cycles(scores) + scores.columns * step_cycles(values) + scores.rows * scores.columns / 6.0;
  const double waiting = 700 * (steps / scores.depth + 1.0 * scores.columns / values.depth + 2);
  const auto in_turn = static_cast<double>(ceil_div(blocks, device.units));
  return std::max(in_turn * busy, std::ceil(in_turn / 4) * waiting);
}

Code AttentionTiles::share(Writer& w, const TileProduct& first_product, const std::vector<Codes>& weights) const {
  Code shared = w.local_array("uint", int64_t{scores.columns} * Tile::pitch(scores.rows), "weights");
  const int run = first_product.run_of(scores.thread_rows);
  for (int j = 0; j < scores.thread_columns; ++j)
    for (int i = 0; i < scores.thread_rows; i += run) {
      Codes column;
      for (int lane = 0; lane < run; ++lane) column.push_back(weights[i + lane][j]);
      store_local(w, shared,
                  w.index("{} * {} + {}", first_product.column(j), Tile::pitch(scores.rows), first_product.row(i)),
                  pack(w, f32, column));
    }
  return shared;
}

std::vector<std::pair<Code, Codes>> AttentionTiles::runs(Writer& w, const TileProduct& second_product, const Code& sums,
                                                         int row, const Code& first_column) const {
  std::vector<std::pair<Code, Codes>> found;
  for (int j = 0; j < values.thread_columns; ++j) {
    if (j % second_product.run_of(values.thread_columns) == 0)
      found.push_back({w.sum(first_column, second_product.column(j)), {}});
    found.back().second.push_back(text("{}[{}]", sums, row * values.thread_columns + j));
  }
  return found;
}

}  // namespace kiln::gpu

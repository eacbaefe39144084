// What every attention kernel shares: a batch of heads, each rows by keys, and how its results are finished.
#pragma once

#include "gpu/kernels/product.hpp"
#include "gpu/routine.hpp"
#include "gpu/source/printer.hpp"

namespace kiln::gpu {

class AttentionProblem {
 public:
  /// Of attention, or of its gradient.
  explicit AttentionProblem(const ops::Step& step);

  /// The offsets of a query's, a key's and a value's element. A row past the end gives the first.
  Code query_at(Writer& writer, const Code& head, const Code& row, const Code& depth_index) const;
  Code key_at(Writer& writer, int source, const Code& head, const Code& key, const Code& depth_index) const;

  /// The first and the end of the keys that a tile of rows sees, within a part of them.
  std::pair<Code, Code> keys_seen(Writer& writer, const Code& head, const Code& first_row, int tile_rows,
                                  const Code& part, int64_t part_keys) const;
  /// For the cost models: about how many those are at most.
  int64_t count_seen(int tile_rows, int64_t part_keys) const;
  /// Whether some of a tile's keys may lie from `end` on, or be hidden from some of its rows.
  Code may_hide(Writer& writer, const Code& head, const Code& first_row, int tile_rows, const Code& first_key,
                int tile_keys, const Code& end) const;
  /// From q . k. With an `end`, it is minus infinity for the keys from there on, and for those out of the row's sight.
  Code score(Writer& writer, const Code& product, const Code& head, const Code& row, const Code& key,
             const Code& end) const;

  /// Of a scaled cache, x times the scale of a key (source 1) or a value (2). Keys from `end` on take the last one's.
  Code scaled(Writer& writer, const Code& x, int source, const Code& head, const Code& key, const Code& end) const;

  /// A thread's share of one row, before it is divided by the sum of its weights.
  struct Row {
    Code row, top, total;
    std::vector<std::pair<Code, Codes>> runs;  ///< Each run's first column, and its sums.
  };
  /// Finishes the rows, or with more parts than one, leaves them in the scratch for `finish_parts`.
  void write(Writer& writer, const Code& head, std::span<const Row> finished, int64_t parts, const Code& part) const;
  void finish_parts(Routine& routine, const Driver& driver, int64_t parts) const;
  /// The numbers of parts that the keys might be cut into, each with its length.
  std::vector<std::pair<int64_t, int64_t>> key_splits() const;

  const ops::Step& step;
  const ops::Attention& nest;
  Operands operands;
  std::optional<Operand> log_sum_exp;  ///< It is not among the operands' outputs.
  Dims head_axes, row_axes;            ///< A few queries of heads that share their keys are rows of one head.
  int last;
  int64_t heads, rows, queries, keys, depth, columns;

 private:
  /// The first and the last key in sight of any of a tile's rows, or with `of_all`, of all of them.
  std::pair<Code, Code> sight(Writer& writer, const Code& head, const Code& first_row, int tile_rows,
                              bool of_all) const;
  /// How many positions a cache held before these queries.
  Code past(Writer& writer, const Code& head) const;
  Dims order() const { return joined(joined(head_axes, row_axes), {last}); }
};

using SharedAttention = std::shared_ptr<const AttentionProblem>;

}  // namespace kiln::gpu

// Attention's gradient takes two kernels, so that every sum has one owner and a fixed order. In the first a block owns
// some queries and goes through the keys, and in the second the other way round. Each computes the weights again.
#pragma once

#include "gpu/kernels/attention_problem.hpp"

namespace kiln::gpu {

/// One block of either kernel. Its lines are those that it owns, and its others those that it goes through.
class GradientBlock {
 public:
  /// A block also takes only so many of the gradients' columns.
  GradientBlock(Writer& writer, const AttentionProblem& problem, bool owns_keys, int lines, int columns);

  /// Product 0 gives the scores, and 1 the weights' gradients. These are the sources of their two sides.
  int own_source(int product) const { return owns_keys ? 1 + product : 3 * product; }
  int other_source(int product) const { return owns_keys ? 3 * product : 1 + product; }
  int64_t size_of_product(int product) const { return product ? problem_.columns : problem_.depth; }
  /// Gradient i is that of own_source(i), and sums factors times the others of other_source(i).
  int gradients() const { return owns_keys ? 2 : 1; }

  /// A source's positions by its size, or turned. Positions from `limit` on don't exist.
  Matrix matrix(int source, const Code& first_position, const Code& limit, int most_width) const;
  Matrix turned(int source) const;

  /// Whether `factors` needs its edges for these lines and others.
  Code is_at_edge(const Code& line, int line_count, const Code& other, int other_count) const;
  /// A query's log-sum-exp and row sum.
  std::array<Code, 2> statistics(const Code& query) const;
  /// For each gradient, its factor from the two products and the query's statistics.
  std::array<Code, 2> factors(const std::array<Code, 2>& products, const std::array<Code, 2>& of_query,
                              const Code& line, const Code& other, bool at_edge) const;
  /// Stores runs of a line's sums, each with its first column.
  void write(int gradient, const Code& line, std::span<const std::pair<Code, Codes>> runs) const;

  const bool owns_keys;
  int64_t count;  ///< Of such blocks.
  Code head, first_line, end_of_lines, first_column, first_other, end_of_others;

 private:
  Writer& w_;
  const AttentionProblem& problem_;
};

Candidates attention_gradient_candidates(const Driver& driver, const SharedAttention& problem);

}  // namespace kiln::gpu

// The online softmax between attention's two products, on sums as tensor cores leave them: a thread has two rows, 8
// apart, and in each a pair of every 8 columns.
#pragma once

#include "gpu/kernels/attention_problem.hpp"

namespace kiln::gpu {

class FragmentSoftmax {
 public:
  /// For a warp's 16 rows. It declares `scores`, `weights` and `sums`.
  FragmentSoftmax(Writer& writer, const AttentionProblem& problem, Code head, Code first_row, int keys, int columns);

  /// Turns the scores of a tile of keys into weights, in place.
  void weigh(const Code& first_key, const Code& end);
  /// Brings the sums down to the new top, and packs those weights as the next product's A.
  void prepare_product();
  void write(int64_t parts, const Code& part);

  Code scores, weights, sums;

 private:
  Code score(int i) const { return text("{}[{}]", scores, i); }

  Writer& w_;
  const AttentionProblem& problem_;
  Code head_, first_row_;
  int keys_, columns_;
  double scale_ = 0;  ///< If the score is only a positive multiple of q . k.
  Codes rows_, tops_, totals_, decays_;
};

}  // namespace kiln::gpu

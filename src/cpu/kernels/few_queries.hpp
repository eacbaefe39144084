// Attention's two products for a few queries. Both stream the rows of keys or values once, in any type, and take their
// count as they run.
#pragma once

#include "cpu/kernels/emit.hpp"

namespace kiln::cpu {

struct FewQueriesSpec {
  /// Keys go by in groups, so a row of scores needs room for whole ones.
  static constexpr int keys_a_group = 4;

  int queries = 0;
  int64_t size = 0;  ///< Of a key or a value.
  DType dtype = f32, format = f32;
  bool scaled = false;
  int64_t score_pitch = 0;  ///< Floats from one query's scores to the next's.

  /// Steps are in bytes. The streams are the queries for the scores, and the epilogue's for the sums.
  enum Argument { count, groups, rows, row_step, scales, scale_step, scores, first_stream };
};

/// Each query's dot product with each key.
KernelPointer scores_kernel(const FewQueriesSpec& spec, const Stream& queries);
/// Each query's sum of the values, weighted by its scores.
KernelPointer weighted_sum_kernel(const FewQueriesSpec& spec, const Epilogue& epilogue);

}  // namespace kiln::cpu

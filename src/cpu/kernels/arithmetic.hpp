// What a contraction multiplies: the types that its operands have in memory, given what the CPU can do.
#pragma once

#include "base/cache.hpp"
#include "cpu/machine.hpp"
#include "expr/codes.hpp"
#include "ops/step.hpp"

namespace kiln::cpu {

/// A step of the depth takes one word of A and multiplies it into each lane. A word is an f32, an f64 or an s32, or two
/// bf16 or s16, or four bytes. B is widened in registers to match.
///
/// With coded weights a step is a whole chunk, which has one scale for each column. A chunk of a panel is its codes, in
/// vectors of 32-bit words, then its scales and then any zero points. A is f32, or else s8, and then each of its chunks
/// is followed by its scale and by its sum (see `row_sum_factor`).
struct Arithmetic {
  DType a = f32, b = f32;
  int chunk = 0;  ///< In terms; 0 unless B is coded.
  DType scale = f32;
  std::optional<DType> zero_point;

  /// For a step, or a use of weights, whose B is or will be packed. Converting A to what it asks for changes nothing.
  static Arithmetic for_packed(const ops::Step& step);
  /// For a legal step.
  static Arithmetic of(const ops::Step& step);

  DType sum_type() const { return chunk ? f32 : expr::compute_type(a); }
  int64_t word_bytes() const { return a == f64 ? 8 : 4; }
  /// Where a vector of s16 would be taken apart for each product, tiles are made of the parts.
  int lanes() const {
    return machine().lanes(static_cast<int>(word_bytes())) / (a == s16 ? machine().dots.s16_parts : 1);
  }
  int word_terms() const { return static_cast<int>(word_bytes()) / size_of(a); }
  int step_terms() const { return chunk ? chunk : word_terms(); }
  /// How many instructions multiply in one step, for one vector of one row.
  int step_products() const { return step_terms() / word_terms(); }
  /// The bytes that B's strides count, and how many of those one step of a panel takes.
  int64_t b_unit() const { return chunk ? 1 : word_terms() * size_of(b); }
  int64_t panel_step() const;

  /// Whether B takes more than a load before it can be multiplied, and the arithmetic on a copy that does not.
  bool widens_b() const { return chunk ? a == f32 : size_of(a) != size_of(b); }
  Arithmetic widened() const { return {a, a}; }

  // The rest is about coded weights.
  int codes_a_word() const { return 32 / expr::bit_count(b); }
  /// Where a word holds a term. Four-bit codes alternate, so that masking gives four terms in a row as bytes.
  int place_of(int term) const { return codes_a_word() == 4 ? 8 * term : term % 4 * 8 + term / 4 * 4; }
  /// What has been added to integer codes, to make them unsigned.
  int code_offset() const { return b == s4 ? 8 : b == s8 ? 128 : 0; }
  int64_t scales_at() const { return int64_t{chunk} / codes_a_word() * machine().vector_bytes; }
  int64_t zero_points_at() const { return scales_at() + int64_t{lanes()} * size_of(scale); }
  /// The words of A from one chunk to the next.
  int64_t row_chunk_words() const { return a == s8 ? chunk / 4 + 2 : chunk; }
  /// A's sum comes multiplied by this: as an f32 if there are zero points, and otherwise as an s32.
  int row_sum_factor() const { return zero_point ? -1 : -code_offset(); }
};

Key& operator<<(Key& key, const Arithmetic& arithmetic);

/// Whether each run of that many terms along the depth can be read as one word.
bool lies_in_words(const ops::Source& source, int depth_axis, int terms);

/// Whether a convolution's groups are so small that each fits in a vector. Then it runs in the window nest.
bool has_small_groups(const ops::Step& step);

}  // namespace kiln::cpu

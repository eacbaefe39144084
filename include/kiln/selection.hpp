// Sorting, and operators whose shapes depend on their input's elements. They run on the host: a GPU is waited for.
#pragma once

#include <kiln/ops.hpp>

namespace kiln {

/// Indices are s64. Equal elements keep their order, and NaN counts as the largest number.
struct Sorted {
  Value values, indices;
};
KILN_API Sorted sort(const Value& x, int axis = -1, bool descending = false);
/// The k largest or smallest along an axis, the most extreme first. As a value, k has one integer element.
KILN_API Sorted top_k(const Value& x, const Operand& k, int axis = -1, bool largest = true);

/// The coordinates of the elements that are not zero, in row-major order: s64 [count, rank].
KILN_API Value nonzero(const Value& x);

struct Unique {
  Value values;
  Value indices;  ///< Where each first appears in x.
  Value inverse;  ///< Where each of x's is among the values.
  Value counts;
};
/// The different slices of x along an axis: in ascending order, or as they first appear. All NaNs count as one.
KILN_API Unique unique(const Value& x, int axis = 0, bool sorted = true);

/// Takes boxes by falling score, and skips those whose intersection over union with a taken one is above
/// `most_overlap`. Boxes are [batch, boxes, 4], as two opposite corners (y, x, y, x), and scores [batch, classes,
/// boxes]. Gives s64 [count, 3], with the entry of the batch, the class and the box. Scores up to `score_threshold` are
/// left out.
KILN_API Value non_max_suppression(const Value& boxes, const Value& scores, const Operand& most_per_class,
                                   const Operand& most_overlap, const std::optional<Operand>& score_threshold = {});

}  // namespace kiln

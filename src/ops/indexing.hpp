#pragma once

#include <functional>

#include "ops/schedule.hpp"

namespace kiln::ops {

/// Builds a field that reads a stored tensor at computed places.
class Lookup {
 public:
  /// The tensor has the domain's rank. It follows the domain on each axis until that axis is looked up.
  Lookup(Schedule& schedule, const Source& tensor, const Dims& domain);

  /// The offsets of the elements `index(0)`, `index(1)` and so on along an axis, from a table made now.
  expr::Expr offsets(int axis, const std::function<int64_t(int64_t)>& index);
  /// The offsets of indices that are checked when the program runs, into an axis of the given size and stride.
  /// They broadcast to the domain.
  expr::Expr offsets(Field indices, int64_t size, int64_t stride);
  /// A table along an axis.
  expr::Expr table(int axis, const Tensor& elements);
  expr::Expr table(int axis, std::span<const double> numbers, DType type);

  /// Adds to the offset of every later load.
  void move(expr::Expr offset) { offset_ = offset_.formula ? offset_ + offset : offset; }
  expr::Expr load(expr::Expr further = {});

  FieldBuilder builder;
  expr::Expr
      run;  ///< As in Formula::load_at. Each load then gives that table, and the moves are subtracted from it, negated.
  Access base;  ///< Where offset 0 is, over the domain.

 private:
  Schedule& schedule_;
  Source tensor_;
  Dims domain_;
  DType offset_type_;
  expr::Expr offset_;
};

}  // namespace kiln::ops

// A field is a tensor that need not exist in memory: a formula for each of its elements. Fusing is joining fields,
// and a change of view only changes the strides of their operands.
#pragma once

#include <optional>

#include "ops/step.hpp"

namespace kiln::ops {

struct Field {
  DType dtype = f32;
  Dims shape;
  expr::Formula formula;         ///< It has one result.
  std::vector<Access> operands;  ///< Their strides go with the domain.

  /// What the formula ranges over: the shape, unless it holds reductions. Then the shape is any reshaping of
  /// `value_domain()`.
  Dims domain;
  AxisSet reduced = 0;
  bool reduces = false;
  bool per_row = false;  ///< Whether it has one value for each row that is reduced, not for each element.

  std::optional<Dims> order;  ///< The order of axes in which to store it, where its operands don't tell.
  std::vector<int> nodes;     ///< The graph's nodes that it computes.

  static Field load(const Access& access, const Dims& shape);
  /// `value` is in compute_type(dtype).
  static Field constant(DType dtype, const Dims& shape, uint64_t bits);

  bool is_load() const {
    return formula.nodes[formula.results[0]].op == expr::Op::load && !reduces && operands[0].dtype == dtype;
  }
  Dims value_domain() const { return per_row ? replaced(domain, reduced, 1) : domain; }

  // Changes of view. All but `reshape` need a field that does not reduce.
  void broadcast(const Dims& new_shape);
  void transpose(const Dims& axes);
  void slice(int axis, int64_t start, int64_t count, int64_t step = 1);
  /// Changes nothing and returns false if an operand can't be seen so.
  bool reshape(const Dims& new_shape);
};

/// Moves `access` to a part of one axis.
inline void slice_access(Access& access, int axis, int64_t start, int64_t step = 1) {
  access.offset += start * access.strides[axis];
  access.strides[axis] *= step;
}

/// Writes one formula over a domain, from other fields over that domain.
class FieldBuilder {
 public:
  explicit FieldBuilder(const Dims& domain);
  FieldBuilder(const FieldBuilder&) = delete;
  FieldBuilder& operator=(const FieldBuilder&) = delete;

  expr::Formula& formula() { return field_.formula; }
  expr::Expr take(const Field& field);
  expr::Expr load(const Access& access);
  expr::Expr load_at(const Access& access, expr::Expr offset, expr::Expr run = {});
  /// The index along an axis, in s32 or s64.
  expr::Expr position(int axis, DType type);
  /// A size, passed to the kernel when it runs so that a new size needs no new code.
  expr::Expr size(int64_t value, DType type);

  Field finish(expr::Expr result, DType dtype);
  Field finish_reduced(expr::Expr result, DType dtype, const Dims& shape, AxisSet reduced, bool per_row);

 private:
  Field field_;
};

/// The narrowest compute type for indices and offsets up to this size.
constexpr DType index_type(int64_t largest) { return largest < INT32_MAX ? s32 : s64; }

}  // namespace kiln::ops

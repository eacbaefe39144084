#include "ops/field.hpp"

#include <algorithm>

namespace kiln::ops {

Field Field::load(const Access& access, const Dims& shape) {
  FieldBuilder builder(shape);
  return builder.finish(builder.load(access), access.dtype);
}

Field Field::constant(DType dtype, const Dims& shape, uint64_t bits) {
  FieldBuilder builder(shape);
  return builder.finish(builder.formula().add({.type = expr::compute_type(dtype), .bits = bits}), dtype);
}

void Field::broadcast(const Dims& new_shape) {
  if (shape == new_shape) return;
  for (Access& operand : operands) operand.strides = broadcast_strides(shape, operand.strides, new_shape);
  domain = shape = new_shape;
  order.reset();
}

void Field::transpose(const Dims& axes) {
  for (Access& operand : operands) operand.strides = permuted(operand.strides, axes);
  domain = shape = permuted(shape, axes);
  if (order) order = permuted(inverse_order(axes), *order);
}

void Field::slice(int axis, int64_t start, int64_t count, int64_t step) {
  for (Access& operand : operands) slice_access(operand, axis, count > 0 ? start : 0, count > 1 ? step : 0);
  domain[axis] = shape[axis] = count;
}

bool Field::reshape(const Dims& new_shape) {
  if (shape == new_shape) return true;
  if (!reduces) {
    const auto fits = [&](const Access& operand) {
      return reshaped_strides(shape, operand.strides, new_shape).has_value();
    };
    if (!std::ranges::all_of(operands, fits)) return false;
    for (Access& operand : operands) operand.strides = *reshaped_strides(shape, operand.strides, new_shape);
    domain = new_shape;
  }
  shape = new_shape;
  order.reset();
  return true;
}

FieldBuilder::FieldBuilder(const Dims& domain) {
  field_.domain = field_.shape = domain;
  field_.formula.nodes.reserve(16);
  field_.operands.reserve(4);
}

expr::Expr FieldBuilder::take(const Field& field) {
  for (int node : field.nodes)
    if (std::ranges::find(field_.nodes, node) == field_.nodes.end()) field_.nodes.push_back(node);
  if (!field_.order) field_.order = field.order;
  return import_formula(field_.formula, field_.operands, field.formula, field.operands).front();
}

expr::Expr FieldBuilder::load(const Access& access) {
  // The stride of an axis of size 1 means nothing, and must not make equal operands look different.
  Access plain = access;
  plain.strides = broadcast_strides(field_.domain, access.strides, field_.domain);
  return formula().load(operand_number(field_.operands, plain), access.dtype);
}

expr::Expr FieldBuilder::load_at(const Access& access, expr::Expr offset, expr::Expr run) {
  return formula().load_at(operand_number(field_.operands, access), access.dtype, offset, run);
}

expr::Expr FieldBuilder::position(int axis, DType type) {
  const Access counter{.strides = replaced(Dims::filled(field_.domain.size(), 0), 1U << axis, 1)};
  return formula().position(operand_number(field_.operands, counter), type);
}

expr::Expr FieldBuilder::size(int64_t value, DType type) {
  const Access number{.offset = value, .strides = Dims::filled(field_.domain.size(), 0)};
  return convert(formula().position(operand_number(field_.operands, number), index_type(std::abs(value))), type);
}

Field FieldBuilder::finish(expr::Expr result, DType dtype) {
  // Narrow integers wrap after each operator. 16-bit floats keep their precision until they are stored.
  if (is_integer(dtype) && result.node().op != expr::Op::load) result = convert(result, dtype);
  if (result.node().op == expr::Op::load && result.node().bits != 0) {
    // A choice between constants can leave a lone load, which `is_load` expects to be operand 0.
    const Access only = field_.operands[result.node().bits];
    field_.operands = {only};
    field_.formula = {};
    result = formula().load(0, only.dtype);
  }
  field_.formula.results = {result.id};
  field_.dtype = dtype;
  return std::move(field_);
}

Field FieldBuilder::finish_reduced(expr::Expr result, DType dtype, const Dims& shape, AxisSet reduced, bool per_row) {
  Field field = finish(result, dtype);
  field.shape = shape;
  field.reduced = reduced;
  field.reduces = true;
  field.per_row = per_row;
  field.order.reset();
  return field;
}

}  // namespace kiln::ops

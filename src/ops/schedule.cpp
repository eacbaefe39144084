#include "ops/schedule.hpp"

#include <algorithm>

#include "expr/scalar.hpp"

namespace kiln::ops {
namespace {

// Past these, fusing more saves no memory traffic worth the registers and the compile time.
constexpr size_t max_fused_nodes = 160, max_fused_operands = 14;

/// Whether a per-row field, broadcast to `shape`, puts each row's value on that row.
bool spreads_over_rows(const Field& field, const Dims& shape) {
  return field.per_row && shape == field.domain &&
         joined(Dims::filled(shape.size() - field.shape.size(), 1), field.shape) == field.value_domain();
}

/// The loops that a joined formula runs in.
struct Frame {
  Dims shape, domain;
  AxisSet reduced = 0;
  bool reduces = false, per_row = false;

  static Frame around(const Field& leader, const Dims& shape) {
    return {shape, leader.domain, leader.reduced, true, leader.per_row && !spreads_over_rows(leader, shape)};
  }

  /// The field with its strides over this frame's domain, if that can be.
  std::optional<Field> fit(const Field& field) const {
    if (field.reduces) {
      const bool same_values = field.per_row == per_row && element_count(field.shape) == element_count(shape);
      const bool fits = field.domain == domain && field.reduced == reduced &&
                        (same_values || (!per_row && spreads_over_rows(field, shape)));
      return fits ? std::optional(field) : std::nullopt;
    }
    Field fitted = field;
    fitted.broadcast(shape);
    if (reduces && !fitted.reshape(per_row ? replaced(domain, reduced, 1) : domain)) return std::nullopt;
    fitted.broadcast(domain);
    return fitted;
  }
};

}  // namespace

Access Schedule::add_buffer(Buffer buffer, DType dtype, const Dims& strides) {
  buffers.push_back(std::move(buffer));
  return {static_cast<int>(buffers.size()) - 1, dtype, 0, strides};
}

Access Schedule::temporary(DType dtype, const Dims& shape, const Dims& order) {
  return add_buffer({.bytes = element_count(shape) * size_of(dtype)}, dtype, dense_strides(shape, order));
}

Access Schedule::constant(const Tensor& tensor, bool packed) {
  return add_buffer({.kind = Buffer::Kind::constant, .tensor = tensor, .packed = packed}, tensor.dtype(),
                    tensor.strides());
}

Field Schedule::constant_field(const Tensor& tensor, bool literal) {
  if (literal && tensor.size() == 1)
    return Field::constant(tensor.dtype(), tensor.shape(), expr::load_element(tensor.dtype(), tensor.data()));
  return Field::load(constant(tensor), tensor.shape());
}

Access Schedule::result(DType dtype, const Dims& shape, const Dims& order) {
  return destination ? *destination : temporary(dtype, shape, order);
}

Dims Schedule::natural_order(const Field& field) const {
  if (field.order) return *field.order;
  const Access* main = nullptr;
  int64_t best = 0;
  for (const Access& operand : field.operands) {
    if (operand.buffer == Access::no_buffer) continue;
    const int64_t weight =
        2 * distinct_bytes(operand, field.domain) / size_of(operand.dtype) + buffers[operand.buffer].awaits_epilogue;
    if (weight > best) best = weight, main = &operand;
  }
  if (!main) return identity_order(field.shape.size());
  const Dims values = field.value_domain();
  const auto strides =
      reshaped_strides(values, dense_strides(values, memory_order(values, main->strides)), field.shape);
  return strides ? memory_order(field.shape, *strides) : identity_order(field.shape.size());
}

bool Schedule::reads_awaited_buffer(const Field& field) const {
  return std::ranges::any_of(field.operands, [&](const Access& operand) {
    return operand.buffer != Access::no_buffer && buffers[operand.buffer].awaits_epilogue;
  });
}

Access Schedule::store(Field& field) {
  if (field.is_load()) return field.operands[0];
  // An axis along which nothing changes is computed once, and stays a broadcast.
  const Dims shape = field.shape;
  for (int axis = 0; axis < shape.size() && !field.reduces; ++axis)
    if (shape[axis] > 1 && std::ranges::all_of(field.operands, [&](const Access& a) { return a.strides[axis] == 0; }))
      field.slice(axis, 0, 1);
  store(field, natural_order(field));
  field.broadcast(shape);
  return field.operands[0];
}

Access Schedule::store(Field& field, const Dims& order) {
  const Access target = temporary(field.dtype, field.shape, order);
  store_into(field, target);
  field = Field::load(target, field.shape);
  return field.operands[0];
}

void Schedule::store_into(const Field& field, const Access& target) {
  if (element_count(field.shape) == 0) return;
  const auto strides = reshaped_strides(field.shape, target.strides, field.value_domain());
  if (!strides) {
    Field staged = field;
    store(staged, identity_order(field.shape.size()));
    return store_into(staged, target);
  }
  Step step{Loops{field.reduced}, field.domain, {}, field.formula, field.operands, {target}, field.nodes};
  step.outputs[0].strides = *strides;
  if (step.formula.cost() > 0) prune(step);
  add(std::move(step));
}

Source Schedule::source(Field& field, DType dtype) {
  if (field.dtype != dtype) {
    Field* const fields[] = {&field};
    Field converted = combine(fields, field.shape, dtype, [&](FieldBuilder&, auto x) { return convert(x[0], dtype); });
    return source(converted, dtype);
  }
  const Access access = store(field);
  return {access, field.shape, buffers[access.buffer].packed};
}

Field Schedule::viewable(Field& field) {
  if (field.reduces) store(field);
  return field;
}

Field Schedule::reshaped(Field& field, const Dims& shape) {
  Field result = field;
  if (result.reshape(shape)) return result;
  if (!field.is_load()) {
    store(field);
    return reshaped(field, shape);
  }
  store(result, identity_order(field.shape.size()));
  result.reshape(shape);
  return result;
}

Field Schedule::combine(std::span<Field* const> fields, const Dims& shape, DType dtype, const Combine& formula) {
  size_t nodes = 0, operands = 0;
  for (Field* field : fields) {
    nodes += field->formula.nodes.size();
    operands += field->operands.size();
    const bool too_large = nodes > max_fused_nodes || operands > max_fused_operands;
    // A broadcast would compute each element many times, and reductions do so only along their own rows.
    const bool repeated = element_count(field->shape) != element_count(shape) &&
                          (field->reduces ? !spreads_over_rows(*field, shape) : field->formula.cost() > 3);
    if ((too_large && field->formula.cost() > 0) || repeated) store(*field);
  }

  // Only one nest can take the formula as its epilogue. The others finish their own, and store fewer bytes.
  Field* latest = nullptr;
  for (Field* field : fields) {
    if (field->reduces || !std::ranges::any_of(field->operands, [&](const Access& operand) {
          return operand.buffer != Access::no_buffer && buffers[operand.buffer].awaits_epilogue &&
                 is_float(field->dtype) && size_of(operand.dtype) > size_of(field->dtype);
        }))
      continue;
    if (latest && latest->operands[0].buffer != field->operands[0].buffer) {
      if (field->operands[0].buffer < latest->operands[0].buffer) std::swap(field, latest);
      store(*latest);
    }
    latest = field;
  }

  const auto leader = std::ranges::find_if(fields, &Field::reduces);
  const Frame frame = leader == fields.end() ? Frame{shape, shape} : Frame::around(**leader, shape);
  FieldBuilder builder(frame.domain);
  std::vector<expr::Expr> arguments;
  for (Field* field : fields) {
    if (!frame.reduces && field->shape == shape) {
      arguments.push_back(builder.take(*field));
    } else if (const std::optional<Field> fitted = frame.fit(*field)) {
      arguments.push_back(builder.take(*fitted));
    } else {
      store(field->reduces ? *field : **leader);
      return combine(fields, shape, dtype, formula);
    }
  }
  const expr::Expr result = formula(builder, arguments);
  return frame.reduces ? builder.finish_reduced(result, dtype, shape, frame.reduced, frame.per_row)
                       : builder.finish(result, dtype);
}

Field Schedule::add_nest(Step step, DType dtype, const Dims& order) {
  const Dims shape = step.extents;
  const Access target = temporary(dtype, shape, order);
  buffers[target.buffer].awaits_epilogue = true;
  step.inputs = {{.dtype = step.sum_type(), .strides = Dims::filled(shape.size(), 0)}};
  step.formula.results = {step.formula.load(0, step.sum_type()).id};
  step.outputs = {target};
  add(std::move(step));
  return Field::load(target, shape);
}

void Schedule::add(Step step) {
  if (step.nodes.empty() && current_node >= 0) step.nodes = {current_node};
  const auto as_stored = [](auto& accesses) {
    for (Access& access : accesses) access.dtype = expr::storage_type(access.dtype);
  };
  as_stored(step.sources), as_stored(step.inputs), as_stored(step.outputs);
  steps.push_back(std::move(step));
}

void pad_into(Schedule& schedule, const Field& x, Access target, const Dims& shape, const Dims& before,
              const std::function<Field(const Dims& start, const Dims& extents)>& border) {
  Dims start = Dims::filled(shape.size(), 0), extents = shape;
  const auto store_border = [&](int axis, int64_t first, int64_t count) {
    start[axis] = first, extents[axis] = count;
    if (element_count(extents) == 0) return;
    Access box = target;
    box.offset += offset_of(start, target.strides);
    schedule.store_into(border(start, extents), box);
  };
  // Peel the outer axes first: their borders are the long runs of memory.
  for (int64_t axis : memory_order(shape, target.strides)) {
    const int64_t end = before[axis] + x.shape[axis];
    store_border(static_cast<int>(axis), 0, before[axis]);
    store_border(static_cast<int>(axis), end, shape[axis] - end);
    start[axis] = before[axis], extents[axis] = x.shape[axis];
  }
  target.offset += offset_of(before, target.strides);
  schedule.store_into(x, target);
}

}  // namespace kiln::ops

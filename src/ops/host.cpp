#include "ops/host.hpp"

#include <algorithm>
#include <cstring>

#include "base/float_mode.hpp"
#include "expr/scalar.hpp"
#include "ops/cache.hpp"

namespace kiln::ops {
namespace {

using expr::Bits;
using expr::Op;
using expr::Reducer;

constexpr int64_t small_elements = 256;

template <class Byte>
Byte* element_at(Byte* base, const Access& access, const Dims& index, int64_t further = 0) {
  return base + (offset_of(index, access.strides) + further) * size_of(access.dtype);
}

/// Runs a Loops step row by row, holding each node's value for every element of the row.
class Interpreter {
 public:
  Interpreter(const Step& step, const std::vector<Buffer>& buffers)
      : step_(step),
        buffers_(buffers),
        row_shape_(replaced(step.extents, ~step.reduced(), 1)),
        length_(element_count(row_shape_)),
        values_(step.formula.nodes.size() * length_) {}

  void run() {
    const Dims rows = replaced(step_.extents, step_.reduced(), 1);
    row_ = Dims::filled(rows.size(), 0);
    do {
      for (int id = 0; id < std::ssize(step_.formula.nodes); ++id) evaluate(id);
      for (size_t output = 0; output < step_.outputs.size(); ++output)
        for (int64_t i = 0; i < length_; ++i)
          expr::store_element(step_.outputs[output].dtype, address(step_.outputs[output], i),
                              row(step_.formula.results[output])[i]);
    } while (next_index(row_, rows));
  }

 private:
  std::span<Bits> row(int id) { return {values_.data() + id * length_, static_cast<size_t>(length_)}; }

  int64_t position(const Access& access, int64_t i) const {
    return access.offset + offset_of(row_, access.strides) +
           (i ? offset_of(index_at(i, row_shape_), access.strides) : 0);
  }
  std::byte* address(const Access& access, int64_t i, int64_t further = 0) const {
    return static_cast<std::byte*>(buffers_[access.buffer].tensor.data()) +
           (position(access, i) + further) * size_of(access.dtype);
  }

  void evaluate(int id) {
    const expr::Node& node = step_.formula.nodes[id];
    if (node.op == Op::reduce) return std::ranges::fill(row(id), reduce(node)), void();
    const DType argument_type = node.arity() ? step_.formula.nodes[node.args[0]].type : node.type;
    const Access* operand = node.has_operand() ? &step_.inputs[node.bits] : nullptr;
    for (int64_t i = 0; i < length_; ++i) {
      const auto argument = [&](int which) { return node.args[which] < 0 ? 0 : row(node.args[which])[i]; };
      if (node.op == Op::constant)
        row(id)[i] = node.bits;
      else if (!operand)
        row(id)[i] = expr::evaluate(node, argument_type, argument(0), argument(1), argument(2));
      else if (node.op == Op::position)
        row(id)[i] = expr::bits_of_integer(node.type, position(*operand, i));
      else
        row(id)[i] =
            expr::load_element(operand->dtype, address(*operand, i, expr::integer_of(argument_type, argument(0))));
    }
  }

  Bits reduce(const expr::Node& node) {
    const auto fold = [&](Reducer reducer, const auto& term) {
      expr::Formula folder;  // Formulas fold constants, so combining constants is evaluating.
      Bits state = identity(reducer, folder, node.type).node().bits;
      for (Bits bits : row(node.args[0])) {
        folder.nodes.clear();
        const expr::Expr x = folder.add({.type = node.type, .bits = bits});
        state = combine(reducer, x.like_bits(state), term(x)).node().bits;
      }
      return state;
    };
    const auto reducer = static_cast<Reducer>(node.bits);
    if (reducer != Reducer::spread) return fold(reducer, std::identity());
    const double mean = expr::number_of(node.type, fold(Reducer::sum, std::identity())) / static_cast<double>(length_);
    return fold(Reducer::sum, [&](expr::Expr x) { return (x - mean) * (x - mean); });
  }

  const Step& step_;
  const std::vector<Buffer>& buffers_;
  Dims row_shape_, row_;
  int64_t length_;
  std::vector<Bits> values_;
};

}  // namespace

bool is_small(Arguments arguments, const TensorType& result) {
  const auto small = [](const TensorType& type) {
    return is_static(type.shape) && element_count(type.shape) <= small_elements;
  };
  return small(result) && std::ranges::all_of(arguments, [&](const Argument& a) { return !a.elements || small(a); });
}

Field lower_on_constants(Schedule& schedule, const Operator& op, Arguments arguments, const TensorType& result) {
  std::vector<Field> fields(arguments.size());
  std::vector<Field*> pointers(arguments.size());
  for (int i = 0; i < std::ssize(arguments); ++i) {
    if (op.role(i) == Role::sizes || op.role(i) == Role::shape) continue;
    fields[i] = schedule.constant_field(*arguments[i].elements, op.role(i) == Role::fused);
    pointers[i] = &fields[i];
  }
  return op.lower({schedule, arguments, pointers, result});
}

std::optional<Tensor> evaluate_on_host(const Operator& op, Arguments arguments, const TensorType& result) {
  Tensor tensor(result.dtype, result.shape);
  if (tensor.size() == 0) return tensor;
  const FloatMode mode(false);
  Schedule schedule;
  const Access target = *(schedule.destination = schedule.constant(tensor));
  const Field field = lower_on_constants(schedule, op, arguments, result);
  if (!field.is_load() || field.operands[0].buffer != target.buffer) schedule.store_into(field, target);

  for (Buffer& buffer : schedule.buffers)
    if (buffer.kind == Buffer::Kind::temporary) buffer.tensor = Tensor(u8, {buffer.bytes});
  const auto start = [&](const Access& access) {
    return static_cast<std::byte*>(schedule.buffers[access.buffer].tensor.data()) +
           access.offset * size_of(access.dtype);
  };
  for (const Step& step : schedule.steps) {
    if (step.as<Loops>())
      Interpreter(step, schedule.buffers).run();
    else if (step.as<IndexCheck>())
      check_indices(step, start(step.sources[0]));
    else if (step.as<Scan>())
      scan(step, start(step.sources[0]), start(step.outputs[0]));
    else if (step.as<Scatter>())
      scatter_part(step, std::array{start(step.sources[0]), start(step.sources[1]), start(step.sources[2]),
                                    start(step.outputs[0])});
    else
      return std::nullopt;
  }
  return tensor;
}

void check_indices(const Step& step, const std::byte* indices) {
  const Source& source = step.sources[0];
  Dims index = Dims::filled(step.extents.size(), 0);
  do {
    step.as<IndexCheck>()->check(
        expr::integer_of(source.dtype, expr::load_element(source.dtype, element_at(indices, source, index))));
  } while (next_index(index, step.extents));
}

void append(const Step& step, const std::byte* source, const std::byte* lengths, std::byte* target) {
  const Access &from = step.sources[0], &length = step.sources[1], &to = step.outputs[0];
  const int last = step.extents.size() - 1;

  const bool by_rows = from.strides[last] == 1 && to.strides[last] == 1;
  const Dims pieces = replaced(step.extents, AxisSet{by_rows} << last, 1);
  const size_t bytes = (by_rows ? step.extents[last] : 1) * size_of(to.dtype);
  Dims index = Dims::filled(pieces.size(), 0);
  do {
    const int64_t start =
        expr::integer_of(length.dtype, expr::load_element(length.dtype, element_at(lengths, length, index)));
    check_length(step, start);
    std::memmove(element_at(target, to, index, start * to.strides[last - 1]), element_at(source, from, index), bytes);
  } while (next_index(index, pieces));
}

void scan(const Step& step, const std::byte* source, std::byte* target) {
  const int axis = step.as<Scan>()->axis;
  const Access &from = step.sources[0], &to = step.outputs[0];
  const DType type = expr::compute_type(from.dtype);
  const Dims rows = replaced(step.extents, 1U << axis, 1);
  Dims index = Dims::filled(rows.size(), 0);
  do {
    double float_sum = 0;  // Wide, so that a long sum doesn't drift.
    uint64_t integer_sum = 0;
    for (int64_t i = 0; i < step.extents[axis]; ++i) {
      const Bits term = expr::load_element(from.dtype, element_at(source, from, index, i * from.strides[axis]));
      const Bits sum =
          is_float(type) ? expr::bits_of(type, float_sum += expr::number_of(type, term)) : integer_sum += term;
      expr::store_element(to.dtype, element_at(target, to, index, i * to.strides[axis]), sum);
    }
  } while (next_index(index, rows));
}

}  // namespace kiln::ops

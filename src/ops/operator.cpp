#include "ops/operator.hpp"

#include <cmath>

#include "expr/scalar.hpp"
#include "ops/network.hpp"

namespace kiln::ops {

Dims Argument::sizes() const {
  require(dtype == s64 && rank() == 1 && shape[0] != dynamic,
          "a list of sizes is s64, of rank 1 and static length, but this is {} {}", dtype, shape);
  if (shape[0] > max_rank) unsupported("a list of {} sizes is longer than the limit of {} axes", shape[0], max_rank);
  if (!elements) return Dims::filled(static_cast<int>(shape[0]), unknown_size);
  return {elements->data<int64_t>(), elements->data<int64_t>() + shape[0]};
}

double Argument::number(int64_t i) const {
  const std::byte* address = static_cast<const std::byte*>(elements->data()) + i * size_of(dtype);
  return expr::number_of(expr::compute_type(dtype), expr::load_element(dtype, address));
}

Field Lowering::filled(double value) const {
  return Field::constant(result.dtype, result.shape, expr::bits_of(expr::compute_type(result.dtype), value));
}

Value add_node(std::shared_ptr<const Operator> op, const std::vector<Value>& inputs) {
  std::vector<int> nodes;
  for (const Value& input : inputs) {
    require(static_cast<bool>(input), "{}: argument {} is an empty Value", op->name(), nodes.size());
    require(input.network() == inputs[0].network(), "{}: its arguments belong to different graphs", op->name());
    nodes.push_back(input.node());
  }
  const std::shared_ptr<Network>& network = inputs.front().network();
  return {network, network->add(std::move(op), std::move(nodes))};
}

Tensor scalar_tensor(const Operand& operand, DType dtype) {
  const DType wide = expr::compute_type(dtype);
  const auto* whole = std::get_if<int64_t>(&operand);
  const double number = whole ? static_cast<double>(*whole) : std::get<double>(operand);
  Tensor scalar(dtype, {});
  expr::store_element(dtype, scalar.data(), whole ? expr::bits_of_integer(wide, *whole) : expr::bits_of(wide, number));
  require(is_float(dtype) || expr::number_of(wide, expr::load_element(dtype, scalar.data())) == number,
          "the number {} is not a value of {}; cast the tensor first", number, dtype);
  return scalar;
}

Value value_of(const Operand& operand, const Value& beside, DType dtype) {
  const auto* value = std::get_if<Value>(&operand);
  return value ? *value : beside.graph().constant(scalar_tensor(operand, dtype));
}

Value value_of(const Sizes& sizes, const Value& beside) {
  if (const auto* value = std::get_if<Value>(&sizes)) return *value;
  const Dims& numbers = std::get<Dims>(sizes);
  return beside.graph().constant(view(numbers.begin(), {numbers.size()}));
}

void require_float(DType dtype, std::string_view argument) {
  require(is_float(dtype), "{} is {}, expected a float type", argument, dtype);
}

void require_same_type(DType first, DType other, std::string_view argument) {
  require(first == other, "{} is {}, expected {} like the first argument", argument, other, first);
}

void require_f32_or_narrower(DType dtype, std::string_view argument) {
  if (expr::compute_type(dtype) != f32)
    unsupported("{} is {}; the supported types are f32, f16 and bf16", argument, dtype);
}

}  // namespace kiln::ops

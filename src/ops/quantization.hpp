#pragma once

#include <kiln/quantization.hpp>

#include "ops/operator.hpp"

namespace kiln::ops {

/// Inputs: the tensor, its scale and any zero point, which is a number. All have one rank.
class Quantizer : public Operator {
 public:
  Quantizer(int axis, int64_t group) : axis(axis), group(group) {}
  bool reads_codes() const override { return true; }

  const int axis;
  const int64_t group;

 protected:
  Dims checked_shape(Arguments arguments) const;
};

class Dequantize final : public Quantizer {
 public:
  using Quantizer::Quantizer;
  std::string_view name() const override { return "dequantize"; }
  TensorType infer(Arguments arguments) const override { return {arguments[1].dtype, checked_shape(arguments)}; }
  Field lower(const Lowering& lowering) const override;
};

constexpr bool is_byte_integer(DType type) { return type == s8 || type == u8; }

/// The number that all of a value's elements are known to be.
std::optional<double> uniform_number(const Value& value);

}  // namespace kiln::ops

#pragma once

#include "ops/operator.hpp"

namespace kiln::ops {

class Softmax final : public Operator {
 public:
  Softmax(int axis, bool logarithm) : axis(axis), logarithm(logarithm) {}
  std::string_view name() const override { return logarithm ? "log_softmax" : "softmax"; }
  bool reduces() const override { return true; }
  TensorType infer(Arguments arguments) const override;
  Field lower(const Lowering& lowering) const override;
  std::vector<Value> gradient(const Backward& backward) const override;

  const int axis;
  const bool logarithm;
};

/// (x - mean) * factor + shift. The last three inputs are shaped to broadcast along the channels.
class BatchNorm final : public Operator {
 public:
  std::string_view name() const override { return "batch_norm"; }
  TensorType infer(Arguments arguments) const override;
  Field lower(const Lowering& lowering) const override;
  std::vector<Value> gradient(const Backward& backward) const override;
};

/// If the operator is an instance norm with a scale and a shift.
std::optional<double> epsilon_of_instance_norm(const Operator& op);

/// Shapes a value with one element a channel so that it broadcasts against an image of the given rank.
Value along_channels(const Value& value, int rank, std::string_view argument);

}  // namespace kiln::ops

#pragma once

#include "ops/operator.hpp"

namespace kiln::ops {

/// Inputs: q, k, v, and then the score's operands from 1 on.
class ScaledAttention final : public Operator {
 public:
  /// With `default_scale`, q . k is divided by the root of the head size before the score's formula sees it.
  ScaledAttention(Attention nest, bool default_scale) : nest_(std::move(nest)), default_scale_(default_scale) {}
  std::string_view name() const override { return "attention"; }
  Role role(int) const override { return Role::stored; }
  TensorType infer(Arguments arguments) const override;
  Field lower(const Lowering& lowering) const override;

 private:
  Attention nest_;
  bool default_scale_;
};

}  // namespace kiln::ops

#pragma once

#include "ops/operator.hpp"

namespace kiln::ops {

/// Inputs: the nest's sources. Over a cache, the new keys and values follow, for their shapes.
class ScaledAttention final : public Operator {
 public:
  /// With `default_scale`, q . k is divided by the root of the head size before the score's formula sees it.
  ScaledAttention(Attention nest, bool default_scale, int sources = INT32_MAX)
      : nest_(std::move(nest)), default_scale_(default_scale), sources_(sources) {}
  std::string_view name() const override { return "attention"; }
  Role role(int input) const override { return input < sources_ ? Role::stored : Role::shape; }
  bool reads_codes() const override { return nest_.cached; }
  TensorType infer(Arguments arguments) const override;
  Field lower(const Lowering& lowering) const override;

 private:
  Attention nest_;
  bool default_scale_;
  int sources_;
};

/// `cache` is empty, or holds the inputs that follow the score's operands.
Value add_attention(const Value& q, const Value& k, const Value& v, const AttentionOptions& options,
                    const std::vector<Value>& cache);

}  // namespace kiln::ops

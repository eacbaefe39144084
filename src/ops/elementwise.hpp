#pragma once

#include "ops/elementwise_table.hpp"
#include "ops/operator.hpp"

namespace kiln::ops {

class Elementwise final : public Operator {
 public:
  explicit Elementwise(const ElementwiseRule& rule);
  std::string_view name() const override { return rule.name; }
  TensorType infer(Arguments arguments) const override;
  Field lower(const Lowering& lowering) const override;
  std::vector<Value> gradient(const Backward& backward) const override;

  const ElementwiseRule& rule;

 private:
  bool compares_;
};

}  // namespace kiln::ops

#pragma once

#include "ops/operator.hpp"

namespace kiln::ops {

/// Both operands have rank 2 or more.
class MatrixProduct final : public Operator {
 public:
  std::string_view name() const override { return "matmul"; }
  Role role(int input) const override { return input == 0 ? Role::stored : Role::weights; }
  TensorType infer(Arguments arguments) const override;
  Field lower(const Lowering& lowering) const override;
  std::optional<Step> weights_use(Arguments arguments) const override;
};

/// The axes before the last two.
inline Dims batch_of(const Dims& shape) { return subrange(shape, 0, shape.size() - 2); }

/// A source with its batch axes broadcast.
Source over_batch(Source source, const Dims& batch);

}  // namespace kiln::ops

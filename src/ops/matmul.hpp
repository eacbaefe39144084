#pragma once

#include "ops/operator.hpp"

namespace kiln::ops {

/// Both operands have rank 2 or more.
class MatrixProduct final : public Operator {
 public:
  /// Given the result's type, it takes any operands that a nest does.
  explicit MatrixProduct(std::optional<DType> result = {}) : result_(result) {}
  std::string_view name() const override { return "matmul"; }
  Role role(int input) const override { return input == 0 ? Role::stored : Role::weights; }
  TensorType infer(Arguments arguments) const override;
  Field lower(const Lowering& lowering) const override;
  std::vector<Value> gradient(const Backward& backward) const override;
  std::optional<Step> weights_use(Arguments arguments) const override;

 private:
  std::optional<DType> result_;
};

/// A product with quantized weights. Its inputs are the nest's sources, but the scales and zero points may broadcast.
class CodedProduct final : public Operator {
 public:
  CodedProduct(const Matmul::Coding& coding, DType result) : coding_(coding), result_(result) {}
  std::string_view name() const override { return "matmul"; }
  Role role(int input) const override {
    return input == 0 || input > 2 + coding_.has_zero_points ? Role::stored : Role::weights;
  }
  bool reads_codes() const override { return true; }
  TensorType infer(Arguments arguments) const override { return MatrixProduct(result_).infer(arguments); }
  Field lower(const Lowering& lowering) const override;
  std::optional<Step> weights_use(Arguments arguments) const override;

 private:
  Matmul::Coding coding_;
  DType result_;
};

/// The axes before the last two.
inline Dims batch_of(const Dims& shape) { return subrange(shape, 0, shape.size() - 2); }

/// A source with its batch axes broadcast.
Source over_batch(Source source, const Dims& batch);

}  // namespace kiln::ops

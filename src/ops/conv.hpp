#pragma once

#include "ops/operator.hpp"

namespace kiln::ops {

/// Inputs: x, the weights, and any bias, shaped to broadcast along the channels.
class Conv final : public Operator {
 public:
  /// The window has been completed.
  Conv(const Window& window, int64_t groups, bool is_phase) : window_(window), groups_(groups), is_phase_(is_phase) {}
  std::string_view name() const override { return is_phase_ ? "conv_transpose" : "conv"; }
  Role role(int input) const override { return input == 0 ? Role::stored : input == 1 ? Role::weights : Role::fused; }
  TensorType infer(Arguments arguments) const override;
  Field lower(const Lowering& lowering) const override;
  std::optional<Step> weights_use(Arguments arguments) const override;
  std::vector<Value> gradient(const Backward& backward) const override;

  int64_t groups() const { return groups_; }
  /// The same with the given result type, on any operands that a nest takes. The zero point is x's.
  std::shared_ptr<const Conv> mixed(DType result, int zero_point = 0) const;

 private:
  Window window_;
  int64_t groups_;
  bool is_phase_;  ///< Of a transposed convolution.
  std::optional<DType> result_;
  int zero_point_ = 0;
};

inline Dims kernel_of(const Dims& weights) { return subrange(weights, 2, weights.size()); }

/// Makes `grad` take y for one transposed convolution of x, the weights and any bias. The window is that of the
/// convolution which takes y's shape to x's.
void set_transposed_gradient(const Value& y, const std::vector<Value>& inputs, const Window& window, int64_t groups);

/// Where each input has too few outputs to fill a vector, repeats the inputs, so that each output is a group.
void make_depthwise_if_quicker(Value& x, const Dims& weights, int64_t& groups);

/// Checks the shapes, and completes the window.
Window checked_window(const Value& x, const Value& weights, const Window& window, int64_t groups);

}  // namespace kiln::ops

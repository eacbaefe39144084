#pragma once

#include "ops/operator.hpp"
#include "ops/window.hpp"

namespace kiln::ops {

struct Links;

class Pool final : public Operator {
 public:
  enum class Kind : uint8_t { max, average, average_with_padding };

  Pool(Kind kind, const Dims& kernel, const Window& window, bool ceil_mode);
  std::string_view name() const override { return is_max() ? "max_pool" : "average_pool"; }
  Role role(int) const override { return Role::stored; }
  TensorType infer(Arguments arguments) const override;
  Field lower(const Lowering& lowering) const override;
  std::vector<Value> gradient(const Backward& backward) const override;
  Field lower_adjoint(Schedule& schedule, Field& seed, Arguments arguments) const;

  /// For each output the inputs in its window or, `backwards`, for each input the windows that it is in.
  std::vector<Links> links(const Dims& image, bool backwards) const;

  bool may_see_only_padding() const;
  bool is_max() const { return kind_ == Kind::max; }
  /// The same average, of bytes less their zero point, in f32.
  std::shared_ptr<const Pool> of_integers(int zero_point) const;

 private:
  /// For each output along an axis, 1 over the number of taps that count.
  std::vector<double> tap_shares(const Placement& placement, int axis, int64_t size) const;

  Kind kind_;
  Dims kernel_;
  Window window_;
  bool ceil_mode_;
  std::optional<int> zero_point_;
};

}  // namespace kiln::ops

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

  /// The nest with its extents and sources, for arguments that have keys. Grouped heads are two axes of it.
  Step step(const Lowering& lowering) const;
  /// The same in the schedule, with its output. It is added unless another node has done so.
  Step& scheduled_step(const Lowering& lowering) const;

 private:
  Attention nest_;
  bool default_scale_;
  int sources_;
};

/// The step that has the same nest and sources, if there is one.
Step* find_same(Schedule& schedule, const Step& step);

inline int64_t positions_of(const Dims& shape) { return shape[shape.size() - 2]; }
double default_scale(const Dims& q);
/// The order of a source's axes in memory, with the last one innermost. A result in its queries' order has heads that
/// merge by a change of view.
Dims order_like(const Source& source);

/// The inputs hold q, k and v, and get the others. `cache` is empty, or holds those that follow the score's operands.
std::shared_ptr<const ScaledAttention> make_attention(std::vector<Value>& inputs, const AttentionOptions& options,
                                                      const std::vector<Value>& cache);
/// The gradients by q, k, v and the mask, which are the inputs. The options hold no mask.
std::vector<Value> attention_backward(const Backward& backward, AttentionOptions options);
Value add_attention(const Value& q, const Value& k, const Value& v, const AttentionOptions& options,
                    const std::vector<Value>& cache);

}  // namespace kiln::ops

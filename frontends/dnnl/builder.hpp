// What a primitive's recipe builds its graph with.
#pragma once

#include <set>

#include "formulas.hpp"
#include "ports.hpp"
#include "primitive.hpp"

namespace kiln::dnnl {

/// The kinds of post-op that a primitive takes.
enum PostOps : uint8_t { no_post_ops = 0, activations = 1, binaries = 2, sums = 4, prelus = 8, all_post_ops = 15 };

/// An attribute that the recipe never asks for makes the primitive `unimplemented`.
class Builder {
 public:
  explicit Builder(Primitive& primitive) : primitive_(primitive) {}

  const Primitive& primitive() const { return primitive_; }
  const dnnl_primitive_attr& attributes() const { return primitive_.attributes; }
  Graph& graph() { return ports_.graph; }
  bool is_training() const { return primitive_.propagation == dnnl_forward_training; }
  bool is_forward() const { return is_training() || primitive_.propagation == dnnl_forward_inference; }
  /// The problem's window, with Kiln's dilations.
  Window window() const;

  // Layouts

  /// Throws if the argument has no descriptor.
  const Layout& layout(int argument) const;
  bool has(int argument) const { return primitive_.layout(argument).rank() > 0; }
  const Dims& dims(int argument) const { return layout(argument).dims; }
  dnnl_data_type_t type(int argument) const { return layout(argument).type; }
  /// Adds an argument for which the caller gives no descriptor.
  void declare(int argument, const Layout& layout) { primitive_.layouts[argument] = layout; }
  /// If an argument's layout is `any`, these give it an order of axes, or the layout of another.
  void choose(int argument, const Dims& order);
  void choose_like(int argument, int model);
  /// If the caller left the layout of these weights to Kiln, they are packed when they are written.
  void choose_packed(int argument, const Dims& order);
  /// A workspace with an element for each of an argument's: the forward pass's, if that was given.
  Layout workspace_like(int argument, dnnl_data_type_t type) const;
  void require_alike(int first, int second) const;
  /// For operations that treat all channels alike. Where it can, it makes each block of channels a sample of its own,
  /// in channels-last order, so that a blocked layout needs no copy.
  void fold_channel_blocks();

  // Values

  /// In the argument's own type.
  Value input(int argument);
  /// As floats; no value if there is no such argument.
  Value number(int argument) { return has(argument) ? widened(input(argument)) : Value(); }
  /// Floats of an argument's sizes that are never read: what a linear operator's gradient is taken at.
  Value placeholder(int argument);
  void output(int argument, const Value& value);

  // Attributes

  const Factors* find_factors(int argument) const;
  /// DNNL_ARG_ATTR_SCALES | argument, or the same for zero points, if there are any and they vary along no other
  /// `axes`. They have the argument's rank, and one element for each group.
  Value factors(int family, int argument, int axes = 0);
  /// (x - zero point) * scale. Each may vary along the given axes, or with none given is not taken.
  Value dequantized(int argument, std::optional<int> scale_axes, std::optional<int> zero_axes = {});
  /// Applies the post-ops, from the given one on, and any scales and zero points of the result, and writes it.
  void finish(Value value, int post_ops, std::optional<int> scale_axes = {}, std::optional<int> zero_axes = {},
              size_t first = 0);
  Value post_op(size_t index, const Value& value, int kinds);
  void accept_factors(int argument) { used_.insert(argument); }
  /// For a result without elements.
  void accept_post_ops(int kinds) { finish(expand(graph().scalar(0), stored(DNNL_ARG_DST).dims), kinds); }
  /// The weights of an RNN are quantized by scales that are given with its attributes.
  Value rnn_scales(const RnnScales& list, const Dims& shape);

  CompileOptions options;
  bool takes_rnn_scales = false;

  /// Ends the building.
  void plan();

 private:
  Value read(int argument, const Layout& layout);
  Layout stored(int argument) const;
  Value dynamically_scaled(const Value& value, const Factors& scales);

  Primitive& primitive_;
  Ports ports_;
  std::map<int, Value> values_;
  std::set<int> used_;
  bool is_finished_ = false, chose_packing_ = false, folds_blocks_ = false;
};

/// Repeats each of a list's elements for all members of its group.
Value spread(Value factors, const Dims& shape);
inline constexpr int any_axes = -1;

}  // namespace kiln::dnnl

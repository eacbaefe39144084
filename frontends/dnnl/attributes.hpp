#pragma once

#include <map>
#include <optional>
#include <vector>

#include "layout.hpp"

namespace kiln::dnnl {

struct PostOp {
  dnnl_primitive_kind_t kind;
  dnnl_alg_kind_t algorithm = dnnl_alg_kind_undef;
  float alpha = 0, beta = 0;  ///< A sum's scale is alpha.
  int32_t zero_point = 0;
  int mask = 0;  ///< Of a PReLU.
  /// A sum's own type; of a depthwise convolution, those of its result, its weights and its bias.
  dnnl_data_type_t type = dnnl_data_type_undef, weights_type = type, bias_type = type;
  int64_t kernel = 0, stride = 0, padding = 0;
  Layout second, third;  ///< A binary operation's other operands.
};

/// Scales, zero points or sums, which come with each execution.
struct Factors {
  int mask = 0;  ///< The axes along which they vary.
  Dims groups;   ///< How many neighbours on the last two axes share one.
  dnnl_data_type_t type = dnnl_f32;
  bool is_on_host = false;
  dnnl_quantization_mode_t mode = dnnl_quantization_mode_static_sazp;
};

struct RnnScales {
  int mask = 0;
  std::vector<float> scales = {1};
  friend bool operator==(const RnnScales&, const RnnScales&) = default;
};

dnnl_fpmath_mode_t default_math_mode();
Words& operator<<(Words& words, const dnnl_primitive_attr& attributes);

}  // namespace kiln::dnnl

struct dnnl_post_ops {
  std::vector<kiln::dnnl::PostOp> list;
};

struct dnnl_primitive_attr {
  dnnl_post_ops post_ops;
  /// By the argument that brings them, such as DNNL_ARG_ATTR_SCALES | DNNL_ARG_SRC.
  std::map<int, kiln::dnnl::Factors> factors;
  dnnl_scratchpad_mode_t scratchpad_mode = dnnl_scratchpad_mode_library;
  dnnl_fpmath_mode_t math_mode = kiln::dnnl::default_math_mode();
  bool math_mode_covers_integers = false, is_deterministic = false;
  dnnl_accumulation_mode_t accumulation_mode = dnnl_accumulation_mode_strict;
  std::map<int, dnnl_rounding_mode_t> rounding;

  kiln::dnnl::Layout dropout_mask;
  dnnl_data_type_t dropout_seed_type = dnnl_data_type_undef;
  bool dropout_has_offset = false, dropout_is_on_host = false;

  float rnn_scale = 1, rnn_shift = 0;
  kiln::dnnl::RnnScales rnn_weights, rnn_projection;
};

// Each operator, straight from its definition, in float64. The names and arguments are those of <kiln/ops.hpp>, so one
// generic lambda serves both to build a graph and to compute what it should give.
#pragma once

#include <map>
#include <string>

#include "array.hpp"

namespace kiln::test {

// Arguments in braces don't bring Kiln's overloads in by themselves.
using kiln::concat;
using kiln::elementwise;

struct ScalarRule {
  enum Types { floats, numbers, bits, anything };

  int arity;
  Types types;
  double ulps;  ///< The f32 error bound, where 0 means correctly rounded.
  double (*function)(double x, double a, double b);
  bool gives_boolean = false;
};
const std::map<std::string, ScalarRule, std::less<>>& scalar_rules();

Array elementwise(std::string_view name, const Arrays& operands);
Array cast(const Array& x, DType dtype);
inline Array operator+(const Array& a, const Array& b) { return elementwise("add", {a, b}); }
inline Array operator-(const Array& a, const Array& b) { return elementwise("sub", {a, b}); }
inline Array operator*(const Array& a, const Array& b) { return elementwise("mul", {a, b}); }
inline Array operator/(const Array& a, const Array& b) { return elementwise("div", {a, b}); }
inline Array pow(const Array& a, const Array& b) { return elementwise("pow", {a, b}); }
inline Array sqrt(const Array& x) { return elementwise("sqrt", {x}); }
inline Array exp(const Array& x) { return elementwise("exp", {x}); }
inline Array erf(const Array& x) { return elementwise("erf", {x}); }
inline Array tanh(const Array& x) { return elementwise("tanh", {x}); }
inline Array relu(const Array& x) { return elementwise("relu", {x}); }
inline Array gelu(const Array& x) { return elementwise("gelu", {x}); }

Array shape_of(const Array& x);
Array reshape(const Array& x, Dims shape, bool zero_keeps_size = false);
Array transpose(const Array& x, Dims order = {});
Array expand(const Array& x, const Dims& shape);
Array squeeze(const Array& x, const Dims& axes);
Array unsqueeze(const Array& x, const Dims& axes);
Array slice(const Array& x, const Dims& axes, const Dims& starts, const Dims& ends, const Dims& steps = {});
Array concat(const Arrays& parts, int axis);
Array pad(const Array& x, const Dims& before, const Dims& after, PadMode mode = PadMode::constant,
          const Array& fill = 0.0);
Array arange(const Array& start, const Array& limit, const Array& step);
Array gather(const Array& x, const Array& indices, int axis = 0);
Array gather_elements(const Array& x, const Array& indices, int axis);
Array gather_nd(const Array& x, const Array& indices, int batch_axes = 0);

Array reduce_sum(const Array& x, const Dims& axes = {}, bool keep_axes = false);
Array reduce_mean(const Array& x, const Dims& axes = {}, bool keep_axes = false);
Array reduce_prod(const Array& x, const Dims& axes = {}, bool keep_axes = false);
Array reduce_max(const Array& x, const Dims& axes = {}, bool keep_axes = false);
Array reduce_min(const Array& x, const Dims& axes = {}, bool keep_axes = false);
Array reduce_variance(const Array& x, const Dims& axes = {}, bool keep_axes = false);
Array argmax(const Array& x, int axis, bool keep_axis = false, bool last = false);
Array argmin(const Array& x, int axis, bool keep_axis = false, bool last = false);
Array cumsum(const Array& x, int axis);

Array softmax(const Array& x, int axis = -1);
Array log_softmax(const Array& x, int axis = -1);
Array layer_norm(const Array& x, const Array& scale = 1.0, const Array& shift = 0.0, double epsilon = 1e-5,
                 int first_axis = -1);
Array rms_norm(const Array& x, const Array& scale = 1.0, double epsilon = 1e-5, int first_axis = -1);
Array group_norm(const Array& x, int64_t groups, const Array& scale = 1.0, const Array& shift = 0.0,
                 double epsilon = 1e-5);
Array instance_norm(const Array& x, const Array& scale = 1.0, const Array& shift = 0.0, double epsilon = 1e-5);
Array batch_norm(const Array& x, const Array& mean, const Array& variance, const Array& scale = 1.0,
                 const Array& shift = 0.0, double epsilon = 1e-5);
struct NormalizedBatch {
  Array output, mean, variance;
};
NormalizedBatch batch_norm_training(const Array& x, const Array& scale = 1.0, const Array& shift = 0.0,
                                    double epsilon = 1e-5);
Array lrn(const Array& x, int64_t size, double alpha = 1e-4, double beta = 0.75, double bias = 1);

Array matmul(const Array& a, const Array& b);
Array conv(const Array& x, const Array& weights, const Array& bias = 0.0, const Window& window = {},
           int64_t groups = 1);
Array conv_transpose(const Array& x, const Array& weights, const Array& bias = 0.0, const Window& window = {},
                     int64_t groups = 1, const Dims& output_padding = {});
Array conv_data_gradient(const Array& dy, const Array& weights, const Array& x, const Window& window, int64_t groups);
Array conv_weights_gradient(const Array& dy, const Array& x, const Dims& kernel, const Window& window, int64_t groups);
Array max_pool(const Array& x, const Dims& kernel, const Window& window = {}, bool ceil_mode = false);
Array average_pool(const Array& x, const Dims& kernel, const Window& window = {}, bool ceil_mode = false,
                   bool count_padding = false);
Array resize(const Array& x, const Dims& shape, const Resampling& resampling = {});
Array rescale(const Array& x, const Array& scales, const Resampling& resampling = {});

struct ArrayAttentionOptions {
  Array mask = 0.0;
  bool causal = false;
  std::optional<double> scale = {};
  std::optional<int64_t> keys_before = {}, keys_after = {};
};
/// With the mask applied, for each of the queries' heads.
Array attention_scores(const Array& q, const Array& k, const ArrayAttentionOptions& options);
Array for_each_query_head(const Array& q, const Array& x);
Array attention(const Array& q, const Array& k, const Array& v, const ArrayAttentionOptions& options = {});

Dims broadcast(Dims a, Dims b);
/// The axes or sizes from `first` up to `last`.
Dims part(const Dims& dims, int first, int last = max_rank);
Dims join(Dims first, const Dims& second);

}  // namespace kiln::test

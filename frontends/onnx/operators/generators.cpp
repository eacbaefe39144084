// Operators that make a tensor from attributes, sizes or indices.
#include <bit>
#include <kiln/training.hpp>
#include <numbers>

#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

Results convert_constant(const Node& node) {
  if (node.has("value_int")) return integer(node.graph(), node.integer("value_int"));
  if (node.has("value_ints")) return integers(node.graph(), node.integers("value_ints"));
  if (node.has("value_float")) return node.graph().scalar(node.number("value_float"));
  if (node.has("value_floats")) return floats(node.graph(), node.numbers("value_floats"));
  for (const std::string_view name : {"sparse_value", "value_string", "value_strings"})
    if (node.has(name)) unsupported("{} is not supported", name);
  return node.tensor("value");
}

Results convert_constant_of_shape(const Node& node) {
  return expand(node.has("value") ? reshape(node.tensor("value"), Dims()) : node.graph().scalar(0), node.sizes(0));
}

Results convert_shape(const Node& node) {
  const Value shape = shape_of(node[0]);
  if (node.integer("start", 0) == 0 && !node.has("end")) return shape;
  return slice(shape, {0}, {node.integer("start", 0)}, {node.integer("end", max_rank)});
}

Results convert_range(const Node& node) {
  const DType dtype = node[0].dtype();
  const auto operand = [&](int input) { return is_float(dtype) ? widen(node.scalar(input)) : node.scalar(input); };
  return cast(arange(operand(0), operand(1), operand(2)), dtype);
}

Results convert_eye_like(const Node& node) {
  const Value x = node.input(0, 2);
  return cast(equal(positions(x, 1) - positions(x, 0), node.integer("k", 0)), node.dtype("dtype", x.dtype()));
}

Results convert_one_hot(const Node& node) {
  const int rank = node[0].rank() + 1;
  const int axis = node.axis(rank, -1);
  const Value depth = cast(node.scalar(1), s64);
  const Value index = unsqueeze(cast(node[0], s64), {axis});
  const Value is_hot = equal(where(less(index, 0), index + depth, index), along(arange(0, depth), axis, rank));
  return where(is_hot, entry_at(node.input(2, 1), 1), entry_at(node[2], 0));
}

/// a0 - a1 cos(t) + a2 cos(2t), as t goes once around the circle.
Value cosine_window(const Node& node, double a0, double a1, double a2) {
  const Value size = cast(node.scalar(0), s64);
  const Value period = cast(node.flag("periodic", true) ? size : size - 1, f64);
  const Value angle = cast(arange(0, size), f64) * (2 * std::numbers::pi) / period;
  return cast(a0 - a1 * cos(angle) + a2 * cos(angle * 2), node.dtype("output_datatype", f32));
}

/// One of a node's two streams of numbers from 0 up to 1. Without a seed, its place in the graph is one.
Value uniform(const Node& node, const Sizes& shape, DType dtype, int stream = 0) {
  const int64_t seed = node.has("seed") ? std::bit_cast<uint32_t>(static_cast<float>(node.number("seed")))
                                        : -integer(node.graph(), 0).node() - 1;
  return random_uniform(integer(node.graph(), 2 * seed + stream), shape, dtype);
}

Results convert_random(const Node& node) {
  const bool is_like = node.type().ends_with("Like");
  const Sizes shape = is_like ? Sizes(shape_of(node[0])) : Sizes(node.integers("shape"));
  const DType dtype = node.dtype("dtype", is_like ? node[0].dtype() : f32);
  if (!is_float(dtype)) invalid("its type is {}; expected a float type", name_of(dtype));
  if (node.type().starts_with("RandomUniform"))
    return uniform(node, shape, dtype) * (node.number("high", 1) - node.number("low", 0)) + node.number("low", 0);
  // The Box-Muller transform.
  const DType wide = dtype == f64 ? f64 : f32;
  const Value radius = sqrt(log(1 - uniform(node, shape, wide)) * -2);
  const Value normal = radius * cos(uniform(node, shape, wide, 1) * (2 * std::numbers::pi));
  return cast(normal * node.number("scale", 1) + node.number("mean", 0), dtype);
}

Results convert_bernoulli(const Node& node) {
  const Value chance = widen(node[0]);
  return cast(less(uniform(node, shape_of(chance), chance.dtype()), chance), node.dtype("dtype", node[0].dtype()));
}

/// With Gumbel noise added, each class is the largest as often as its probability says.
Results convert_multinomial(const Node& node) {
  const Value logits = unsqueeze(widen(node.input(0, 2)), {1});
  std::vector<Value> sizes = sizes_of(logits);
  sizes[1] = integer(node.graph(), node.positive("sample_size", 1));
  const Value noise = -log(-log(uniform(node, list_of(node.graph(), sizes), logits.dtype())));
  return cast(argmax(logits + noise, 2), node.dtype("dtype", s32));
}

}  // namespace

Converters generator_converters() {
  return {
      {"Bernoulli", convert_bernoulli},
      {"BlackmanWindow", [](const Node& node) -> Results { return cosine_window(node, 0.42, 0.5, 0.08); }},
      {"Constant", convert_constant},
      {"ConstantOfShape", convert_constant_of_shape},
      {"EyeLike", convert_eye_like},
      {"HammingWindow", [](const Node& node) -> Results { return cosine_window(node, 25.0 / 46, 21.0 / 46, 0); }},
      {"HannWindow", [](const Node& node) -> Results { return cosine_window(node, 0.5, 0.5, 0); }},
      {"Multinomial", convert_multinomial},
      {"OneHot", convert_one_hot},
      {"RandomNormal", convert_random},
      {"RandomNormalLike", convert_random},
      {"RandomUniform", convert_random},
      {"RandomUniformLike", convert_random},
      {"Range", convert_range},
      {"Shape", convert_shape},
      {"Size", [](const Node& node) -> Results { return product(node.graph(), sizes_of(node[0])); }},
  };
}

}  // namespace kiln::onnx

#include "graph/describe.hpp"

namespace kiln::graph {
namespace {

std::string sizes(const Dims& dims) {
  std::string list;
  for (int64_t size : dims) list += (list.empty() ? "" : "x") + std::to_string(size);
  return list;
}

std::string window_of(const ops::Geometry& geometry) {
  return text("kernel {} stride {}", sizes(geometry.kernel), sizes(geometry.strides));
}

}  // namespace

StepInfo describe(const ops::Step& step, const ops::Network& network) {
  StepInfo info{.problem = sizes(step.extents)};
  int64_t flops_each = 0;
  if (step.as<ops::Loops>()) {
    info.nest = step.reduced() ? "reduce" : "map";
    if (step.reduced()) info.problem += " over " + sizes(without(step.extents, ~step.reduced()));
    flops_each = step.formula.cost();
  } else if (step.as<ops::Matmul>() || step.as<ops::GroupedMatmul>()) {
    info.nest = "contract";
    info.problem += text(" depth {}", step.sources[0].shape.back());
    flops_each = 2 * step.sources[0].shape.back();
  } else if (const auto* conv = step.as<ops::Convolution>()) {
    info.nest = conv->groups > 1 && step.sources[1].shape[1] <= 8 && step.sources[0].shape[1] == step.extents[1]
                    ? "window"
                    : "contract";
    info.problem += text(" from {} {}", step.sources[0].shape[1], window_of(conv->geometry));
    if (conv->groups > 1) info.problem += text(" groups {}", conv->groups);
    flops_each = 2 * step.sources[1].shape[1] * element_count(conv->geometry.kernel);
  } else if (const auto* weights = step.as<ops::ConvolutionWeights>()) {
    const Dims pixels = without(step.sources[0].shape, 2U);
    info.nest = "contract";
    info.problem += text(" over {} {}", sizes(pixels), window_of(weights->geometry));
    if (weights->groups > 1) info.problem += text(" groups {}", weights->groups);
    // A target may have cut the pixels into parts, along a new first axis.
    flops_each = 2 * element_count(pixels) / (step.extents.size() > pixels.size() + 1 ? step.extents[0] : 1);
  } else if (const auto* pool = step.as<ops::Pooling>()) {
    info.nest = "window";
    info.problem += " " + window_of(pool->geometry);
    flops_each = element_count(pool->geometry.kernel);
  } else if (const auto* gradient = step.as<ops::AttentionGradient>(); gradient || step.as<ops::Attention>()) {
    const ops::Attention& attention = gradient ? gradient->forward : *step.as<ops::Attention>();
    const Dims& k = step.sources[1].shape;
    const int64_t keys = k[k.size() - 2], width = step.extents.back();
    info.nest = "attention";
    info.problem += text(" keys {}x{}{}{}{}", keys, k.back(), attention.causal ? " causal" : "",
                         attention.is_windowed() ? " windowed" : "", attention.cached ? " cached" : "");
    const int64_t seen = std::min(attention.causal ? ceil_div(keys, 2) : keys, attention.keys_seen({0, 1}).size());
    flops_each = 2 * seen * (gradient ? 3 * k.back() + 2 * width : k.back() + width) / width;
  } else if (const auto* repeat = step.as<ops::Repeat>()) {
    info.nest = "repeat";
    info.problem = text("{} turns of {} steps", step.extents[0], repeat->body->steps.size());
    for (const ops::Step& inner : repeat->body->steps)
      flops_each += static_cast<int64_t>(describe(inner, *repeat->network).flops);
  } else if (step.as<ops::Scatter>()) {
    info.nest = "scatter";
    info.problem += " from " + sizes(step.sources[2].shape);
  } else {
    info.nest = step.as<ops::Scan>() ? "scan" : step.as<ops::Append>() ? "append" : "check";
  }
  info.flops = static_cast<double>(flops_each) * static_cast<double>(element_count(step.extents));

  int64_t bytes = 0;
  for (const ops::Source& source : step.sources) {
    // Packed weights have strides only along a batch, and Winograd's stand in for the plain ones.
    if (step.as<ops::Convolution>() && step.sources.size() > 2 && &source == &step.sources[1]) continue;
    const int batch = step.as<ops::Matmul>() ? source.shape.size() - 2 : 0;
    bytes += source.packed ? distinct_bytes(source, subrange(source.shape, 0, batch)) *
                                 element_count(subrange(source.shape, batch, source.shape.size()))
                           : distinct_bytes(source, source.shape);
  }
  for (const auto* operands : {&step.inputs, &step.outputs})
    for (const ops::Access& access : *operands) bytes += distinct_bytes(access, step.extents);
  info.bytes = static_cast<double>(bytes);
  if (const auto* repeat = step.as<ops::Repeat>())
    for (info.bytes = 0; const ops::Step& inner : repeat->body->steps)
      info.bytes += describe(inner, *repeat->network).bytes * static_cast<double>(step.extents[0]);

  for (int id : step.nodes) {
    const ops::Node& node = network.nodes[id];
    if (info.label.empty()) info.label = node.label;
    // Views cost nothing, and another product's node is here only for its bias.
    const bool is_minor = (node.op->copies(0) && node.op->role(0) == ops::Role::fused) ||
                          (node.inputs.size() > 1 && node.op->role(1) == ops::Role::weights);
    if (info.operators.empty() || !is_minor)
      info.operators += (info.operators.empty() ? "" : "+") + std::string(node.op->name());
  }
  if (step.as<ops::Loops>() && step.formula.cost() == 0)
    info.operators = info.operators.empty() ? "copy" : "copy for " + info.operators;
  return info;
}

}  // namespace kiln::graph

// A problem in Kiln, through its public C++ API.
#include <kiln/kiln.hpp>
#include <stdexcept>

#include "bench.hpp"

namespace bench {
namespace {

using Values = std::map<std::string, kiln::Value>;

kiln::View view_of(const Array& array) { return kiln::view(array.data, array.shape, array.strides); }

/// The operator's results: the output, then any statistics.
std::vector<kiln::Value> apply(const Problem& problem, Values& in) {
  const std::string& op = problem.op;
  const auto get = [&](const char* name) { return kiln::Dims(problem.parameters.at(name)); };
  const auto window = [&] { return kiln::Window{get("s"), get("d"), get("p"), get("p")}; };
  const kiln::Value x = in["x"], dy = in["dy"];
  const kiln::AttentionOptions masks = {in["mask"], problem.flags.contains("causal")};
  if (problem.flags.contains("by_w")) return {kiln::conv_weights_gradient(dy, x, get("k"), window(), get("groups")[0])};
  if (dy && op == "conv")
    return {kiln::conv_data_gradient(dy, in["w"], expand(dy.graph().scalar(0, kiln::f32), get("x")), window(),
                                     get("groups")[0])};
  if (dy && op == "attention") {
    const auto [q, k, v] = kiln::attention_gradients(x, in["k"], in["v"], in["output"], in["log_sum_exp"], dy, masks);
    return {q, k, v};
  }
  if (dy) {
    const kiln::Value inverse = kiln::rsqrt(in["variance"] + 1e-5);
    const auto [dx, scale, shift, residual] = op == "layer_norm"
                                                  ? kiln::layer_norm_backward(dy, x, in["mean"], inverse, in["scale"])
                                                  : kiln::batch_norm_backward(dy, x, in["mean"], inverse, in["scale"]);
    return {dx, scale, shift};
  }
  if (op == "map") return {x};
  if (op == "conv") return {kiln::conv(x, in["w"], in["bias"], window(), get("groups")[0])};
  if (op == "conv_transpose") return {kiln::conv_transpose(x, in["w"], in["bias"], window())};
  if (op == "matmul") return {in["bias"] ? kiln::matmul(x, in["w"]) + in["bias"] : kiln::matmul(x, in["w"])};
  if (op == "attention") return {kiln::attention(x, in["k"], in["v"], masks)};
  if (op == "softmax") return {kiln::softmax(x, static_cast<int>(get("axis")[0]))};
  if (op == "layer_norm") return {kiln::layer_norm(x, in["scale"], in["shift"])};
  if (op == "rms_norm") return {kiln::rms_norm(x, in["scale"])};
  if (op == "group_norm") return {kiln::group_norm(x, get("groups")[0], in["scale"], in["shift"])};
  if (op == "batch_norm") {
    const auto [y, mean, variance] = kiln::batch_norm_training(x, in["scale"], in["shift"]);
    return {y, mean, variance};
  }
  if (op == "transpose") return {kiln::transpose(x, get("order"))};
  if (op == "max_pool") return {kiln::max_pool(x, get("k"), window())};
  if (op == "average_pool") return {kiln::average_pool(x, get("k"), window(), false, true)};
  if (op == "sum") return {kiln::reduce_sum(x, get("axes"), true)};
  if (op == "mean") return {kiln::reduce_mean(x, get("axes"), true)};
  if (op == "resize") {
    using Mode = kiln::Resampling::Mode;
    const Mode mode = problem.flags.contains("linear") ? Mode::linear : Mode::nearest;
    return {kiln::resize(x, problem.copies[0].at("y").shape, {mode})};
  }
  throw std::invalid_argument("unknown operator " + op);
}

kiln::Program compile(const Problem& problem, const Operands& operands) {
  kiln::Graph graph;
  Values in;
  for (const auto& [name, array] : operands)
    if (name != "y")
      in[name] =
          problem.constants.contains(name) ? graph.constant(view_of(array)) : graph.input(name, kiln::f32, array.shape);
  std::vector<kiln::Value> results = apply(problem, in);
  for (const std::string& name : problem.epilogue)
    results[0] = name == "add" || name == "mul" ? kiln::elementwise(name, {results[0], in["other"]})
                                                : kiln::elementwise(name, {results[0]});
  for (const kiln::Value& result : results) graph.output(result);
  return kiln::compile(std::move(graph), kiln::Device::cpu(), {.threads = problem.threads});
}

std::string describe(const std::vector<kiln::StepInfo>& steps) {
  std::string text;
  for (const kiln::StepInfo& step : steps) text += (text.empty() ? "" : "; ") + step.nest + " " + step.plan;
  return text;
}

}  // namespace

Runner prepare_kiln(const Problem& problem) {
  Runner runner;
  std::map<const float*, kiln::Program> programs;  // One for each copy of the weights.
  for (const Operands& copy : problem.copies) {
    const float* weights = problem.constants.contains("w") ? copy.at("w").data : nullptr;
    if (!programs.contains(weights)) programs.emplace(weights, compile(problem, copy));
    const kiln::Program& program = programs.at(weights);
    std::vector<kiln::View> inputs, outputs = {view_of(copy.at("y"))};
    std::vector<kiln::Tensor> statistics;
    for (const kiln::Port& port : program.inputs()) inputs.push_back(view_of(copy.at(port.name)));
    for (const kiln::Port& port : std::span(program.outputs()).subspan(1))
      outputs.push_back(statistics.emplace_back(port.dtype, port.shape));
    runner.calls.emplace_back([program, inputs, outputs, statistics] { program.run(inputs, outputs); });
    // A profile, unlike `explain`, is planned for the outputs' real strides.
    runner.kernel = [program, inputs, outputs] {
      std::vector<kiln::StepInfo> steps;
      program.run(inputs, outputs, {.profile = &steps});
      return describe(steps);
    };
  }
  return runner;
}

}  // namespace bench

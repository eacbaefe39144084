// kiln bench.
#include <algorithm>
#include <cstdio>

#include "commands.hpp"
#include "descriptor.hpp"
#include "tensors.hpp"
#include "text.hpp"

namespace kiln::cli {
namespace {

Dims joined(Dims front, const Dims& back) {
  for (const int64_t size : back) front.push_back(size);
  return front;
}

DType type_of(const BenchCommand& command) { return command.type == "f16" ? f16 : command.type == "bf16" ? bf16 : f32; }

Tensor random_tensor(const Dims& shape, const BenchCommand& command, std::mt19937& random) {
  return convert(random_floats(shape, random), type_of(command));
}

/// The same memory, with axis 1 as the contiguous one.
View channels_last(View dense) {
  Dims stored = dense.shape;
  std::rotate(stored.begin() + 1, stored.begin() + 2, stored.end());
  dense.strides = row_major_strides(stored);
  std::rotate(dense.strides.begin() + 1, dense.strides.end() - 1, dense.strides.end());
  return dense;
}

/// Turns the window's negative padding into a slice of x.
Value crop(Value x, Window& window) {
  for (int axis = 0; axis < window.strides.size(); ++axis) {
    int64_t& before = window.pad_before[axis];
    int64_t& after = window.pad_after[axis];
    if (before >= 0 && after >= 0) continue;
    x = slice(x, {axis + 2}, {std::max<int64_t>(-before, 0)}, {after < 0 ? after : INT64_MAX});
    before = std::max<int64_t>(before, 0);
    after = std::max<int64_t>(after, 0);
  }
  return x;
}

Value build(Graph& graph, WindowProblem problem, const BenchCommand& command, std::mt19937& random) {
  const auto weights = [&](int64_t whole, int64_t grouped) {
    return graph.constant(random_tensor(joined({whole, grouped / problem.groups}, problem.kernel), command, random));
  };
  const int64_t batch = command.batch > 0 ? command.batch : problem.batch;
  Value x = graph.input("x", type_of(command), joined({batch, problem.input_channels}, problem.input));
  if (command.deconvolution)
    return conv_transpose(x, weights(problem.input_channels, problem.output_channels), {}, problem.window,
                          problem.groups);
  x = crop(x, problem.window);
  if (problem.output_channels > 0)
    return conv(x, weights(problem.output_channels, problem.input_channels), {}, problem.window, problem.groups);
  if (command.pooling == "max") return max_pool(x, problem.kernel, problem.window);
  return average_pool(x, problem.kernel, problem.window, false, command.pooling == "avg_p");
}

Value build(Graph& graph, const MatmulProblem& problem, const BenchCommand& command, std::mt19937& random) {
  return matmul(graph.input("x", type_of(command), problem.left),
                graph.constant(random_tensor(problem.right, command, random)));
}

void time_problem(std::string_view descriptor, const BenchCommand& command) {
  const auto problem = parse_descriptor(descriptor, command.deconvolution);
  std::mt19937 random;
  Graph graph;
  graph.output(std::visit([&](const auto& kind) { return build(graph, kind, command, random); }, problem));
  const Program program = compile(std::move(graph), Device::parse(command.target.device), command.target.options);

  const Tensor x = Tensor::copy_of(random_tensor(program.inputs()[0].shape, command, random), program.device());
  const Tensor y(x.dtype(), program.outputs()[0].shape, program.device());
  const bool is_channels_last = std::holds_alternative<WindowProblem>(problem) && command.layout == "nhwc";
  const View inputs[] = {is_channels_last ? channels_last(x) : x.view()};
  const View outputs[] = {is_channels_last ? channels_last(y) : y.view()};
  std::vector<StepInfo> steps;
  program.run(inputs, outputs, {.profile = &steps});
  const Timing timing = measure([&] { program.run(inputs, outputs); }, command.repetition, program.device());

  double flops = 0;
  for (const StepInfo& step : steps) flops += step.flops;
  const auto bytes = static_cast<double>((x.size() + y.size()) * size_of(x.dtype()));
  fmt::print("{}\n  {} -> {}: {}, {:.1f} GFLOP/s, {:.1f} GB/s in and out\n", printable(descriptor),
             to_string(x.shape()), to_string(y.shape()), duration(timing.median), flops / timing.median / 1e9,
             bytes / timing.median / 1e9);
  for (const StepInfo& step : steps) fmt::print("  {} {}: {}\n", step.nest, step.operators, step.plan);
}

}  // namespace

bool bench(const BenchCommand& command) {
  bool all_ran = true;
  synchronize(Device::parse(command.target.device));  // A missing device is reported once.
  // One bad line doesn't cost the rest of a long file.
  const auto attempt = [&](std::string_view descriptor, std::string_view place) {
    try {
      time_problem(descriptor, command);
    } catch (const Error& error) {
      fmt::print(stderr, "kiln: {}{:?}: {}\n", place, descriptor, error.what());
      all_ran = false;
    }
  };
  for (const std::string& argument : command.problems) {
    std::error_code ignored;
    const bool names_file = argument.substr(0, argument.find('"')).find_first_of("./") != std::string::npos;
    if (!std::filesystem::exists(argument, ignored) && !names_file) {
      attempt(argument, "");
      continue;
    }
    const std::string text = read_file(argument);
    constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
    if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) fail("{:?} is UTF-16; expected UTF-8", argument);
    const size_t start = text.starts_with(byte_order_mark) ? byte_order_mark.size() : 0;
    int number = 0;
    int count = 0;
    for (const std::string_view line : split(std::string_view(text).substr(start), "\n")) {
      ++number;
      for (const std::string_view word : split(line.substr(0, line.find('#')), " \t\r")) {
        if (word.empty()) continue;
        attempt(word, fmt::format("{}:{}: ", printable(argument), number));
        ++count;
      }
    }
    if (count == 0) fail("{:?} holds no problems", argument);
  }
  return all_ran;
}

}  // namespace kiln::cli

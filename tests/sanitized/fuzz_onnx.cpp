// Loads a model, plans it and, if that is little work, runs it.
#include <algorithm>
#include <kiln/onnx.hpp>

#include "fuzzer.hpp"

void consume(std::string_view bytes) {
  using namespace kiln;
  const auto model = onnx::Model::parse(std::as_bytes(std::span(bytes)), Device::cpu(), {.threads = 1});
  std::vector<Tensor> tensors;
  for (const onnx::ModelPort& port : model.inputs()) {
    Dims shape = port.shape;
    std::ranges::replace(shape, dynamic, 3);
    if (element_count(shape) > 10000) return;
    const Tensor& tensor = tensors.emplace_back(port.dtype, shape);
    std::fill_n(static_cast<char*>(tensor.data()), tensor.size() * size_of(port.dtype), 0);
    if (port.dtype == s64) std::fill_n(tensor.data<int64_t>(), tensor.size(), 1);
  }
  const std::vector<View> inputs(tensors.begin(), tensors.end());
  const Program program = model.program(inputs);
  if (bytes.find("Loop") != std::string_view::npos) return;  // It may go on for ever.
  const auto is_long = [](const StepInfo& step) { return step.flops > 1e7 || step.bytes > 1e7; };
  if (std::ranges::none_of(program.explain(inputs), is_long)) program.run(inputs);
}

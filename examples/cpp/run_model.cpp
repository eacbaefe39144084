// Runs an ONNX model of one f32 input on ones, and prints the start of its first output: run_model MODEL.onnx
#include <algorithm>
#include <iostream>
#include <kiln/onnx.hpp>

int main(int argc, char** argv) try {
  const auto model = kiln::onnx::Model::load(argc > 1 ? argv[1] : "model.onnx");
  kiln::Dims shape = model.inputs().at(0).shape;
  std::ranges::replace(shape, kiln::dynamic, 1);
  const std::vector<float> ones(kiln::element_count(shape), 1);

  const kiln::Tensor output = model.run({kiln::view(ones.data(), shape)})[0];
  for (int64_t i = 0; i < std::min<int64_t>(output.size(), 10); ++i) std::cout << output.data<float>()[i] << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

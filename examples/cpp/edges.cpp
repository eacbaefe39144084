// Finds the edges in an RGB image whose bytes are interleaved, as a decoder leaves them. The conversion to floats,
// the convolution and the threshold are one program, and it reads the image where it lies.
#include <cstdint>
#include <iostream>
#include <kiln/kiln.hpp>
#include <vector>

namespace {

kiln::Program edge_detector() {
  std::vector<float> laplacians;
  for (int channel = 0; channel < 3; ++channel) laplacians.insert(laplacians.end(), {0, -1, 0, -1, 4, -1, 0, -1, 0});

  kiln::Graph g;
  const auto image = g.input("image", kiln::u8, {1, 3, kiln::dynamic, kiln::dynamic});
  const auto weights = g.constant(kiln::view(laplacians.data(), {1, 3, 3, 3}));
  const auto response =
      kiln::conv(kiln::cast(image, kiln::f32) / 255, weights, {}, {.pad_before = {1, 1}, .pad_after = {1, 1}});
  g.output(kiln::greater(response, 0.5), "edges");
  return kiln::compile(g);
}

}  // namespace

int main() try {
  constexpr int64_t height = 6, width = 10;
  std::vector<uint8_t> pixels(height * width * 3);
  for (int64_t y = 1; y < height - 1; ++y)  // A white rectangle.
    for (int64_t i = 2 * 3; i < (width - 2) * 3; ++i) pixels[y * width * 3 + i] = 255;

  // Axes are always N, C, H, W; the strides say that channels come last in memory.
  const kiln::View image = kiln::view(pixels.data(), {1, 3, height, width}, {0, 1, width * 3, 3});
  const kiln::Tensor edges = edge_detector().run({image})[0];

  for (int64_t i = 0; i < edges.size(); ++i)
    std::cout << (edges.data<bool>()[i] ? '#' : '.') << (i % width == width - 1 ? "\n" : "");
} catch (const kiln::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// Problems, as the descriptors of oneDNN's benchdnn state them.
#pragma once

#include <kiln/ops.hpp>
#include <string_view>
#include <variant>

namespace kiln::cli {

struct MatmulProblem {
  Dims left, right;
};

/// A convolution, a deconvolution or, with no output channels, a pooling.
struct WindowProblem {
  int64_t groups = 1, batch = 2, input_channels = 0, output_channels = 0;
  Dims input, kernel;
  /// Padding is negative where the output's size leaves a part of the input unread.
  Window window;
};

std::variant<MatmulProblem, WindowProblem> parse_descriptor(std::string_view text, bool deconvolution);

}  // namespace kiln::cli

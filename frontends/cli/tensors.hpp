// Tensors that the command makes up, converts and compares.
#pragma once

#include <kiln/tensor.hpp>
#include <random>
#include <string>

namespace kiln::cli {

/// A row-major copy in another type.
Tensor convert(const View& source, DType dtype);
/// A .npy file holds codes as u8, one in each byte. Any other tensor, or for any other type, it stays as it is.
Tensor as_codes(const Tensor& bytes, DType dtype);
/// f32 elements, uniform from -1 to 1.
Tensor random_floats(const Dims& shape, std::mt19937& random);

struct Comparison {
  bool agrees;
  std::string summary;
};
/// Floats agree within `tolerance` in relative L2, with NaN and infinities in the same places. Others must be equal.
Comparison compare(const Tensor& actual, const Tensor& expected, double tolerance);

}  // namespace kiln::cli

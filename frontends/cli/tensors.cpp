#include "tensors.hpp"

#include <algorithm>
#include <cmath>
#include <kiln/kiln.hpp>

#include "text.hpp"

namespace kiln::cli {

Tensor convert(const View& source, DType dtype) {
  Graph graph;
  graph.output(cast(graph.input("source", source.dtype, source.shape), dtype));
  return compile(graph).run({source})[0];
}

Tensor as_codes(const Tensor& bytes, DType dtype) {
  View view = bytes;
  if (view.dtype == u8 && is_code(dtype)) view.dtype = dtype;
  return {view, bytes.owner()};
}

Tensor random_floats(const Dims& shape, std::mt19937& random) {
  Tensor tensor(f32, shape);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::generate_n(tensor.data<float>(), tensor.size(), [&] { return uniform(random); });
  return tensor;
}

namespace {

Comparison compare_integers(const Tensor& actual, const Tensor& expected) {
  const int64_t count = actual.size();
  int64_t different = 0;
  for (int64_t i = 0; i < count; ++i) different += actual.data<int64_t>()[i] != expected.data<int64_t>()[i];
  return {different == 0, fmt::format("{} of {} elements differ", different, count)};
}

Comparison compare_floats(const Tensor& actual, const Tensor& expected, double tolerance) {
  const int64_t count = actual.size();
  long double squared_error = 0;
  long double squared_norm = 0;
  for (int64_t i = 0; i < count; ++i) {
    const long double a = actual.data<double>()[i];
    const long double b = expected.data<double>()[i];
    if (std::isfinite(a) && std::isfinite(b)) {
      squared_error += (a - b) * (a - b);
      squared_norm += b * b;
    } else if (a != b && !(std::isnan(a) && std::isnan(b))) {
      return {false, fmt::format("element {} is {}; expected {}", i, static_cast<double>(a), static_cast<double>(b))};
    }
  }
  const double error = squared_error == 0 ? 0 : static_cast<double>(std::sqrt(squared_error / squared_norm));
  return {error <= tolerance, fmt::format("relative L2 error {:.2e}, tolerance {:g}", error, tolerance)};
}

}  // namespace

Comparison compare(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.shape() != expected.shape())
    return {false, fmt::format("its shape is {}; expected {}", to_string(actual.shape()), to_string(expected.shape()))};
  if (is_code(actual.dtype()))
    return compare_floats(convert(actual, f64), convert(as_codes(expected, actual.dtype()), f64), tolerance);
  if (!is_float(actual.dtype()) && !is_float(expected.dtype()))
    return compare_integers(convert(actual, s64), convert(expected, s64));
  return compare_floats(convert(actual, f64), convert(expected, f64), tolerance);
}

}  // namespace kiln::cli

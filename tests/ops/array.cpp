#include "array.hpp"

#include <cmath>

namespace kiln::test {
namespace {

struct FloatFormat {
  int fraction_bits, highest_exponent;
};

FloatFormat format_of(DType type) {
  if (type == f64) return {52, 1023};
  return type == f16 ? FloatFormat{10, 15} : FloatFormat{type == f32 ? 23 : 7, 127};
}

}  // namespace

double ulp(DType type, double value) {
  const auto [fraction_bits, highest] = format_of(type);
  return std::ldexp(1, std::clamp(std::ilogb(value), 1 - highest, highest) - fraction_bits);
}

double round_to(DType type, double value) {
  if (type == boolean) return value != 0;
  if (type == f64) return value;
  if (type == f32) return static_cast<float>(value);
  if (is_float(type)) {
    const double step = ulp(type, value), rounded = std::nearbyint(value / step) * step;
    return std::abs(rounded) >= std::ldexp(2, format_of(type).highest_exponent) ? rounded * inf : rounded;
  }
  // A float64 can't hold the highest s64, so 2^63 stands for it.
  if (type == s64) return std::trunc(value) + 0.0;
  const double range = std::ldexp(1, 8 * size_of(type)), lowest = type == u8 || type == u16 ? 0 : -range / 2;
  return std::trunc(value) - range * std::floor((std::trunc(value) - lowest) / range) + 0.0;
}

Array::Array(DType dtype, const Dims& shape, const std::vector<double>& pattern)
    : dtype(dtype), shape(shape), values(element_count(shape)) {
  for (size_t i = 0; i < values.size(); ++i) values[i] = round_to(dtype, pattern[i % pattern.size()]);
}

Array Array::generate(DType dtype, const Dims& shape, const std::function<double(const Dims&)>& element) {
  Array array;
  array.dtype = dtype;
  array.shape = shape;
  for_each_index(shape, [&](const Dims& index) {
    array.values.push_back(is_float(dtype) ? element(index) : round_to(dtype, element(index)));
  });
  return array;
}

int64_t Array::offset(const Dims& index) const {
  int64_t offset = 0;
  for (int axis = 0; axis < rank(); ++axis)
    if (shape[axis] != 1) offset = offset * shape[axis] + index[index.size() - rank() + axis];
  return offset;
}

Dims Random::shape(int rank, int64_t elements, bool may_be_empty) {
  Dims shape = Dims::filled(rank, 1);
  int axes_left = rank;
  for (int64_t axis : permutation(rank)) {
    const auto share = static_cast<int64_t>(2 * std::pow(elements, 1.0 / axes_left--));
    shape[axis] = size(std::clamp<int64_t>(share, 1, elements));
    elements /= shape[axis];
  }
  if (may_be_empty && rank > 0 && one_in(20)) shape[between(0, rank - 1)] = 0;
  return shape;
}

Dims Random::broadcastable_to(Dims shape) {
  if (one_in(2)) return shape;
  for (int64_t& size : shape)
    if (one_in(2)) size = 1;
  return {shape.begin() + (one_in(2) ? 0 : between(0, shape.size())), shape.end()};
}

Dims Random::permutation(int rank) {
  Dims order;
  for (int axis = 0; axis < rank; ++axis) order.insert(between(0, axis), axis);
  return order;
}

Array Random::array(DType type, const Dims& shape) {
  const double limit = is_float(type) ? 1 : 100;
  return array(type, shape, -limit, limit);
}

Array Random::array(DType type, const Dims& shape, double low, double high) {
  Dims distinct = shape;
  if (!shape.empty() && one_in(10)) distinct[between(0, shape.size() - 1)] = 1;
  Array drawn(type, distinct, {0});
  for (double& value : drawn.values)
    value = type == boolean
                ? one_in(2)
                : round_to(type, is_float(type) ? uniform(low, high) : between(std::llround(low), std::llround(high)));
  return Array::generate(type, shape, [&](const Dims& index) { return drawn[index]; });
}

Array Random::sprinkle(Array array, const std::vector<double>& values) {
  for (int left = between(1, 4); left > 0 && !array.values.empty(); --left) {
    const double value = round_to(array.dtype, pick(values));
    array.values[between(0, std::ssize(array.values) - 1)] = value;
  }
  return array;
}

}  // namespace kiln::test

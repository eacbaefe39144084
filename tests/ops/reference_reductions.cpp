#include <cmath>
#include <numeric>

#include "reference.hpp"

namespace kiln::test {
namespace {

using Group = std::vector<double>;

/// Collects the elements behind each result, in order, and then sums them up with `summary`.
Array summarize(const Array& x, const Dims& axes, bool keep_axes, DType type,
                const std::function<double(const Group&)>& summary) {
  Dims reduced = axes, shape = x.shape;
  while (axes.empty() && reduced.size() < x.rank()) reduced.push_back(reduced.size());
  for (int64_t axis : reduced) shape[(axis + x.rank()) % x.rank()] = 1;
  const Array kept(type, shape, {0});
  std::vector<Group> groups(kept.values.size());
  for_each_index(x.shape, [&](const Dims& index) { groups[kept.offset(index)].push_back(x[index]); });
  const Array result =
      Array::generate(type, shape, [&](const Dims& index) { return summary(groups[kept.offset(index)]); });
  return keep_axes ? result : squeeze(result, reduced);
}

double sum_of(const Group& group) { return static_cast<double>(std::accumulate(group.begin(), group.end(), 0.0L)); }
double mean_of(const Group& group) { return sum_of(group) / static_cast<double>(group.size()); }

/// The place of the largest element for a direction of 1, and of the smallest for -1.
size_t extreme_of(const Group& group, double direction, bool last) {
  size_t best = 0;
  for (size_t i = 1; i < group.size(); ++i) {
    const double a = group[i] * direction, b = group[best] * direction;
    if (std::isnan(b) ? last && std::isnan(a) : std::isnan(a) || a > b || (last && a == b)) best = i;
  }
  return best;
}

double far_end(DType type, bool highest) {
  if (is_float(type)) return highest ? inf : -inf;
  const double half = std::ldexp(1, 8 * size_of(type) - 1);
  if (type == boolean || type == u8 || type == u16) return highest ? 2 * half - 1 : 0;
  return highest ? half - 1 : -half;
}

Dims axes_from(int first, int rank) {
  Dims axes;
  for (int axis = first < 0 ? first + rank : first; axis < rank; ++axis) axes.push_back(axis);
  return axes;
}

Array for_channels(const Array& values, const Array& x) {
  return reshape(values, join({-1}, Dims::filled(x.rank() - 2, 1)));
}

}  // namespace

Array reduce_sum(const Array& x, const Dims& axes, bool keep_axes) {
  return summarize(x, axes, keep_axes, x.dtype, sum_of);
}
Array reduce_mean(const Array& x, const Dims& axes, bool keep_axes) {
  return summarize(x, axes, keep_axes, x.dtype, mean_of);
}

Array reduce_prod(const Array& x, const Dims& axes, bool keep_axes) {
  return summarize(x, axes, keep_axes, x.dtype, [](const Group& group) {
    return std::accumulate(group.begin(), group.end(), 1.0, std::multiplies{});
  });
}

Array reduce_max(const Array& x, const Dims& axes, bool keep_axes) {
  return summarize(x, axes, keep_axes, x.dtype, [&](const Group& group) {
    return group.empty() ? far_end(x.dtype, false) : group[extreme_of(group, 1, false)];
  });
}

Array reduce_min(const Array& x, const Dims& axes, bool keep_axes) {
  return summarize(x, axes, keep_axes, x.dtype, [&](const Group& group) {
    return group.empty() ? far_end(x.dtype, true) : group[extreme_of(group, -1, false)];
  });
}

Array reduce_variance(const Array& x, const Dims& axes, bool keep_axes) {
  const Array distance = x - reduce_mean(x, axes, true);
  return reduce_mean(distance * distance, axes, keep_axes);
}

Array argmax(const Array& x, int axis, bool keep_axis, bool last) {
  return summarize(x, {axis}, keep_axis, s64,
                   [&](const Group& group) { return static_cast<double>(extreme_of(group, 1, last)); });
}

Array argmin(const Array& x, int axis, bool keep_axis, bool last) {
  return summarize(x, {axis}, keep_axis, s64,
                   [&](const Group& group) { return static_cast<double>(extreme_of(group, -1, last)); });
}

Array cumsum(const Array& x, int axis) {
  Array totals = reduce_sum(x, {axis}, true);
  std::ranges::fill(totals.values, 0);
  return Array::generate(x.dtype, x.shape,
                         [&](const Dims& index) { return totals.values[totals.offset(index)] += x[index]; });
}

Array softmax(const Array& x, int axis) { return exp(log_softmax(x, axis)); }

Array log_softmax(const Array& x, int axis) {
  const Array shifted = x - reduce_max(x, {axis}, true);
  return shifted - elementwise("log", {reduce_sum(exp(shifted), {axis}, true)});
}

Array layer_norm(const Array& x, const Array& scale, const Array& shift, double epsilon, int first_axis) {
  return rms_norm(x - reduce_mean(x, axes_from(first_axis, x.rank()), true), scale, epsilon, first_axis) + shift;
}

Array rms_norm(const Array& x, const Array& scale, double epsilon, int first_axis) {
  return x / sqrt(reduce_mean(x * x, axes_from(first_axis, x.rank()), true) + epsilon) * scale;
}

Array group_norm(const Array& x, int64_t groups, const Array& scale, const Array& shift, double epsilon) {
  const Array grouped = reshape(x, {x.shape[0], groups, element_count(part(x.shape, 1)) / groups});
  return reshape(layer_norm(grouped, 1.0, 0.0, epsilon), x.shape) * for_channels(scale, x) + for_channels(shift, x);
}

Array instance_norm(const Array& x, const Array& scale, const Array& shift, double epsilon) {
  return group_norm(x, x.shape[1], scale, shift, epsilon);
}

Array batch_norm(const Array& x, const Array& mean, const Array& variance, const Array& scale, const Array& shift,
                 double epsilon) {
  return (x - for_channels(mean, x)) / sqrt(for_channels(variance, x) + epsilon) * for_channels(scale, x) +
         for_channels(shift, x);
}

NormalizedBatch batch_norm_training(const Array& x, const Array& scale, const Array& shift, double epsilon) {
  const Dims axes = join({0}, axes_from(2, x.rank()));
  Array mean = reduce_mean(x, axes), variance = reduce_variance(x, axes);
  const Array output = batch_norm(x, mean, variance, scale, shift, epsilon);
  if (x.dtype != f64) mean.dtype = variance.dtype = f32;
  return {output, mean, variance};
}

Array lrn(const Array& x, int64_t size, double alpha, double beta, double bias) {
  return Array::generate(x.dtype, x.shape, [&](const Dims& index) {
    double squares = 0;
    Dims other = index;
    for (other[1] = index[1] - (size - 1) / 2; other[1] <= index[1] + size / 2; ++other[1])
      if (other[1] >= 0 && other[1] < x.shape[1]) squares += x[other] * x[other];
    return x[index] / std::pow(bias + alpha * squares / static_cast<double>(size), beta);
  });
}

}  // namespace kiln::test

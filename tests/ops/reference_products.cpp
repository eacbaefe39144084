#include <cmath>

#include "reference.hpp"

namespace kiln::test {
namespace {

double dot(const Array& a, const Dims& a_start, int a_axis, const Array& b, const Dims& b_start, int b_axis,
           int64_t count) {
  const int64_t a_offset = a.offset(a_start), a_stride = row_major_strides(a.shape)[a_axis];
  const int64_t b_offset = b.offset(b_start), b_stride = row_major_strides(b.shape)[b_axis];
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += a.values[a_offset + i * a_stride] * b.values[b_offset + i * b_stride];
  return sum;
}

/// A window on one axis.
struct Slide {
  int64_t size, stride, dilation, extent, before, after;

  int64_t tap(int64_t position, int64_t k) const { return position * stride - before + k * dilation; }
};

std::vector<Slide> slides_of(const Array& x, const Dims& kernel, const Window& window, bool transposed = false) {
  std::vector<Slide> slides;
  for (int i = 0; i < kernel.size(); ++i) {
    const auto entry = [&](const Dims& list, int64_t fallback) { return list.empty() ? fallback : list[i]; };
    const int64_t size = x.shape[2 + i], stride = entry(window.strides, 1), dilation = entry(window.dilations, 1);
    Slide slide{size,
                stride,
                dilation,
                (kernel[i] - 1) * dilation + 1,
                entry(window.pad_before, 0),
                entry(window.pad_after, 0)};
    if (window.padding != Window::Padding::given) {
      const int64_t total =
          transposed ? slide.extent - stride : std::max<int64_t>(0, (size - 1) / stride * stride + slide.extent - size);
      slide.before = window.padding == Window::Padding::same_upper ? total / 2 : total - total / 2;
      slide.after = total - slide.before;
    }
    slides.push_back(slide);
  }
  return slides;
}

Dims positions_of(const std::vector<Slide>& slides, bool ceil_mode = false) {
  Dims counts;
  for (const Slide& slide : slides) {
    const int64_t room = slide.size + slide.before + slide.after - slide.extent, whole = room / slide.stride + 1;
    counts.push_back(whole + (ceil_mode && room % slide.stride != 0));
    if (ceil_mode && slide.tap(counts.back() - 1, 0) >= slide.size) --counts.back();
  }
  return counts;
}

/// The window's elements, with zeros for the padding if that counts.
Array window_at(const Array& x, const Dims& index, const Dims& kernel, const std::vector<Slide>& slides,
                bool count_padding) {
  Array found(x.dtype, {0}, {});
  for_each_index(kernel, [&](const Dims& k) {
    Dims source = index;
    bool is_inside = true;
    for (int i = 0; i < k.size(); ++i) {
      const int64_t at = source[2 + i] = slides[i].tap(index[2 + i], k[i]);
      if (at >= slides[i].size + slides[i].after) return;
      is_inside &= at >= 0 && at < slides[i].size;
    }
    if (is_inside || count_padding) found.values.push_back(is_inside ? x[source] : 0);
  });
  found.shape = {std::ssize(found.values)};
  return found;
}

/// The scale is wide / narrow, kept apart so that a coordinate which is exactly a half comes out so.
Array resample_axis(const Array& x, int axis, int64_t count, double wide, double narrow, const Resampling& how) {
  const auto size = static_cast<double>(x.shape[axis]), rounded = static_cast<double>(count);
  const double length = size * wide / narrow;
  const auto coordinate = [&](double at) {
    const double centred = (at + 0.5) * narrow / wide - 0.5;
    switch (how.coordinates) {
      using enum Resampling::Coordinates;
      case half_pixel: return centred;
      case half_pixel_symmetric: return (at + 0.5 + (length - rounded) / 2) * narrow / wide - 0.5;
      case pytorch_half_pixel: return count > 1 ? centred : 0;
      case align_corners: return count > 1 ? at * (size - 1) / (length - 1) : 0;
      default: return at * narrow / wide;
    }
  };
  Dims shape = x.shape;
  shape[axis] = count;
  return Array::generate(x.dtype, shape, [&](Dims index) {
    const double at = std::clamp(coordinate(static_cast<double>(index[axis])), 0.0, size - 1), low = std::floor(at);
    const auto element = [&](double position) { return index[axis] = std::llround(position), x[index]; };
    if (how.mode == Resampling::Mode::linear)
      return element(low) * (low + 1 - at) + element(std::ceil(at)) * (at - low);
    const double nearest[] = {std::ceil(at - 0.5), std::floor(at + 0.5), low, std::ceil(at)};
    return element(nearest[static_cast<int>(how.rounding)]);
  });
}

}  // namespace

Array matmul(const Array& a, const Array& b) {
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, {1})), {-1});
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, {0}), b), {-2});
  const Dims batch = broadcast(part(a.shape, 0, a.rank() - 2), part(b.shape, 0, b.rank() - 2));
  return Array::generate(a.dtype, join(batch, {a.shape[a.rank() - 2], b.shape.back()}), [&](const Dims& index) {
    Dims row = index, column = index;
    row.back() = column[batch.size()] = 0;
    return dot(a, row, a.rank() - 1, b, column, b.rank() - 2, a.shape.back());
  });
}

Array conv(const Array& x, const Array& weights, const Array& bias, const Window& window, int64_t groups) {
  const Dims kernel = part(weights.shape, 2);
  const std::vector<Slide> slides = slides_of(x, kernel, window);
  const int64_t outputs = weights.shape[0], depth = weights.shape[1];
  return Array::generate(x.dtype, join({x.shape[0], outputs}, positions_of(slides)), [&](const Dims& index) {
    double sum = bias[{index[1]}];
    for_each_index(kernel, [&](const Dims& k) {
      Dims source = {index[0], index[1] / (outputs / groups) * depth};
      for (int i = 0; i < k.size(); ++i) {
        source.push_back(slides[i].tap(index[2 + i], k[i]));
        if (source.back() < 0 || source.back() >= slides[i].size) return;
      }
      sum += dot(x, source, 1, weights, join({index[1], 0}, k), 1, depth);
    });
    return sum;
  });
}

/// Visits the places in dy, x and the weights of each of a convolution's products.
static void for_each_term(const Array& dy, const Array& x, const Array& weights, const Window& window, int64_t groups,
                          const std::function<void(int64_t, int64_t, int64_t)>& visit) {
  const Dims kernel = part(weights.shape, 2), x_strides = row_major_strides(x.shape);
  const std::vector<Slide> slides = slides_of(x, kernel, window);
  const int64_t depth = weights.shape[1], taps = element_count(kernel);
  int64_t output = -1;
  for_each_index(dy.shape, [&](const Dims& index) {
    int64_t tap = -1;
    ++output;
    for_each_index(kernel, [&](const Dims& k) {
      int64_t pixel = index[0] * x_strides[0] + index[1] / (dy.shape[1] / groups) * depth * x_strides[1];
      ++tap;
      for (int i = 0; i < k.size(); ++i) {
        const int64_t at = slides[i].tap(index[2 + i], k[i]);
        if (at < 0 || at >= slides[i].size) return;
        pixel += at * x_strides[2 + i];
      }
      for (int64_t i = 0; i < depth; ++i) visit(output, pixel + i * x_strides[1], (index[1] * depth + i) * taps + tap);
    });
  });
}

Array conv_data_gradient(const Array& dy, const Array& weights, const Array& x, const Window& window, int64_t groups) {
  Array dx(dy.dtype, x.shape, {0});
  for_each_term(dy, x, weights, window, groups, [&](int64_t output, int64_t pixel, int64_t weight) {
    dx.values[pixel] += dy.values[output] * weights.values[weight];
  });
  return dx;
}

Array conv_weights_gradient(const Array& dy, const Array& x, const Dims& kernel, const Window& window, int64_t groups) {
  Array dw(dy.dtype, join({dy.shape[1], x.shape[1] / groups}, kernel), {0});
  for_each_term(dy, x, dw, window, groups, [&](int64_t output, int64_t pixel, int64_t weight) {
    dw.values[weight] += dy.values[output] * x.values[pixel];
  });
  return dw;
}

Array conv_transpose(const Array& x, const Array& weights, const Array& bias, const Window& window, int64_t groups,
                     const Dims& output_padding) {
  const Dims kernel = part(weights.shape, 2);
  const std::vector<Slide> slides = slides_of(x, kernel, window, true);
  const int64_t width = weights.shape[1], depth = weights.shape[0] / groups;
  Dims shape = {x.shape[0], width * groups};
  for (int i = 0; i < kernel.size(); ++i)
    shape.push_back(slides[i].tap(slides[i].size - 1, kernel[i] - 1) + 1 - slides[i].after +
                    (output_padding.empty() ? 0 : output_padding[i]));
  return Array::generate(x.dtype, shape, [&](const Dims& index) {
    double sum = bias[{index[1]}];
    for_each_index(kernel, [&](const Dims& k) {
      Dims source = {index[0], index[1] / width * depth};
      for (int i = 0; i < k.size(); ++i) {
        const int64_t distance = index[2 + i] - slides[i].tap(0, k[i]);
        source.push_back(distance / slides[i].stride);
        if (distance < 0 || distance % slides[i].stride != 0 || source.back() >= slides[i].size) return;
      }
      sum += dot(x, source, 1, weights, join({source[1], index[1] % width}, k), 0, depth);
    });
    return sum;
  });
}

Array max_pool(const Array& x, const Dims& kernel, const Window& window, bool ceil_mode) {
  const std::vector<Slide> slides = slides_of(x, kernel, window);
  return Array::generate(x.dtype, join(part(x.shape, 0, 2), positions_of(slides, ceil_mode)), [&](const Dims& index) {
    return reduce_max(window_at(x, index, kernel, slides, false)).values[0];
  });
}

Array average_pool(const Array& x, const Dims& kernel, const Window& window, bool ceil_mode, bool count_padding) {
  const std::vector<Slide> slides = slides_of(x, kernel, window);
  return Array::generate(x.dtype, join(part(x.shape, 0, 2), positions_of(slides, ceil_mode)), [&](const Dims& index) {
    return reduce_mean(window_at(x, index, kernel, slides, count_padding)).values[0];
  });
}

Array resize(const Array& x, const Dims& shape, const Resampling& resampling) {
  Array result = x;
  for (int axis = 0; axis < x.rank(); ++axis)
    result = resample_axis(result, axis, shape[axis], static_cast<double>(shape[axis]),
                           static_cast<double>(x.shape[axis]), resampling);
  return result;
}

Array rescale(const Array& x, const Array& scales, const Resampling& resampling) {
  Array result = x;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const double scale = scales.values[axis];
    result = resample_axis(result, axis, static_cast<int64_t>(static_cast<double>(x.shape[axis]) * scale), scale, 1,
                           resampling);
  }
  return result;
}

Array for_each_query_head(const Array& q, const Array& x) {
  const int rank = q.rank();
  if (rank < 3) return x;
  const int64_t heads = q.shape[rank - 3], group = heads / x.shape[rank - 3];
  return gather(x, Array::generate(s64, {heads}, [&](const Dims& head) { return head[0] / group; }), rank - 3);
}

Array attention_scores(const Array& q, const Array& k, const ArrayAttentionOptions& options) {
  const int rank = q.rank();
  Dims order;
  while (order.size() < rank - 2) order.push_back(order.size());
  const Array products = matmul(q, transpose(for_each_query_head(q, k), join(order, {rank - 1, rank - 2})));
  const double scale = options.scale.value_or(1 / std::sqrt(q.shape.back()));
  return Array::generate(q.dtype, products.shape, [&](const Dims& index) {
    const bool is_boolean = options.mask.dtype == boolean;
    const int64_t ahead = index[rank - 1] - index[rank - 2];
    if (ahead > (options.causal ? 0 : options.keys_after.value_or(ahead)) ||
        -ahead > options.keys_before.value_or(-ahead) || (is_boolean && options.mask[index] == 0))
      return -inf;
    return products[index] * scale + (is_boolean ? 0 : options.mask[index]);
  });
}

Array attention(const Array& q, const Array& k, const Array& v, const ArrayAttentionOptions& options) {
  const Array scores = attention_scores(q, k, options);
  const Array sees_nothing = elementwise("equal", {reduce_max(scores, {-1}, true), -inf});
  return matmul(elementwise("where", {sees_nothing, 0.0, softmax(scores)}), for_each_query_head(q, v));
}

}  // namespace kiln::test

// Fourier transforms, as products with a matrix of sines and cosines.
#include <numbers>

#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

/// The work and the matrix grow with the square of the length.
constexpr int64_t max_length = 4096;

/// Transforms x, [..., positions, parts], where a real number has one part and a complex one two.
Value transform(const Value& x, int64_t length, bool is_inverse, bool is_one_sided) {
  if (length < 1) invalid("the transform's length is {}; expected at least 1", length);
  if (length > max_length) unsupported("the transform's length is {}; Kiln supports up to {}", length, max_length);
  const int64_t parts = x.shape().back() == dynamic ? static_shape(x).back() : x.shape().back();
  if (parts != 1 && parts != 2) invalid("its input's last axis has size {}; expected 1 or 2", parts);
  const bool mirrors = is_inverse && is_one_sided;
  const int64_t read = mirrors ? length / 2 + 1 : length, written = is_one_sided && !mirrors ? length / 2 + 1 : length;
  const Graph graph = x.graph();
  const auto counting = [&](int64_t count, int axis) { return along(arange(0, integer(graph, count)), axis, 4); };

  // The matrix is [read, parts, written, parts written]. In quarter turns, whose cosines are then exact.
  const Value from = counting(read, 0), to = counting(written, 2);
  const Value quarters = remainder(
      from * to * (is_inverse ? 4 : -4) + (counting(parts, 1) - counting(mirrors ? 1 : 2, 3)) * length, 4 * length);
  const Value angle = cast(quarters, f64) * (std::numbers::pi / 2 / static_cast<double>(length));
  Value matrix = where(equal(remainder(quarters, 2 * length), length), 0, cos(angle));
  if (mirrors) matrix = where(equal(remainder(from * 2, length), 0), matrix, matrix * 2);
  if (is_inverse) matrix = matrix / length;

  const Value signal = pad_axis(x, -2, integer(graph, 0), read - size_at(x, -2));
  std::vector<Value> sizes = sizes_of(x);
  sizes.end()[-2] = integer(graph, written);
  sizes.back() = integer(graph, mirrors ? 1 : 2);
  const Value rows = widen(flatten_at(signal, x.rank() - 2));
  return reshape_to(matmul(rows, cast(flatten_at(matrix, 2), rows.dtype())), sizes);
}

int64_t static_size(const Value& x, int axis) {
  return x.shape()[axis] == dynamic ? static_shape(x)[axis] : x.shape()[axis];
}

Results convert_dft(const Node& node) {
  const Value x = node[0];
  const int rank = x.rank();
  const int axis =
      node.opset() < 20 ? node.axis(rank, 1) : from_front(node.optional(2) ? node.known_integer(2) : -2, rank);
  if (axis == rank - 1) invalid("axis is the last one, which holds the real and imaginary parts");
  const bool is_inverse = node.flag("inverse"), is_one_sided = node.flag("onesided");
  const int64_t length = node.optional(1)             ? node.known_integer(1)
                         : is_inverse && is_one_sided ? 2 * (static_size(x, axis) - 1)
                                                      : static_size(x, axis);
  Dims swap = axes_between(0, rank);
  std::swap(swap[axis], swap[rank - 2]);
  return cast(transpose(transform(transpose(x, swap), length, is_inverse, is_one_sided), swap), x.dtype());
}

Results convert_stft(const Node& node) {
  const Value signal = node[0].rank() == 2 ? unsqueeze(node[0], {2}) : node.input(0, 3);
  const Value step = cast(node.scalar(1), s64);
  const int64_t length = node.optional(3)   ? node.known_integer(3)
                         : node.optional(2) ? static_size(node.input(2, 1), 0)
                                            : static_size(signal, 1);
  const Value starts = arange(0, size_at(signal, 1) - length + 1, step);
  Value frames = widen(gather(signal, unsqueeze(starts, {1}) + arange(0, integer(node.graph(), length)), 1));
  if (node.optional(2)) frames = frames * widen(unsqueeze(node.input(2, 1), {1}));
  return cast(transform(frames, length, false, node.flag("onesided", true)), signal.dtype());
}

}  // namespace

Converters spectrum_converters() { return {{"DFT", convert_dft}, {"STFT", convert_stft}}; }

}  // namespace kiln::onnx

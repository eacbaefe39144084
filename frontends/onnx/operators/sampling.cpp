// Operators that read an image between its pixels.
#include <kiln/sampling.hpp>

#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

Results convert_grid_sample(const Node& node) {
  using enum Resampling::Mode;
  constexpr Resampling::Mode modes[] = {linear, nearest, cubic, linear, cubic};
  const GridSampling sampling{
      modes[node.choice("mode", {"linear", "nearest", "cubic", "bilinear", "bicubic"})],
      static_cast<GridSampling::Border>(node.choice("padding_mode", {"zeros", "border", "reflection"})),
      node.flag("align_corners") ? GridSampling::Units::centres : GridSampling::Units::edges};
  const Value x = node[0], grid = node.input(1, x.rank());
  if (x.rank() < 3) invalid("its input has shape {}; expected at least 3 axes", to_string(x.shape()));
  std::vector<Value> sizes = sizes_of(grid);
  sizes.back() = integer(node.graph(), x.rank() - 2);
  return cast(grid_sample(is_float(x.dtype()) ? x : widen(x), reshape_to(grid, sizes), sampling), x.dtype());
}

Results convert_affine_grid(const Node& node) {
  const Value theta = cast(node.input(0, 3), f64), sizes = node.sizes(1);
  const int64_t rank = sizes.shape()[0];
  if (rank != 4 && rank != 5) invalid("size has {} entries; expected 4 or 5", rank);
  const int axes = static_cast<int>(rank) - 2;
  const auto column = [&](int i) {
    return unsqueeze(gather(theta, integer(node.graph(), i), 2), axes_between(1, 1 + axes));
  };
  Value grid = column(axes);
  for (int axis = 0; axis < axes; ++axis) {
    const Value count = entry_at(sizes, 2 + axis), size = cast(count, f64);
    const Value twice = cast(along(arange(0, count), 1 + axis, axes + 2), f64) * 2;
    const Value place = (twice + 1 - size) / (node.flag("align_corners") ? maximum(size - 1, 1) : size);
    grid = grid + column(axes - 1 - axis) * place;
  }
  return cast(grid, node[0].dtype());
}

/// Samples the images, stacked from top to bottom, at [1, regions, bins down, bins across, samples down, across].
Results convert_roi_align(const Node& node) {
  node.choice("mode", {"avg"});
  const Value x = node.input(0, 4);
  const bool is_centred =
      node.opset() >= 16 && node.choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}) == 0;
  const Value corners = widen(node.input(1, 2)) * node.number("spatial_scale", 1) - (is_centred ? 0.5 : 0);
  const Value one = integer(node.graph(), 1);
  const auto of_region = [](const Value& list) { return unsqueeze(along(list, 1, 7), {0}); };
  const auto counting = [&](const Value& count, int axis) {
    return cast(along(arange(0, count), axis, 7), corners.dtype());
  };
  std::vector<Value> places;
  Value weight = node.graph().scalar(1, corners.dtype());
  for (const int axis : {1, 0}) {
    const Value start = of_region(gather(corners, one - axis, 1)), end = of_region(gather(corners, one + 2 - axis, 1));
    const int64_t bins = node.positive(axis == 0 ? "output_height" : "output_width", 1);
    const Value bin = (is_centred ? end - start : maximum(end - start, 1)) / bins;
    const bool adapts = node.integer("sampling_ratio", 0) <= 0;
    const Value samples = adapts ? ceil(bin) : cast(one * node.positive("sampling_ratio"), bin.dtype());
    const Value sample = counting(cast(maximum(reduce_max(samples), 1), s64), 4 + axis);
    const Value at = start + (counting(one * bins, 2 + axis) + (sample + 0.5) / maximum(samples, 1)) * bin;
    const Value size = cast(size_at(x, 2 + axis), at.dtype());
    const Value counts = bitwise_and(less(sample, samples), bitwise_and(greater_equal(at, -1), less_equal(at, size)));
    weight = weight * where(counts, 1 / samples, 0);
    places.push_back(clip(at, 0, size - 1));
    if (axis == 0) {
      const Value image = gather(arange(0, size_at(x, 0)), node.input(2, 1));  // Checks the indices.
      places.back() = places.back() + cast(of_region(image), at.dtype()) * size;
    }
  }
  for (Value& place : places) place = expand(place, shape_of(weight));
  const std::vector<Value> sizes = sizes_of(x);
  const Value stacked = reshape_to(transpose(x, {1, 0, 2, 3}), {one, sizes[1], sizes[0] * sizes[2], sizes[3]});
  const Value samples = grid_sample(widen(stacked), concat(places, 6), {.units = GridSampling::Units::pixels});
  const Value means = reduce_sum(transpose(samples, {0, 2, 3, 4, 5, 6, 1}) * weight, {0, 4, 5});
  return cast(transpose(means, {0, 3, 1, 2}), x.dtype());
}

}  // namespace

Converters sampling_converters() {
  return {{"AffineGrid", convert_affine_grid}, {"GridSample", convert_grid_sample}, {"RoiAlign", convert_roi_align}};
}

}  // namespace kiln::onnx

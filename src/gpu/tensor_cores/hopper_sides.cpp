#include "gpu/tensor_cores/hopper_sides.hpp"

namespace kiln::gpu {
namespace {

std::optional<TensorMap> windows_of(const Contraction& problem) {
  const ops::Geometry& geometry = *problem.geometry;
  const Operand& x = problem.operands.sources[0];
  const Dims& shape = problem.step.sources[0].shape;
  const int bytes = size_of(x.dtype), axes = geometry.kernel.size();
  // The corners and the offsets of all axes share 16 bits.
  const int64_t limit = int64_t{1} << (16 / axes - 1);
  TensorMap map{bytes, {shape[2]}, {bytes}, {}, panel_bytes, {}, {}, {1}};
  for (int axis = axes - 1; axis >= -1; --axis) {
    const int at = axis < 0 ? 0 : axis + 3;
    map.strides.push_back(shape[at] > 1 ? x.strides[at] * bytes
                                        : round_up(map.sizes.back() * map.strides.back(), widest_access));
    map.sizes.push_back(shape[at]);
    if (axis < 0) break;
    map.lower_corner.push_back(-geometry.pad_before[axis]);
    map.upper_corner.push_back(geometry.source_index(axis, problem.positions[axis + 1] - 1, 0) + 1 - shape[at]);
    map.steps.push_back(geometry.strides[axis]);
    if (std::max(std::abs(map.lower_corner.back()), std::abs(map.upper_corner.back())) >= limit ||
        map.steps.back() > 8 || (geometry.kernel[axis] - 1) * geometry.dilations[axis] >= 2 * limit)
      return std::nullopt;
  }
  const bool fits = problem.a_layout.width * bytes == widest_access && std::ranges::min(map.strides) > 0 &&
                    std::ranges::max(map.strides) < int64_t{1} << 40 && element_count(problem.positions) < (1 << 30);
  return fits ? std::optional(map) : std::nullopt;
}

std::vector<Box> boxes_of(Writer& w, const Tiles& tiles, bool is_turned, int lines, const Code& which, const Code& line,
                          const Code& depth) {
  if (!is_turned) return {tiles.box(w, lines, which, depth, line)};
  std::vector<Box> boxes;
  for (int first = 0; first < lines; first += 64) boxes.push_back(tiles.box(w, 64, which, w.sum(line, first), depth));
  return boxes;
}

}  // namespace

Sides::Sides(const Contraction& problem, const TensorTypes& types)
    : is_a_turned(problem.geometry ? problem.sums_positions : !problem.a_layout.is_along_depth),
      is_b_turned(problem.geometry ? problem.sums_positions : !problem.b_layout.is_along_depth),
      slices(ceil_div(problem.depth * types.bytes, panel_bytes)),
      problem_(problem),
      slice_depth_(panel_bytes / types.bytes) {
  if ((is_a_turned || is_b_turned) && !types.can_transpose()) return;
  if (!problem.geometry)
    reach_matrices(types);
  else if (problem.batch == 1)
    reach_images();
}

void Sides::reach_matrices(const TensorTypes& types) {
  const Dims &a_shape = problem_.step.sources[0].shape, &b_shape = problem_.step.sources[1].shape;
  const Operand &a = problem_.operands.sources[0], &b = problem_.operands.sources[1];
  const int last = a_shape.size() - 1;
  const Dims batch = problem_.bundles ? Dims{0} : problem_.batch_axes;
  b_ = is_b_turned ? Tiles::of(b, b_shape, last, {last - 1}, batch) : Tiles::of(b, b_shape, last - 1, {last}, batch);
  if (const std::optional<Bundles>& bundles = problem_.bundles) {
    if (problem_.a_layout.width * types.bytes != widest_access || problem_.depth % problem_.a_layout.width != 0) return;
    a_ = Tiles::of(bundles->gathered(), {bundles->count, bundles->rows, problem_.depth}, 2, {1}, batch);
    if (a_) a_->map.start = bundles->gathered_start();
  } else if (!is_a_turned) {
    a_ = Tiles::of(a, a_shape, last, problem_.row_axes, batch);
  } else if (a_shape[last - 1] == problem_.rows) {
    a_ = Tiles::of(a, a_shape, last - 1, {last}, batch);
  }
}

void Sides::reach_images() {
  const ops::Geometry& geometry = *problem_.geometry;
  const Dims &a_shape = problem_.step.sources[0].shape, &b_shape = problem_.step.sources[1].shape;
  const Operand &a = problem_.operands.sources[0], &b = problem_.operands.sources[1];
  const Dims spatial = subrange(identity_order(a_shape.size()), 3, a_shape.size()), pixels = joined({0}, spatial);
  const auto is_all = [](const Dims& list, int64_t value) { return std::ranges::count(list, value) == list.size(); };
  if (is_all(geometry.kernel, 1) && is_all(geometry.strides, 1) && is_all(geometry.pad_before, 0) &&
      permuted(a_shape, pixels) == problem_.positions)
    a_ = Tiles::of(a, a_shape, 2, pixels, {});
  if (!a_) windows_ = windows_of(problem_);
  // The weights' taps are their batch.
  b_ = problem_.sums_positions ? Tiles::of(b, b_shape, 2, pixels, {}) : Tiles::of(b, b_shape, 2, {1}, spatial);
  if (problem_.sums_positions) return;
  slices_a_tap_ = ceil_div(a_shape[2], slice_depth_);
  slices = slices_a_tap_ * element_count(geometry.kernel);
}

std::pair<Code, Code> Sides::place_of(Writer& w, const Code& slice) const {
  if (!slices_a_tap_) return {"0", w.product(slice, slice_depth_)};
  return {w.index("{} / {}", slice, slices_a_tap_), w.index("{} % {} * {}", slice, slices_a_tap_, slice_depth_)};
}

Box Sides::windows(Writer& w, int count, const Code& position, const Code& tap, const Code& channel) const {
  const ops::Geometry& geometry = *problem_.geometry;
  const Codes output = w.unravel(position, problem_.positions), taps = w.unravel(tap, geometry.kernel);
  TensorMap map = *windows_;
  map.box = {slice_depth_, count};
  Box box{w.tensor_map(problem_.operands.sources[0].number, map), {channel}};
  for (int axis = geometry.kernel.size() - 1; axis >= 0; --axis) {
    box.coordinates.push_back(
        w.index("{} * {} - ({})", output[axis + 1], geometry.strides[axis], geometry.pad_before[axis]));
    box.offsets.push_back(w.product(taps[axis], geometry.dilations[axis]));
  }
  box.coordinates.push_back(output[0]);
  return box;
}

std::vector<Box> Sides::a(Writer& w, int lines, const Code& which, const Code& line, const Code& slice) const {
  const auto [tap, depth] = place_of(w, slice);
  if (a_) return boxes_of(w, *a_, is_a_turned, lines, which, line, depth);
  if (!is_a_turned) return {windows(w, lines, line, tap, depth)};
  std::vector<Box> boxes;
  for (int first = 0; first < lines; first += 64) {
    const Code row = w.or_zero(w.sum(line, first), problem_.rows);
    boxes.push_back(
        windows(w, 64, depth, w.index("{} / {}", row, problem_.channels), w.index("{} % {}", row, problem_.channels)));
  }
  return boxes;
}

std::vector<Box> Sides::b(Writer& w, int lines, const Code& which, const Code& line, const Code& slice) const {
  const auto [tap, depth] = place_of(w, slice);
  return boxes_of(w, *b_, is_b_turned, lines, problem_.geometry ? tap : problem_.matrix_of(w, which), line, depth);
}

}  // namespace kiln::gpu

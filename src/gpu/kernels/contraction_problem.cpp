#include "gpu/kernels/contraction_problem.hpp"

#include "gpu/kernels/afterword.hpp"

namespace kiln::gpu {
namespace {

ops::Step with_group_axis(ops::Step step) {
  const auto* convolution = step.as<ops::Convolution>();
  if (!convolution) return step;
  const auto split = [groups = convolution->groups](Dims& shape, Dims& strides, int axis) {
    strides.insert(axis, strides[axis] * (shape[axis] /= groups));
    shape.insert(axis, groups);
  };
  split(step.sources[0].shape, step.sources[0].strides, 1);
  split(step.sources[1].shape, step.sources[1].strides, 0);
  const Dims extents = step.extents;
  for (auto* accesses : {&step.inputs, &step.outputs})
    for (ops::Access& access : *accesses) split(step.extents = extents, access.strides, 1);
  return step;
}

Matrix layout_of(const Operand& operand, const ops::Source& source, int line_axis, int depth_axis, bool whole_runs) {
  const bool along_depth = line_axis < 0 || operand.strides[depth_axis] == 1 || operand.strides[line_axis] != 1;
  const int axis = along_depth ? depth_axis : line_axis;
  return {operand, along_depth, operand.width(axis, whole_runs ? widest_access : source.shape[axis]),
          source.zero_point};
}

Code room_in_lines(Writer& w, const Matrix& side, const Code& line, int64_t lines) {
  return side.is_along_depth || lines % side.width == 0 ? "" : w.index("{} - {}", w.size(lines), line);
}

}  // namespace

Contraction::Contraction(const ops::Step& given, bool whole_runs)
    : original(given), step(with_group_axis(given)), operands(step), geometry(given.geometry()) {
  const int last = step.extents.size() - 1;
  const ops::Source &left = step.sources[0], &right = step.sources[1];
  if (geometry) {
    batch_axes = {1};
    row_axes = joined({0}, subrange(identity_order(last + 1), 3, last + 1));
    column_axes = {2};
    a_layout = layout_of(operands.sources[0], left, -1, 2, whole_runs);
    a_layout.is_along_depth = left.strides[2] == 1;
    b_layout = layout_of(operands.sources[1], right, 1, 2, whole_runs);
    channels = round_up(left.shape[2], std::max(a_layout.width, b_layout.is_along_depth ? b_layout.width : 1));
    depth = channels * element_count(geometry->kernel);
  } else {
    // Products that share their B are more rows of one.
    for (int axis = 0; axis < last; ++axis)
      (axis < last - 1 && operands.sources[1].strides[axis] != 0 ? batch_axes : row_axes).push_back(axis);
    column_axes = {last};
    depth = left.shape[last];
    a_layout = layout_of(operands.sources[0], left, last - 1, last, whole_runs);
    b_layout = layout_of(operands.sources[1], right, last, last - 1, whole_runs);
  }
  batch = element_count(permuted(step.extents, batch_axes));
  rows = element_count(permuted(step.extents, row_axes));
  columns = step.extents[column_axes[0]];
}

Code Contraction::room_in_tap(Writer& w, const Code& depth_index) const {
  const int64_t real = step.sources[0].shape[2];
  return real == channels ? "" : w.index("{} - {} % {}", real, depth_index, channels);
}

Matrix::Found Contraction::find_in_image(Writer& w, const Code& which, const Code& row, const Code& depth_index) const {
  const Dims &shape = step.sources[0].shape, &strides = operands.sources[0].strides;
  const Codes output = w.unravel(row, permuted(step.extents, row_axes));
  Code corner = w.sum(w.product(which, w.size(strides[1])), w.product(output[0], w.size(strides[0]))), inside;
  Code tap = w.index("{} / {}", depth_index, channels);
  Code within = w.product(w.index("{} % {}", depth_index, channels), w.size(strides[2]));
  for (int axis = geometry->kernel.size() - 1; axis >= 0; --axis) {
    const int64_t taps = geometry->kernel[axis];
    const Code start = w.index("{} * {} - ({})", output[axis + 1], geometry->strides[axis], geometry->pad_before[axis]);
    const Code further = taps == 1 ? "0" : w.index("{} % {} * {}", tap, taps, geometry->dilations[axis]);
    tap = w.index("{} / {}", tap, taps);
    corner = w.sum(corner, w.product(start, w.size(strides[axis + 3])));
    within = w.sum(within, w.product(further, w.size(strides[axis + 3])));
    if (geometry->pad_before[axis] > 0 ||
        geometry->source_index(axis, step.extents[axis + 3] - 1, taps - 1) >= shape[axis + 3])
      inside = w.both(inside, w.is_below(w.sum(start, further), w.size(shape[axis + 3])));
  }
  return {w.sum(corner, within), inside, room_in_tap(w, depth_index)};
}

Matrix Contraction::a(Writer& w, const Code& which, const Code& first_row) const {
  Matrix matrix = a_layout;
  matrix.find = [=, this, &w](const Code& line, const Code& depth_index) -> Matrix::Found {
    const Code row = w.or_zero(w.sum(first_row, line), rows);
    if (geometry) return find_in_image(w, which, row, depth_index);
    const Place place = {{batch_axes, which}, {row_axes, row}, {column_axes, depth_index}};
    return {offset_of(w, step.sources[0].shape, operands.sources[0], place), "", room_in_lines(w, a_layout, row, rows)};
  };
  return matrix;
}

Matrix Contraction::b(Writer& w, const Code& which, const Code& first_column) const {
  Matrix matrix = b_layout;
  matrix.find = [=, this, &w](const Code& line, const Code& depth_index) -> Matrix::Found {
    const Code column = w.or_zero(w.sum(first_column, line), columns);
    const int rank = step.extents.size();
    Dims shape = step.sources[1].shape;
    Place place = {{batch_axes, which}, {column_axes, column}, {{rank - 2}, depth_index}};
    if (geometry) {
      shape[2] = channels;
      place = {{{0}, which}, {{1}, column}, {joined(subrange(identity_order(rank), 3, rank), {2}), depth_index}};
    }
    return {offset_of(w, shape, operands.sources[1], place), "",
            geometry && b_layout.is_along_depth ? room_in_tap(w, depth_index)
                                                : room_in_lines(w, b_layout, column, columns)};
  };
  return matrix;
}

void Contraction::add_results(Writer& w, std::vector<Results>& results, const Code& which, const Code& row,
                              const Code& column, std::span<const Code> sums) const {
  add_runs(w, results, step.extents, {batch_axes, row_axes, column_axes}, which, row, column, sums);
}

void Contraction::write(Writer& w, std::span<const Results> results, int64_t parts, const Code& part) const {
  if (parts == 1) return write_epilogue(w, step, operands, results);
  write_part(w, step, {scratch_operand(step), step.sum_type(), dense_strides(step.extents, order()), widest_access},
             w.product(part, w.size(element_count(step.extents))), results);
}

void Contraction::finish_parts(Routine& routine, const Driver& driver, int64_t parts) const {
  if (parts > 1) add_sum_of_parts(routine, driver, step, parts, order());
}

std::vector<std::pair<int64_t, int64_t>> Contraction::depth_splits(int64_t length, int64_t unit) const {
  std::vector<std::pair<int64_t, int64_t>> splits = {{1, round_up(length, unit)}};
  for (const int64_t wanted : {2, 3, 4, 6, 8, 16, 32, 64, 128, 256}) {
    const int64_t part = round_up(ceil_div(length, wanted), unit), parts = ceil_div(length, part);
    if (depth < 32 * wanted || step.extents.size() == max_rank || parts * element_count(step.extents) > (1 << 23))
      break;
    if (parts > splits.back().first) splits.emplace_back(parts, part);
  }
  return splits;
}

double Contraction::with_memory_cycles(const Capabilities& device, double cycles, int64_t parts) const {
  int64_t bytes = 0;
  for (const ops::Source& source : step.sources) bytes += distinct_bytes(source, source.shape);
  for (const auto* accesses : {&step.inputs, &step.outputs})
    for (const ops::Access& access : *accesses) bytes += distinct_bytes(access, step.extents);
  const double memory = static_cast<double>(bytes) / (13.0 * device.units);
  const auto sums = static_cast<double>(parts * element_count(step.extents));
  return std::max(cycles, memory) + 0.2 * std::min(cycles, memory) + (parts > 1 ? 3000 + sums * 0.2 / device.units : 0);
}

TilePlace::TilePlace(Writer& w, const Code& block, int64_t batch, int64_t parts, int64_t row_tiles,
                     int64_t column_tiles) {
  const Codes index = w.unravel(block, {batch, parts, row_tiles * column_tiles});
  which = index[0];
  part = index[1];
  constexpr int band = 8;
  if (column_tiles <= band) {
    std::tie(row_tile, column_tile) = w.divide(index[2], column_tiles);
    return;
  }
  const auto [which_band, in_band] = w.divide(index[2], band * column_tiles);
  const Code height = w.index("min((Index){0}, {1} - {2} * {0})", band, w.size(row_tiles), which_band);
  column_tile = w.index("{} / {}", in_band, height);
  row_tile = w.index("{} * {} + {} - {} * {}", which_band, band, in_band, column_tile, height);
}

}  // namespace kiln::gpu

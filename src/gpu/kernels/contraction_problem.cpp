#include "gpu/kernels/contraction_problem.hpp"

#include <set>

#include "gpu/kernels/afterword.hpp"

namespace kiln::gpu {
namespace {

ops::Step with_group_axis(ops::Step step) {
  const auto* gradient = step.as<ops::ConvolutionWeights>();
  if (!gradient && !step.as<ops::Convolution>()) return step;
  const int64_t groups = gradient ? gradient->groups : step.as<ops::Convolution>()->groups;
  const auto split = [groups](Dims& shape, Dims& strides, int axis) {
    strides.insert(axis, strides[axis] * (shape[axis] /= groups));
    shape.insert(axis, groups);
  };
  split(step.sources[0].shape, step.sources[0].strides, 1);
  split(step.sources[1].shape, step.sources[1].strides, gradient ? 1 : 0);
  const Dims extents = step.extents;
  for (auto* accesses : {&step.inputs, &step.outputs})
    for (ops::Access& access : *accesses) split(step.extents = extents, access.strides, gradient ? 0 : 1);
  return step;
}

/// The axes from `first` on.
Dims axes_from(int first, int rank) { return subrange(identity_order(rank), first, rank); }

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

Contraction::Contraction(const ops::Step& given, bool whole_runs, int channel_unit)
    : original(given), step(with_group_axis(given)), operands(step) {
  if (matmul_of(step))
    describe_matmul(whole_runs);
  else
    describe_convolution(whole_runs, channel_unit);
  batch = bundles ? bundles->count : element_count(permuted(step.extents, batch_axes));
  columns = step.extents[column_axes[0]];
}

void Contraction::describe_matmul(bool whole_runs) {
  const int last = step.extents.size() - 1;
  if (step.as<ops::GroupedMatmul>()) {
    bundles.emplace(original);
    step.formula.results = {step.formula.load(0, step.sum_type()).id};
    step.sources[0].shape[0] = step.extents[0];
  }
  // Products that share their B are more rows of one.
  for (int axis = 0; axis < last; ++axis) {
    const bool moves_b = std::ranges::any_of(std::span(operands.sources).subspan(1),
                                             [&](const Operand& source) { return source.strides[axis] != 0; });
    (axis < last - 1 && moves_b && !bundles ? batch_axes : row_axes).push_back(axis);
  }
  column_axes = {last};
  rows = bundles ? bundles->rows : element_count(permuted(step.extents, row_axes));
  depth = step.sources[0].shape[last];
  a_layout = layout_of(operands.sources[0], step.sources[0], bundles ? -1 : last - 1, last, whole_runs);
  b_layout = layout_of(operands.sources[1], step.sources[1], last, last - 1, whole_runs);
  if (multiplies_codes(step))
    a_layout.format = matmul_of(step)->coding->row_format, b_layout.format = matmul_of(step)->coding->format;
}

void Contraction::describe_convolution(bool whole_runs, int channel_unit) {
  const int rank = step.extents.size();
  const auto* gradient = original.as<ops::ConvolutionWeights>();
  sums_positions = gradient != nullptr;
  geometry = gradient ? &gradient->geometry : original.geometry();
  if (gradient) std::swap(step.sources[0], step.sources[1]), std::swap(operands.sources[0], operands.sources[1]);
  const ops::Source &image = step.sources[0], &other = step.sources[1];
  positions = permuted(gradient ? other.shape : step.extents, joined({0}, axes_from(3, rank)));
  batch_axes = {gradient ? 0 : 1};
  row_axes = gradient ? joined(axes_from(3, rank), {2}) : joined({0}, axes_from(3, rank));
  column_axes = {gradient ? 1 : 2};
  a_layout = layout_of(operands.sources[0], image, -1, 2, whole_runs);
  a_layout.is_along_depth = (image.strides[2] == 1) != sums_positions;
  b_layout = layout_of(operands.sources[1], other, gradient ? -1 : 1, 2, whole_runs);
  if (gradient) b_layout.is_along_depth = other.strides[2] != 1;
  const int b_unit = b_layout.is_along_depth ? b_layout.width : 1;
  channels = round_up(image.shape[2], std::max({a_layout.width, b_unit, channel_unit}));
  rows = element_count(positions), depth = channels * element_count(geometry->kernel);
  if (gradient) std::swap(rows, depth);
}

void Contraction::sort_rows(Routine& routine, const Driver& driver, bool gathers) const {
  if (bundles) bundles->add_sort(routine, driver);
  if (bundles && gathers) bundles->add_gather(routine, driver);
}

void Contraction::skip_if_empty(Writer& w, const Code& which, std::string_view statement) const {
  if (bundles) w.line("if ({} < 0) {};", bundles->matrix(w, which), statement);
}

Code Contraction::room_in_tap(Writer& w, const Code& in_window) const {
  const int64_t real = step.sources[0].shape[2];
  return real == channels ? "" : w.index("{} - {} % {}", real, in_window, channels);
}

Matrix::Found Contraction::find_in_image(Writer& w, const Code& which, const Code& position,
                                         const Code& in_window) const {
  const Dims &shape = step.sources[0].shape, &strides = operands.sources[0].strides;
  const Codes output = w.unravel(position, positions);
  Code corner = w.sum(w.product(which, w.size(strides[1])), w.product(output[0], w.size(strides[0]))), inside;
  Code tap = w.index("{} / {}", in_window, channels);
  Code within = w.product(w.index("{} % {}", in_window, channels), w.size(strides[2]));
  for (int axis = geometry->kernel.size() - 1; axis >= 0; --axis) {
    const int64_t taps = geometry->kernel[axis];
    const Code start = w.index("{} * {} - ({})", output[axis + 1], geometry->strides[axis], geometry->pad_before[axis]);
    const Code further = taps == 1 ? "0" : w.index("{} % {} * {}", tap, taps, geometry->dilations[axis]);
    tap = w.index("{} / {}", tap, taps);
    corner = w.sum(corner, w.product(start, w.size(strides[axis + 3])));
    within = w.sum(within, w.product(further, w.size(strides[axis + 3])));
    if (geometry->pad_before[axis] > 0 ||
        geometry->source_index(axis, positions[axis + 1] - 1, taps - 1) >= shape[axis + 3])
      inside = w.both(inside, w.is_below(w.sum(start, further), w.size(shape[axis + 3])));
  }
  return {w.sum(corner, within), inside, room_in_tap(w, in_window)};
}

Matrix Contraction::a(Writer& w, const Code& which, const Code& first_row) const {
  Matrix matrix = a_layout;
  matrix.find = [=, this, &w](const Code& line, const Code& depth_index) -> Matrix::Found {
    const Code wanted = w.sum(first_row, line);
    const Code row = bundles ? w.or_zero(bundles->pair(w, which, wanted), bundles->pairs) : w.or_zero(wanted, rows);
    if (sums_positions) return find_in_image(w, which, depth_index, row);
    if (geometry) return find_in_image(w, which, row, depth_index);
    const Place place = {{batch_axes, which}, {row_axes, row}, {column_axes, depth_index}};
    return {offset_of(w, step.sources[0].shape, operands.sources[0], place), "", room_in_lines(w, a_layout, row, rows)};
  };
  return matrix;
}

Matrix Contraction::b(Writer& w, const Code& which, const Code& first_column) const {
  Matrix matrix = b_layout;
  matrix.find = [=, this, &w, own = matrix_of(w, which)](const Code& line, const Code& depth_index) -> Matrix::Found {
    const Code column = w.or_zero(w.sum(first_column, line), columns);
    const int rank = step.extents.size();
    Dims shape = step.sources[1].shape;
    Place place = {{bundles ? Dims{0} : batch_axes, own}, {column_axes, column}, {{rank - 2}, depth_index}};
    if (sums_positions) {
      place = {{{1}, own}, {{2}, column}, {joined({0}, axes_from(3, rank)), depth_index}};
    } else if (geometry) {
      shape[2] = channels;
      place = {{{0}, own}, {{1}, column}, {joined(axes_from(3, rank), {2}), depth_index}};
    }
    return {offset_of(w, shape, operands.sources[1], place), "",
            geometry && !sums_positions && b_layout.is_along_depth ? room_in_tap(w, depth_index)
                                                                   : room_in_lines(w, b_layout, column, columns)};
  };
  return matrix;
}

void Contraction::add_results(Writer& w, std::vector<Results>& results, const Code& which, const Code& row,
                              const Code& column, std::span<const Code> sums) const {
  Code real_row = bundles ? bundles->pair(w, which, row) : row;
  if (const int64_t real = sums_positions ? step.extents[2] : channels; real != channels)
    real_row = w.index("{0} % {1} < {2} ? {0} / {1} * {2} + {0} % {1} : {3}", row, channels, real, w.size(rows));
  add_runs(w, results, step.extents, {batch_axes, row_axes, column_axes}, which, real_row, column, sums);
}

void Contraction::write(Writer& w, std::span<const Results> results, int64_t parts, const Code& part) const {
  if (parts == 1) return write_epilogue(w, step, operands, results);
  write_part(w, step, {scratch_operand(step), step.sum_type(), dense_strides(step.extents, order()), widest_access},
             w.product(part, w.size(element_count(step.extents))), results);
}

void Contraction::finish_parts(Routine& routine, const Driver& driver, int64_t parts) const {
  if (parts > 1) add_sum_of_parts(routine, driver, step, parts, order());
}

std::vector<std::pair<int64_t, int64_t>> Contraction::depth_splits(int64_t length, int64_t unit,
                                                                   int64_t filling) const {
  std::vector<std::pair<int64_t, int64_t>> splits = {{1, round_up(length, unit)}};
  if (bundles || step.extents.size() == max_rank) return splits;
  for (const int64_t wanted :
       std::set<int64_t>{2, 3, 4, 6, 8, 16, 32, 64, 128, 256, 512, std::max<int64_t>(filling, 2)}) {
    const int64_t part = round_up(ceil_div(length, wanted), unit), parts = ceil_div(length, part);
    if (depth < 32 * wanted || parts * element_count(step.extents) > (1 << 23)) break;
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
  const Code height = w.index("lesser({0}, {1} - {2} * {0})", band, w.size(row_tiles), which_band);
  column_tile = w.index("{} / {}", in_band, height);
  row_tile = w.index("{} * {} + {} - {} * {}", which_band, band, in_band, column_tile, height);
}

}  // namespace kiln::gpu

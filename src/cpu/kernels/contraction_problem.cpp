#include "cpu/kernels/contraction_problem.hpp"

#include "cpu/kernels/packing.hpp"
namespace kiln::cpu {
namespace {

using Problem = ContractionProblem;
using Taps = ProductLayout::Taps;
using Operand = TileKernelSpec::Operand;
using Reading = Problem::Reading;

/// Up to this many rows, any copy of a B whose columns are contiguous costs more than it saves.
constexpr int64_t few_rows = 40;
/// Its rows are then summed in small blocks, and a chain of too many would drift.
constexpr int64_t most_in_place_depth = 16384;

/// Makes rows of as many inner axes as continue one another in every operand. The others become an outer loop.
void merge_rows(Problem& problem, const ops::Step& step) {
  const Dims& extents = step.extents;
  problem.columns = extents[problem.column_axis] / problem.groups;
  problem.strides.resize(Operand::first_stream, Dims::filled(extents.size(), 0));
  problem.group_steps.resize(Operand::first_stream);
  for (const Dims& steps : stream_steps(step)) {
    problem.strides.push_back(steps);
    problem.group_steps.push_back(problem.strides.back()[problem.column_axis] * problem.columns);
  }

  AxisSet merged = 1U << problem.column_axis;
  int row_axis = -1;
  for (int axis = extents.size() - 1; axis >= 0; --axis) {
    if (axis == problem.column_axis) continue;
    if (extents[axis] > 1) {
      const auto continues = [&](const Dims& strides) {
        return row_axis < 0 || strides[axis] == strides[row_axis] * problem.rows;
      };
      if (problem.strides[Operand::b][axis] != 0 || !std::ranges::all_of(problem.strides, continues)) break;
      if (row_axis < 0) row_axis = axis;
    }
    problem.rows *= extents[axis];
    merged |= 1U << axis;
  }
  problem.layout.a_row_stride = row_axis < 0 ? 0 : problem.strides[Operand::a][row_axis] / problem.layout.a_bytes(1);
  problem.layout.epilogue = Epilogue::of(step, row_axis, problem.column_axis);
  problem.outer_extents = without(extents, merged);
  for (const Dims& strides : problem.strides) problem.outer_steps.push_back(without(strides, merged));
}

/// A problem that knows its arithmetic, and A.
Problem begin_problem(const ops::Step& step, int column_axis) {
  Problem problem{.layout = {.arithmetic = Arithmetic::of(step)}, .a = step.sources[0], .column_axis = column_axis};
  const int terms = problem.layout.arithmetic.word_terms();
  if (terms == 1) return problem;
  problem.a.dtype = s32;
  problem.a.shape[column_axis] /= terms;
  for (int64_t& stride : problem.a.strides) stride /= terms;
  problem.a.strides[column_axis] = 1;
  return problem;
}

Problem matmul_problem(const ops::Step& step) {
  const int last = step.extents.size() - 1;
  Problem problem = begin_problem(step, last);
  const ops::Source &a = problem.a, &b = step.sources[1];
  ProductLayout& layout = problem.layout;
  const Arithmetic& arithmetic = layout.arithmetic;
  problem.depth = a.shape[last] / arithmetic.step_products();
  layout.a_depth_stride = arithmetic.chunk ? arithmetic.row_chunk_words() : a.strides[last];
  layout.b_depth_stride = b.strides[last - 1];
  layout.b_column_stride = b.packed || b.shape[last] == 1 ? 1 : b.strides[last];
  if (b.packed) {
    layout.use_panels(problem.depth);
    layout.b_vector_stride = panel_bytes(step) / arithmetic.b_unit();
  }
  problem.strides = {in_bytes(a.strides, a.dtype), in_bytes(replaced(b.strides, 3U << (last - 1), 0), b.dtype)};
  merge_rows(problem, step);
  // The second cache delivers one panel, a line at a time, half as fast again as several side by side.
  layout.takes_turns = step.is_repeated && b.packed && problem.rows == 1 && arithmetic.a == f32 &&
                       arithmetic.b == f32 && machine().vector_bytes == cache_line &&
                       element_count(b.shape) * size_of(f32) <= machine().l2_bytes * 5 / 4;
  return problem;
}

/// Of a convolution's weights as [outputs, inputs, taps], if they can be seen so.
std::optional<Dims> tap_strides(const ops::Source& weights) {
  const Dims& shape = weights.shape;
  return reshaped_strides(shape, weights.strides,
                          {shape[0], shape[1], element_count(subrange(shape, 2, shape.size()))});
}

Problem convolution_problem(const ops::Step& step) {
  const auto& [geometry, groups] = *step.as<ops::Convolution>();
  Problem problem = begin_problem(step, 1);
  const ops::Source& x = problem.a;
  const int64_t word = size_of(x.dtype);
  problem.depth = x.shape[1] / groups, problem.groups = groups;
  ProductLayout& layout = problem.layout;
  layout.a_depth_stride = x.shape[1] > 1 ? x.strides[1] : 1;
  Dims kernel = geometry.kernel, pixel_steps = Dims::filled(x.shape.size(), 0);
  if (lists_taps(step)) {
    layout.taps = Taps::lists;
  } else {
    Dims tap_steps;
    pixel_steps[0] = x.strides[0] * word;
    for (int axis = 0; axis < kernel.size(); ++axis) {
      pixel_steps[axis + 2] = x.strides[axis + 2] * geometry.strides[axis] * word;
      tap_steps.push_back(x.strides[axis + 2] * geometry.dilations[axis] * word);
    }
    // Where a row of taps continues the channels, it is more depth.
    if (problem.depth == 1) layout.a_depth_stride = tap_steps.back() / word;
    if (tap_steps.back() == problem.depth * layout.a_depth_stride * word)
      problem.depth *= std::exchange(kernel.back(), 1);
    Dims tap = Dims::filled(kernel.size(), 0);
    do problem.tap_offsets.push_back(offset_of(tap, tap_steps));
    while (next_index(tap, kernel));
    if (problem.tap_offsets.size() > 1) layout.taps = Taps::offsets;
  }
  layout.tap_count = element_count(kernel);
  if (layout.taps == Taps::lists) layout.list_length = layout.tap_count;
  const ops::Source& weights = step.sources[1];
  const int64_t columns = step.extents[1] / groups;
  if (weights.packed) {
    layout.use_panels(problem.depth);
  } else {
    const Dims strides = tap_strides(weights).value();
    layout.b_column_stride = strides[0], layout.b_depth_stride = strides[1], layout.b_tap_stride = strides[2];
  }
  problem.strides = {pixel_steps};
  problem.group_steps = {
      x.shape[1] / groups * x.strides[1] * word,
      layout.b_bytes(weights.packed ? ceil_div(columns, layout.arithmetic.lanes()) * layout.b_vector_stride
                                    : columns * layout.b_column_stride)};
  merge_rows(problem, step);
  return problem;
}

/// If a vector's product takes 1, transposing it takes about 7. In a DotTile it takes 9/8, and adding up lanes 3.
Reading choose_reading(const Problem& problem) {
  const ProductLayout& layout = problem.layout;
  const int64_t lanes = layout.arithmetic.lanes(), rows = problem.rows, depth = problem.depth;
  const bool is_plain = layout.taps == Taps::none, has_vectors = layout.b_column_stride == 1;
  if (is_plain && layout.b_depth_stride == 1 && layout.a_depth_stride == 1 && is_float(layout.arithmetic.a) &&
      depth >= lanes &&
      rows * problem.columns * (ceil_div(depth, lanes) * 9 / 8 + 3) <
          ceil_div(problem.columns, lanes) * depth * (rows + (has_vectors ? 0 : 7)))
    return Reading::dots;
  const bool is_small = depth * std::abs(layout.b_bytes(layout.b_depth_stride)) <= machine().l1_bytes;
  if (is_plain && has_vectors && (is_small || (rows <= few_rows && depth <= most_in_place_depth)))
    return Reading::in_place;
  if (is_plain && layout.b_depth_stride == 1 && layout.arithmetic.a == f32 && rows <= few_rows &&
      layout.b_bytes(depth * problem.columns) <= machine().l1_bytes / 2)
    return Reading::turned;
  return Reading::strips;
}

}  // namespace

Problem contraction_problem(const ops::Step& step) {
  Problem problem = step.as<ops::Matmul>() ? matmul_problem(step) : convolution_problem(step);
  if (step.sources[1].packed) return problem;
  problem.reading = choose_reading(problem);
  problem.layout.as_dots = problem.reading == Reading::dots;
  problem.layout.b_vector_stride = problem.layout.arithmetic.lanes() * problem.layout.b_column_stride;
  return problem;
}

bool is_worth_packing(ops::Step step) {
  const ops::Source& b = step.sources[1];
  if (const auto* matmul = step.as<ops::Matmul>(); matmul && matmul->coding) return true;
  if (const auto* conv = step.as<ops::Convolution>();
      conv && (!tap_strides(b) || (!lists_taps(step) && element_count(conv->geometry.kernel) > 1)))
    return true;
  const int terms = Arithmetic::for_packed(step).word_terms();
  step.sources[0].dtype = step.sum_type();
  const Problem problem = contraction_problem(step);
  int64_t served = problem.rows;  // By each B.
  for (int axis = 0; axis < problem.outer_extents.size(); ++axis)
    if (problem.outer_steps[Operand::b][axis] == 0) served *= problem.outer_extents[axis];

  // Products of several terms at once need packed weights, and repay the packing after fewer rows.
  if (terms > 1 && served * (problem.reading == Reading::dots ? 1 : terms) > few_rows) return true;
  // Strips are copied again for each block of rows, and small ones would hardly pay for the calls.
  constexpr int64_t most_strip_rows = 400;
  const int64_t terms_a_column = problem.depth * problem.layout.tap_count;
  if (problem.reading == Reading::strips)
    return !is_float(b.dtype) || served > std::min(problem.rows, most_strip_rows) ||
           problem.layout.b_bytes(terms_a_column * problem.columns) <= machine().l1_bytes / 2;
  return served > std::max(problem.rows, few_rows) &&
         problem.layout.b_bytes(terms_a_column * problem.columns) > machine().l1_bytes;
}

bool needs_padding(const ops::Geometry& geometry, const Dims& source, const Dims& extents) {
  for (int axis = 0; axis < geometry.kernel.size(); ++axis)
    if (geometry.pad_before[axis] != 0 ||
        geometry.source_index(axis, extents[axis + 2] - 1, geometry.kernel[axis] - 1) >= source[axis + 2])
      return true;
  return false;
}

bool lists_taps(const ops::Step& step) {
  const auto& [geometry, groups] = *step.as<ops::Convolution>();
  const Dims& source = step.sources[0].shape;
  // Too little work for each tap to pay for its address.
  if (source[1] * std::min(size_of(step.sources[0].dtype), 4) < 4 * few_channels) return false;
  if (needs_padding(geometry, source, step.extents)) return true;
  // Lists let tiles cross from one line of the image to the next.
  return geometry.kernel.size() > 1 && subrange(source, 2, source.size()) != subrange(step.extents, 2, source.size());
}

void list_taps(const ops::Geometry& geometry, const ops::Source& source, const Dims& extents, Range pixels,
               Pointer data, Pointer zeros, Pointer* list) {
  const int axes = geometry.kernel.size(), last = axes - 1;
  const Dims pixel_extents = without(extents, 2U), lines = subrange(geometry.kernel, 0, last);
  const int64_t taps = element_count(geometry.kernel), width = geometry.kernel[last];
  const int64_t size = source.shape[last + 2], step = source.strides[last + 2] * size_of(source.dtype);
  // One line of outputs and one line of taps at a time.
  for (int64_t pixel = pixels.first; pixel < pixels.end;) {
    const Dims index = index_at(pixel, pixel_extents);
    const int64_t count = std::min(pixels.end - pixel, pixel_extents.back() - index.back());
    Dims tap = Dims::filled(last, 0);
    Pointer* entry = list;
    do {
      Pointer line = data + index[0] * source.strides[0] * size_of(source.dtype);
      bool inside = true;
      for (int axis = 0; axis < last; ++axis) {
        const int64_t at = geometry.source_index(axis, index[axis + 1], tap[axis]);
        inside &= at >= 0 && at < source.shape[axis + 2];
        line += at * source.strides[axis + 2] * size_of(source.dtype);
      }
      const auto limit = static_cast<uint64_t>(inside ? size : 0);
      const int64_t stride = geometry.strides[last];
      for (int64_t k = 0; k < width; ++k, ++entry)
        for (int64_t i = 0, at = geometry.source_index(last, index.back(), k); i < count; ++i, at += stride)
          entry[i * taps] = static_cast<uint64_t>(at) < limit ? line + at * step : zeros;
    } while (next_index(tap, lines));
    pixel += count;
    list += count * taps;
  }
}

}  // namespace kiln::cpu

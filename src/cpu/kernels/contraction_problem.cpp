#include "cpu/kernels/contraction_problem.hpp"

namespace kiln::cpu {
namespace {

using Problem = ContractionProblem;
using Taps = ProductLayout::Taps;
using Operand = TileKernelSpec::Operand;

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
  problem.layout.a_row_stride = row_axis < 0 ? 0 : problem.strides[Operand::a][row_axis] / float_bytes;
  problem.layout.epilogue = Epilogue::of(step, row_axis, problem.column_axis);
  problem.outer_extents = without(extents, merged);
  for (const Dims& strides : problem.strides) problem.outer_steps.push_back(without(strides, merged));
}

void use_panels(Problem& problem) {
  const int lanes = machine().lanes();
  problem.layout.b_depth_stride = lanes;
  problem.layout.b_tap_stride = problem.depth * lanes;
  problem.layout.b_vector_stride = problem.layout.tap_count * problem.depth * lanes;
  problem.layout.b_padded = true;
}

Problem matmul_problem(const ops::Step& step) {
  const ops::Source &a = step.sources[0], &b = step.sources[1];
  const int last = step.extents.size() - 1;
  Problem problem{.column_axis = last, .depth = a.shape[last]};
  problem.layout.a_depth_stride = a.strides[last];
  problem.layout.b_depth_stride = b.strides[last - 1];
  problem.layout.b_vector_stride = machine().lanes();
  if (b.packed) use_panels(problem);
  problem.strides = {in_bytes(a.strides, f32), in_bytes(replaced(b.strides, 3U << (last - 1), 0), f32)};
  merge_rows(problem, step);
  return problem;
}

Problem convolution_problem(const ops::Step& step) {
  const auto& [geometry, groups] = *step.as<ops::Convolution>();
  const ops::Source& x = step.sources[0];
  Problem problem{.column_axis = 1, .depth = x.shape[1] / groups, .groups = groups};
  ProductLayout& layout = problem.layout;
  layout.a_depth_stride = x.shape[1] > 1 ? x.strides[1] : 1;
  Dims kernel = geometry.kernel, pixel_steps = Dims::filled(x.shape.size(), 0);
  if (lists_taps(step)) {
    layout.taps = Taps::lists;
  } else {
    Dims tap_steps;
    pixel_steps[0] = x.strides[0] * float_bytes;
    for (int axis = 0; axis < kernel.size(); ++axis) {
      pixel_steps[axis + 2] = x.strides[axis + 2] * geometry.strides[axis] * float_bytes;
      tap_steps.push_back(x.strides[axis + 2] * geometry.dilations[axis] * float_bytes);
    }
    // Where a row of taps continues the channels, it is more depth.
    if (problem.depth == 1) layout.a_depth_stride = tap_steps.back() / float_bytes;
    if (tap_steps.back() == problem.depth * layout.a_depth_stride * float_bytes)
      problem.depth *= std::exchange(kernel.back(), 1);
    Dims tap = Dims::filled(kernel.size(), 0);
    do problem.tap_offsets.push_back(offset_of(tap, tap_steps));
    while (next_index(tap, kernel));
    if (problem.tap_offsets.size() > 1) layout.taps = Taps::offsets;
  }
  layout.tap_count = element_count(kernel);
  if (layout.taps == Taps::lists) layout.list_length = layout.tap_count;
  use_panels(problem);
  problem.strides = {pixel_steps};
  problem.group_steps = {x.shape[1] / groups * x.strides[1] * float_bytes,
                         ceil_div(step.extents[1] / groups, machine().lanes()) * layout.b_vector_stride * float_bytes};
  merge_rows(problem, step);
  return problem;
}

}  // namespace

Problem contraction_problem(const ops::Step& step) {
  return step.as<ops::Matmul>() ? matmul_problem(step) : convolution_problem(step);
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
  if (source[1] < few_channels) return false;  // Too little work for each tap to pay for its address.
  if (needs_padding(geometry, source, step.extents)) return true;
  // Lists let tiles cross from one line of the image to the next.
  return geometry.kernel.size() > 1 && subrange(source, 2, source.size()) != subrange(step.extents, 2, source.size());
}

void list_taps(const ops::Geometry& geometry, const ops::Source& source, const Dims& extents, Range pixels,
               Pointer data, Pointer zeros, Pointer* list) {
  const int axes = geometry.kernel.size(), last = axes - 1;
  const Dims pixel_extents = without(extents, 2U), lines = subrange(geometry.kernel, 0, last);
  const int64_t taps = element_count(geometry.kernel), width = geometry.kernel[last];
  const int64_t size = source.shape[last + 2], step = source.strides[last + 2] * float_bytes;
  // One line of outputs and one line of taps at a time.
  for (int64_t pixel = pixels.first; pixel < pixels.end;) {
    const Dims index = index_at(pixel, pixel_extents);
    const int64_t count = std::min(pixels.end - pixel, pixel_extents.back() - index.back());
    Dims tap = Dims::filled(last, 0);
    Pointer* entry = list;
    do {
      Pointer line = data + index[0] * source.strides[0] * float_bytes;
      bool inside = true;
      for (int axis = 0; axis < last; ++axis) {
        const int64_t at = geometry.source_index(axis, index[axis + 1], tap[axis]);
        inside &= at >= 0 && at < source.shape[axis + 2];
        line += at * source.strides[axis + 2] * float_bytes;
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

#include "cpu/kernels/weight_blocking.hpp"

#include "cpu/kernels/contraction_problem.hpp"
#include "cpu/kernels/winograd_sums.hpp"

namespace kiln::cpu {
namespace {

int64_t even_block(int64_t total, int64_t most, int64_t multiple) {
  return std::min(total, round_up(ceil_div(total, ceil_div(total, std::max<int64_t>(most, 1))), multiple));
}

}  // namespace

WeightBlocking::WeightBlocking(const ops::Step& step, bool direct_arithmetic)
    : geometry(step.as<ops::ConvolutionWeights>()->geometry),
      type(step.sum_type()),
      taps(element_count(geometry.kernel)),
      groups(step.as<ops::ConvolutionWeights>()->groups),
      outputs(step.sources[0].shape[1] / groups),
      inputs(step.sources[1].shape[1] / groups),
      pixels(without(step.sources[0].shape, 2U)) {
  const int64_t lanes = machine().lanes(size_of(type)), cached = machine().l2_bytes / size_of(type) / 3;
  is_channelwise = type == f32 && groups > 1 && inputs == outputs && inputs < lanes && lanes % inputs == 0;
  by_winograd = !is_channelwise && !direct_arithmetic && WinogradSums::suits(step);
  if (is_channelwise) {
    outputs *= std::exchange(groups, 1);
    // Each member of a group is a pass over the box, and those are quicker from a copy.
    for (int i = 0; i < 2; ++i) in_place[i] = inputs == 1 && step.sources[i].strides[1] == 1;
    // A transposing copy reads a stream for each channel.
    const int64_t most = step.sources[1].strides[1] != 1 ? 32 : in_place[1] ? 256 : 128;
    output_block = even_block(outputs, most, lanes), input_block = inputs;
  } else if (by_winograd) {
    output_block = even_block(outputs, 128, 4 * lanes), input_block = even_block(inputs, 128, lanes);
  } else {
    output_block = even_block(outputs, taps > 1 ? 128 : 512, 4 * lanes);
    input_block = even_block(inputs, taps > 1 ? std::min<int64_t>(cached / (taps * output_block), 256) : 512, lanes);
  }
  const int64_t channels =
      output_block + (is_channelwise ? output_block : input_block) * std::min(element_count(geometry.strides), taps);
  int64_t wanted = in_place[1] ? 1024 : std::clamp<int64_t>(cached * 2 / 3 / channels, 64, 512);
  // One tap uses each copy so little that it pays to have large blocks, whose sums then wait in the last cache.
  if (taps == 1 && !is_channelwise) wanted = std::max<int64_t>(wanted, 320);

  box = boxes = pixels;
  for (int axis = pixels.size() - 1; axis >= 0; --axis) {
    box[axis] = !by_winograd ? even_block(pixels[axis], wanted, 1) : axis > 0 ? WinogradSums::tile : 1;
    boxes[axis] = ceil_div(pixels[axis], box[axis]);
    wanted = boxes[axis] > 1 ? 1 : wanted / box[axis];
  }
  double volume = 1;
  for (int64_t size : span_of(box)) volume *= static_cast<double>(size);
  by_taps = taps == 1 || volume > static_cast<double>(taps * element_count(box));
  // Channelwise kernels need all their taps at once, and find them in the source however far apart.
  if (by_taps && is_channelwise) in_place[1] = true, by_taps = false;
}

WeightBlocking::WeightBlocking(const ops::Step& step, bool direct_arithmetic, int threads)
    : WeightBlocking(step, direct_arithmetic) {
  const int64_t lanes = machine().lanes(size_of(type));
  // In cycles for each pixel. Staging a vector, or transforming one, takes about four.
  const auto cost = [&](int64_t columns, int64_t rows) {
    const int64_t tasks = step.extents[0] * groups * ceil_div(outputs, columns) * ceil_div(inputs, rows);
    const double product = is_channelwise ? static_cast<double>(ceil_div(columns, lanes) * rows) / 2
                                          : Tiling::choose(rows, columns, false, 1, {type, type}).cycles();
    return static_cast<double>(ceil_div(tasks, threads)) *
           (product * static_cast<double>(by_winograd || by_taps ? 1 : taps) +
            static_cast<double>(4 * ceil_div(columns + rows, lanes)));
  };
  // Each size of block from the largest down, as far as more tasks could help.
  const auto sizes = [&](int64_t total, int64_t most) {
    std::vector<int64_t> list = {most};
    for (int64_t size = (most - 1) / lanes * lanes;
         size > 0 && ceil_div(total, size) <= ceil_div(total, most) * threads; size -= lanes)
      if (even_block(total, size, lanes) == size) list.push_back(size);
    return list;
  };
  double least = cost(output_block, input_block);
  const std::vector<int64_t> heights = sizes(inputs, input_block);
  for (int64_t columns : sizes(outputs, output_block))
    for (int64_t rows : heights)
      if (const double cycles = cost(columns, rows); cycles < least)
        least = cycles, output_block = columns, input_block = rows;

  // A copy gains nothing where a box is one run of memory already.
  for (int i = 0; i < 2 && !is_channelwise && !by_winograd; ++i) {
    const ops::Source& source = step.sources[i];
    const Dims dense = dense_strides(source.shape, channels_last_order(source.shape.size()));
    in_place[i] = source.dtype == type && source.shape[1] == (i == 0 ? output_block : input_block) && taps == 1 &&
                  source.shape[1] > 1 && pixels.back() > 1 &&
                  broadcast_strides(source.shape, source.strides, source.shape) ==
                      broadcast_strides(source.shape, dense, source.shape) &&
                  (i == 0 || (without(source.shape, 2U) == pixels && element_count(geometry.strides) == 1 &&
                              !needs_padding(geometry, source.shape, source.shape)));
  }
}

}  // namespace kiln::cpu

#include "cpu/kernels/weight_sums.hpp"

#include <cstring>

#include "base/errors.hpp"
#include "cpu/kernels/loops.hpp"
#include "cpu/kernels/product.hpp"
#include "cpu/kernels/split.hpp"
#include "ops/sources.hpp"

namespace kiln::cpu {
namespace {

/// How the work is cut. It fixes the order of the sums, so it depends on the problem alone.
struct Blocking {
  explicit Blocking(const ops::Step& step);

  const ops::Geometry& geometry;
  const DType type;
  const int64_t groups, outputs, inputs, taps;  ///< The channels are those of one group.
  const Dims pixels;                            ///< Of dy: images, and then its spatial axes.
  int64_t output_block = 0, input_block = 0;
  Dims box, boxes;  ///< The pixels that are copied at a time, and how many such boxes there are.
  Dims span;        ///< What a box reads of x.
  /// Whether x is copied anew for each tap, because the taps lie so far apart that they share little.
  bool by_taps = false;

  int64_t blocks() const { return groups * ceil_div(outputs, output_block) * ceil_div(inputs, input_block); }
  Dims span_of(Dims extents) const {
    for (int axis = 1; axis < extents.size(); ++axis)
      extents[axis] = (extents[axis] - 1) * geometry.strides[axis - 1] +
                      (geometry.kernel[axis - 1] - 1) * geometry.dilations[axis - 1] + 1;
    return extents;
  }
};

int64_t even_block(int64_t total, int64_t most, int64_t multiple) {
  return std::min(total, round_up(ceil_div(total, ceil_div(total, std::max<int64_t>(most, 1))), multiple));
}

Blocking::Blocking(const ops::Step& step)
    : geometry(step.as<ops::ConvolutionWeights>()->geometry),
      type(step.sum_type()),
      groups(step.as<ops::ConvolutionWeights>()->groups),
      outputs(step.sources[0].shape[1] / groups),
      inputs(step.sources[1].shape[1] / groups),
      taps(element_count(geometry.kernel)),
      pixels(without(step.sources[0].shape, 2U)) {
  const int64_t lanes = machine().lanes(size_of(type)), cached = machine().l2_bytes / size_of(type);
  output_block = even_block(outputs, taps > 1 ? 128 : 256, 4 * lanes);
  input_block = even_block(inputs, std::min<int64_t>(cached / 3 / (taps * output_block), 256), lanes);
  int64_t wanted = std::clamp<int64_t>(cached / 3 / (input_block + output_block), 64, 256);
  box = boxes = pixels;
  for (int axis = pixels.size() - 1; axis >= 0; --axis) {
    box[axis] = even_block(pixels[axis], wanted, 1);
    boxes[axis] = ceil_div(pixels[axis], box[axis]);
    wanted = boxes[axis] > 1 ? 1 : wanted / box[axis];
  }
  span = span_of(box);
  double volume = 1;
  for (int64_t size : span) volume *= static_cast<double>(size);
  by_taps = volume >= static_cast<double>(taps * element_count(box));
  if (by_taps) span = box;
}

class WeightSums final : public TaskRoutine {
 public:
  WeightSums(const ops::Step& step, int threads)
      : step_(step),
        cut_(step_),
        bytes_(size_of(cut_.type)),
        dy_(make_stage(0, cut_.box, cut_.output_block)),
        x_(make_stage(1, cut_.span, cut_.input_block)),
        sums_pitch_(dy_.strides.back()),
        sums_at_(reserve_scratch(cut_.input_block * cut_.taps * sums_pitch_ * bytes_)) {
    Dims line = Dims::filled(cut_.box.size() - 1, 0), steps = x_.strides;
    for (int axis = 1; axis < line.size() && !cut_.by_taps; ++axis) steps[axis] *= cut_.geometry.strides[axis - 1];
    do line_offsets_.push_back(offset_of(line, steps) * bytes_);
    while (next_index(line, subrange(cut_.box, 0, line.size())));
    tasks = step.extents[0] * cut_.blocks();
    threaded = wanted_tasks(static_cast<double>(element_count(step.extents) / step.extents[0]) *
                                static_cast<double>(element_count(cut_.pixels)) / (2 * machine().lanes()),
                            threads) > 1;
  }

  void run_task(int64_t task, const Pointer* operands, Pointer scratch) const override {
    const Dims index = index_at(task, {step_.extents[0], cut_.groups, ceil_div(cut_.outputs, cut_.output_block),
                                       ceil_div(cut_.inputs, cut_.input_block)});
    const auto block = [](int64_t number, int64_t size, int64_t total, int64_t start) {
      return Range{start + number * size, start + std::min((number + 1) * size, total)};
    };
    const Range outputs = block(index[2], cut_.output_block, cut_.outputs, index[1] * cut_.outputs),
                inputs = block(index[3], cut_.input_block, cut_.inputs, index[1] * cut_.inputs);
    const Range boxes = part_of(element_count(cut_.boxes), step_.extents[0], index[0]);
    const Pointer sums = scratch + sums_at_;
    std::memset(reinterpret_cast<void*>(sums), 0, inputs.size() * cut_.taps * sums_pitch_ * bytes_);

    const ops::Geometry& geometry = cut_.geometry;
    const int rank = cut_.box.size();
    const Dims ones = Dims::filled(rank, 1);
    Dims dy_filled, x_filled;
    for (int64_t number = boxes.first; number < boxes.end; ++number) {
      Dims start = index_at(number, cut_.boxes), extents = cut_.box;
      for (int axis = 0; axis < rank; ++axis) {
        start[axis] *= cut_.box[axis];
        extents[axis] = std::min(extents[axis], cut_.pixels[axis] - start[axis]);
      }
      copy_box(dy_, outputs, start, ones, extents, dy_filled, operands, scratch);
      const auto product = product_for(extents, inputs.size(), outputs.size());
      Dims tap = Dims::filled(rank - 1, 0);
      int64_t done = 0;
      do {
        Dims origin = start;
        Pointer x = scratch + x_.at;
        for (int axis = 1; axis < rank; ++axis) {
          origin[axis] = geometry.source_index(axis - 1, start[axis], tap[axis - 1]);
          if (!cut_.by_taps) x += tap[axis - 1] * geometry.dilations[axis - 1] * x_.strides[axis] * bytes_;
        }
        if (cut_.by_taps)
          copy_box(x_, inputs, origin, joined({1}, geometry.strides), extents, x_filled, operands, scratch);
        else if (done == 0)
          copy_box(x_, inputs, origin, ones, cut_.span_of(extents), x_filled, operands, scratch);
        const Pointer own = sums + done++ * sums_pitch_ * bytes_;
        product->made.run({x, scratch + dy_.at, reinterpret_cast<Pointer>(line_offsets_.data()), own, own});
      } while (next_index(tap, geometry.kernel));
    }
    finish({index[0], outputs.first, index[3] * cut_.input_block}, outputs.size(), inputs.size(), operands, sums);
  }

  std::string plan() const override {
    return text("{}, blocks of {} by {} channels and {} pixels",
                Tiling::choose(cut_.input_block, cut_.output_block).name(), cut_.output_block, cut_.input_block,
                element_count(cut_.box));
  }

 private:
  /// A source's copy in scratch.
  struct Stage {
    int source;
    Dims strides;  ///< Of the pixels' axes.
    int64_t bytes, at;
  };
  /// Edges and tails have kernels of their own, which are made as they are met.
  template <class Made>
  struct Met {
    Made made;
    static size_t bytes() { return 4 << 10; }
  };
  template <class Made, class Make>
  static auto meet(Cache<Met<Made>>& cache, const Dims& sizes, const Make& make) {
    Key key;
    for (int64_t size : sizes) key << size;
    return cache.get(key, [&] { return std::make_shared<const Met<Made>>(Met<Made>{make()}); });
  }

  Stage make_stage(int source, const Dims& extents, int64_t channels) {
    const int64_t pitch = source == 1 && channels < 8 ? channels : odd_lines(channels * bytes_) / bytes_;
    const int64_t bytes = element_count(extents) * pitch * bytes_;
    return {source, subrange(row_major_strides(joined(extents, {pitch})), 0, extents.size()), bytes,
            reserve_scratch(bytes)};
  }

  /// Copies the pixels from `start` on, with zeros for those outside the image. `filled` tells which part of the stage
  /// the last copy wrote: the zeros around that are still there.
  void copy_box(const Stage& stage, Range channels, const Dims& start, const Dims& steps, const Dims& extents,
                Dims& filled, const Pointer* operands, Pointer scratch) const {
    const ops::Source& source = step_.sources[stage.source];
    const Dims sizes = without(source.shape, 2U);
    Dims strides = without(source.strides, 2U), first = start, inside = extents;
    int64_t offset = channels.first * source.strides[1];
    for (int axis = 0; axis < sizes.size(); ++axis) {
      const auto below = [&](int64_t index) {
        return std::clamp<int64_t>(ceil_div(index - start[axis], steps[axis]), 0, extents[axis]);
      };
      first[axis] = below(0), inside[axis] = below(sizes[axis]) - first[axis];
      offset += (start[axis] + first[axis] * steps[axis]) * strides[axis];
      strides[axis] *= steps[axis];
    }
    if (std::exchange(filled, joined(first, inside)) != filled && inside != extents)
      std::memset(reinterpret_cast<void*>(scratch + stage.at), 0, stage.bytes);
    if (element_count(inside) == 0) return;
    const auto routine = meet(loops_, joined(inside, {channels.size(), stage.source}), [&] {
      return copier(joined(inside, {channels.size()}), in_memory(source.dtype, joined(strides, {source.strides[1]})),
                    in_memory(cut_.type, joined(stage.strides, {1})));
    });
    routine->made->run_all(std::array{operands[stage.source] + offset * size_of(source.dtype),
                                      scratch + stage.at + offset_of(first, stage.strides) * bytes_}
                               .data(),
                           0);
  }

  /// For one tap. Its rows are x's channels, its columns dy's, and the lines of the box are what a tile calls taps.
  std::shared_ptr<const Met<Product>> product_for(const Dims& extents, int64_t rows, int64_t columns) const {
    return meet(products_, joined(extents, {rows, columns}), [&] {
      const Arithmetic arithmetic{cut_.type, cut_.type};
      const int64_t depth = cut_.by_taps ? element_count(extents) : extents.back(),
                    lines = element_count(extents) / depth;
      const ProductLayout layout{
          .taps = lines > 1 ? ProductLayout::Taps::offsets : ProductLayout::Taps::none,
          .tap_count = lines,
          .a_row_stride = 1,
          .a_depth_stride = x_.strides.back() * (cut_.by_taps ? 1 : cut_.geometry.strides.back()),
          .b_depth_stride = dy_.strides.back(),
          .b_vector_stride = arithmetic.lanes(),
          .b_tap_stride = depth * dy_.strides.back(),
          .epilogue = Epilogue::adding({cut_.type, cut_.taps * sums_pitch_, 1}),
          .arithmetic = arithmetic};
      return Product(layout, Tiling::choose(rows, columns, false, 1, arithmetic), depth,
                     {Product::Order::columns_first, true});
    });
  }

  /// Applies the epilogue to a block of sums, which lie as [inputs][taps][outputs].
  void finish(const Dims& corner, int64_t outputs, int64_t inputs, const Pointer* operands, Pointer sums) const {
    const auto routine = meet(loops_, {outputs, inputs}, [&] {
      ops::Step map{ops::Loops{}, joined({1, outputs, inputs}, cut_.geometry.kernel), {}, step_.formula, step_.inputs,
                    step_.outputs};
      const Dims taps = row_major_strides(joined(cut_.geometry.kernel, {sums_pitch_}));
      map.inputs[0] = in_memory(cut_.type, joined({0, 1, cut_.taps * sums_pitch_}, subrange(taps, 0, taps.size() - 1)));
      return std::make_unique<const LoopsRoutine>(std::move(map), 1);
    });
    Pointer at[graph::max_operands] = {sums};
    for (size_t i = 1; i <= step_.inputs.size(); ++i) {
      const ops::Access& operand = i < step_.inputs.size() ? step_.inputs[i] : step_.outputs[0];
      at[i] = operands[step_.sources.size() + i] + offset_of(corner, operand.strides) * size_of(operand.dtype);
    }
    routine->made->run_all(at, 0);
  }

  const ops::Step step_;
  const Blocking cut_;
  const int64_t bytes_;  ///< Of a sum.
  const Stage dy_, x_;
  const int64_t sums_pitch_, sums_at_;
  std::vector<int64_t> line_offsets_;
  mutable Cache<Met<Copier>> loops_{8 << 20};
  mutable Cache<Met<Product>> products_{8 << 20};
};

}  // namespace

void add_weight_sums(ops::Schedule& schedule, ops::Step step) {
  // A part costs a pass over the weights, and a sum over too many boxes would drift.
  constexpr int64_t enough_tasks = 32, least_pixels = 2048, most_boxes = 256;
  const Blocking cut(step);
  const int64_t parts =
      std::max(std::min(ceil_div(enough_tasks, cut.blocks()), element_count(cut.pixels) / least_pixels),
               ceil_div(element_count(cut.boxes), most_boxes));
  const Dims order = memory_order(step.extents, step.outputs[0].strides);
  step.extents.insert(0, parts);
  for (auto* operands : {&step.inputs, &step.outputs})
    for (ops::Access& operand : *operands) operand.strides.insert(0, 0);
  if (parts == 1) return schedule.add(std::move(step));

  Dims parts_first = {0};
  for (int64_t axis : order) parts_first.push_back(axis + 1);
  const ops::Field partial = schedule.add_nest(
      {step.nest, step.extents, std::exchange(step.sources, {}), {}, {}, {}, step.nodes}, cut.type, parts_first);
  reinterpret_sum(step, cut.type, [](expr::Expr sum) { return reduce(expr::Reducer::sum, sum); });
  step.inputs[0] = partial.operands[0];
  step.nest = ops::Loops{1U};
  add_loops(schedule, std::move(step));
}

std::unique_ptr<TaskRoutine> make_weight_sums(const ops::Step& step, int threads) {
  return std::make_unique<WeightSums>(step, threads);
}

}  // namespace kiln::cpu

#include "cpu/kernels/weight_sums.hpp"

#include <bit>
#include <cmath>
#include <cstring>

#include "base/errors.hpp"
#include "cpu/kernels/channel_sums.hpp"
#include "cpu/kernels/image_stage.hpp"
#include "cpu/kernels/split.hpp"
#include "cpu/kernels/weight_blocking.hpp"
#include "cpu/kernels/winograd_sums.hpp"
#include "ops/sources.hpp"

namespace kiln::cpu {
namespace {

class WeightSums final : public TaskRoutine {
 public:
  WeightSums(const ops::Step& step, int threads, bool direct_arithmetic)
      : step_(step),
        cut_(step_, direct_arithmetic, threads),
        bytes_(size_of(cut_.type)),
        joins_taps_(!cut_.is_channelwise && !cut_.by_taps && !cut_.by_winograd && cut_.inputs < machine().lanes() &&
                    cut_.inputs == cut_.input_block && cut_.geometry.dilations.back() == 1),
        dy_(step.sources[0], ones(), cut_.box, cut_.in_place[0] ? 0 : padded(cut_.output_block), cut_.type),
        x_(step.sources[1], cut_.by_taps ? joined({1}, cut_.geometry.strides) : ones(), cut_.span_of(cut_.box),
           cut_.in_place[1] ? 0
           : joins_taps_    ? cut_.inputs
                            : padded(cut_.is_channelwise ? cut_.output_block : cut_.input_block),
           cut_.type),
        dy_at_(reserve_scratch(dy_.bytes)),
        x_at_(reserve_scratch(x_.bytes)) {
    // The sums lie in the order of the output, but that their outputs are innermost.
    const Dims& wanted = step.outputs[0].strides;
    const Dims shape = joined({padded(cut_.output_block), cut_.input_block}, cut_.geometry.kernel),
               taps = subrange(identity_order(shape.size()), 2, shape.size());
    sums_strides_ = dense_strides(
        shape, joins_taps_ || wanted[2] < wanted.back() ? joined(taps, {1, 0}) : joined(joined({1}, taps), {0}));
    sums_bytes_ = element_count(shape) * bytes_;
    sums_at_ = reserve_scratch(sums_bytes_);
    if (cut_.by_winograd)
      winograd_at_ = reserve_scratch(WinogradSums::scratch_bytes(cut_.output_block, cut_.input_block));

    Dims line = Dims::filled(cut_.box.size() - 1, 0), steps = x_.strides;
    for (int axis = 1; axis < line.size() && !cut_.by_taps; ++axis) steps[axis] *= cut_.geometry.strides[axis - 1];
    do line_offsets_.push_back(offset_of(line, steps) * bytes_);
    while (next_index(line, subrange(cut_.box, 0, line.size())));
    tasks = step.extents[0] * element_count(cut_.blocks());
    threaded = wanted_tasks(static_cast<double>(element_count(without(step.extents, 1U))) *
                                static_cast<double>(element_count(cut_.pixels)) / (2 * machine().lanes()),
                            threads) > 1;
  }

  void run_task(int64_t task, const Pointer* operands, Pointer scratch) const override {
    const Dims index = index_at(task, joined({step_.extents[0]}, cut_.blocks()));
    const auto block = [&](int64_t number, int64_t size, int64_t total) {
      return Range{index[1] * total + number * size, index[1] * total + std::min((number + 1) * size, total)};
    };
    const Range outputs = block(index[2], cut_.output_block, cut_.outputs),
                inputs = cut_.is_channelwise ? outputs : block(index[3], cut_.input_block, cut_.inputs),
                boxes = part_of(element_count(cut_.boxes), step_.extents[0], index[0]);
    const auto channel = [&](int source, Range channels) {
      return operands[source] +
             channels.first * step_.sources[source].strides[1] * size_of(step_.sources[source].dtype);
    };
    const Task work{boxes, channel(0, outputs), channel(1, inputs), outputs.size(), inputs.size(), scratch};
    cut_.by_winograd ? sum_by_winograd(work) : sum_directly(work);
    finish({index[0], outputs.first, index[3] * cut_.input_block}, outputs.size(), inputs.size(), operands,
           scratch + sums_at_);
  }

  std::string plan() const override {
    if (cut_.is_channelwise)
      return text("channel lanes, blocks of {} channels and {} pixels", cut_.output_block, element_count(cut_.box));
    return text("{}, blocks of {} by {} channels, {}", tiling_of(cut_.output_block, cut_.input_block).name(),
                cut_.output_block, cut_.input_block,
                cut_.by_winograd ? "Winograd F(4, 3)" : text("{} pixels", element_count(cut_.box)));
  }

 private:
  using Box = ImageStage::Box;
  struct Task {
    Range boxes;
    Pointer dy, x;  ///< At the block's first channels.
    int64_t outputs, inputs;
    Pointer scratch;
  };
  struct Boxes {
    Box dy, x;
  };

  int64_t joined_taps() const { return joins_taps_ ? cut_.geometry.kernel.back() : 1; }
  Tiling tiling_of(int64_t outputs, int64_t inputs) const {
    return Tiling::choose(inputs * joined_taps(), outputs, false, 1, {cut_.type, cut_.type});
  }
  Dims ones() const { return Dims::filled(cut_.box.size(), 1); }
  int64_t padded(int64_t channels) const { return odd_lines(channels * bytes_) / bytes_; }

  /// x's box starts at the given tap.
  Boxes locate(const Task& task, int64_t number, int64_t tap = 0) const {
    const auto [start, extents] = cut_.box_at(number);
    const Dims index = index_at(tap, cut_.geometry.kernel);
    Dims origin = start;
    for (int axis = 0; axis < index.size(); ++axis)
      origin[axis + 1] = cut_.geometry.source_index(axis, start[axis + 1], index[axis]);
    return {dy_.locate(task.dy, task.outputs, start, extents),
            x_.locate(task.x, task.inputs, origin, cut_.span_of(extents))};
  }

  void sum_directly(const Task& task) const {
    std::memset(reinterpret_cast<void*>(task.scratch + sums_at_), 0, sums_bytes_);
    cut_.is_channelwise ? sum_across_channels(task) : sum_by_products(task);
  }

  void sum_by_winograd(const Task& task) const {
    const auto sums = winograd_.get({task.outputs, task.inputs}, {task.boxes.size()}, [&] {
      return WinogradSums(step_, task.outputs, task.inputs, task.boxes.size(), sums_strides_);
    });
    if (sums->run(task.boxes.first, task.dy, task.x, task.scratch + sums_at_, task.scratch + winograd_at_)) return;
    // The finite results are kept, so that their bits don't depend on the block.
    const std::span results(reinterpret_cast<float*>(task.scratch + sums_at_), sums_bytes_ / float_bytes);
    auto* const kept = reinterpret_cast<float*>(task.scratch + winograd_at_);
    std::ranges::copy(results, kept);
    sum_directly(task);
    std::transform(results.begin(), results.end(), kept, results.begin(),
                   [](float direct, float transformed) { return std::isfinite(transformed) ? transformed : direct; });
  }

  void sum_across_channels(const Task& task) const {
    for (int64_t number = task.boxes.first; number < task.boxes.end; ++number) {
      const Boxes own = locate(task, number);
      const auto kernels =
          channel_sums_.get(joined(own.dy.extents, {task.outputs}), joined(own.x.first, own.x.inside), [&] {
            return ChannelSums({cut_.geometry,
                                static_cast<int>(cut_.inputs),
                                task.outputs,
                                own.dy.extents,
                                own.x.first,
                                own.x.inside,
                                {dy_.dtype, dy_.strides},
                                {x_.dtype, x_.strides},
                                sums_strides_});
          });
      // The kernels skip the padding, so it needs no zeros.
      kernels->run(dy_.stage(own.dy, &own.dy, task.scratch + dy_at_), x_.stage(own.x, &own.x, task.scratch + x_at_),
                   task.scratch + sums_at_);
    }
  }

  /// Each round stages x once: for a box, or for one tap of it. Its first tiles fetch the next round's pixels.
  void sum_by_products(const Task& task) const {
    const int64_t rounds = cut_.by_taps ? cut_.taps : 1;
    const Tiling tiling = tiling_of(task.outputs, task.inputs);
    Dims tap_steps = subrange(x_.strides, 1, x_.strides.size());
    for (int axis = 0; axis < tap_steps.size(); ++axis)
      tap_steps[axis] *= cut_.by_taps ? 0 : cut_.geometry.dilations[axis];

    std::optional<Box> last;
    Boxes next = locate(task, task.boxes.first);
    Pointer dy = 0;
    for (int64_t round = task.boxes.first * rounds; round < task.boxes.end * rounds; ++round) {
      const Boxes own = std::exchange(next, locate(task, (round + 1) / rounds, (round + 1) % rounds));
      if (round % rounds == 0) dy = dy_.stage(own.dy, nullptr, task.scratch + dy_at_);
      const Pointer x = x_.stage(own.x, last ? &*last : nullptr, task.scratch + x_at_);
      last = own.x;
      const auto product = products_.get(own.dy.extents, {tiling.rows, tiling.columns},
                                         [&] { return make_product(own.dy.extents, tiling); });
      ImageStage::Columns columns;
      dy_.add_columns(next.dy, columns);
      x_.add_columns(next.x, columns);
      std::span<ImageStage::Column> unfetched(columns.list.data(), columns.count);
      const int64_t width = width_of(own.dy.extents),
                    rows_a_tile = element_count(own.dy.extents) / width * (width / TileKernelSpec::unroll);
      for (int64_t tap = round % rounds; tap < round % rounds + cut_.taps / rounds; tap += joined_taps()) {
        const Dims index = index_at(tap, cut_.geometry.kernel);
        run_tiles(*product, tiling, x + offset_of(index, tap_steps) * bytes_, dy,
                  task.scratch + sums_at_ + offset_of(joined({0, 0}, index), sums_strides_) * bytes_, unfetched,
                  rows_a_tile);
      }
    }
  }

  /// Each tile can fetch `rows_a_tile` rows of one of the columns.
  void run_tiles(const Product& product, const Tiling& tiling, Pointer x, Pointer dy, Pointer sums,
                 std::span<ImageStage::Column>& unfetched, int64_t rows_a_tile) const {
    for (int64_t strip = 0; strip < tiling.column_tiles(); ++strip) {
      for (int64_t tile = 0; tile < tiling.row_tiles();) {
        Product::Block block{.row_tiles = {tile, tiling.row_tiles()},
                             .column_tiles = {strip, strip + 1},
                             .prefetch = dy,
                             .prefetch_step = 0};
        if (!unfetched.empty() && rows_a_tile > 0) {
          auto& [start, rows, step] = unfetched.front();
          block.row_tiles.end = std::min(block.row_tiles.end, tile + ceil_div(rows, rows_a_tile));
          const int64_t fetched = block.row_tiles.size() * rows_a_tile;
          block.prefetch = std::exchange(start, start + fetched * step), block.prefetch_step = step;
          if ((rows -= fetched) <= 0) unfetched = unfetched.subspan(1);
        }
        const int64_t row = tiling.first_row(tile) * bytes_, column = strip * tiling.tile_columns() * bytes_;
        const Pointer corner = sums + row * sums_strides_[1] + column;
        product.run({x + row, dy + column, reinterpret_cast<Pointer>(line_offsets_.data()), corner, corner}, block);
        tile = block.row_tiles.end;
      }
    }
  }

  /// Of a line of the box. With no taps between them, the lines join.
  int64_t width_of(const Dims& box) const { return cut_.by_taps ? element_count(box) : box.back(); }

  /// The rows are x's channels, the columns dy's, and the lines of the box are what a tile calls taps.
  Product make_product(const Dims& extents, const Tiling& tiling) const {
    const int64_t width = width_of(extents), lines = element_count(extents) / width;
    return {
        {.taps = lines > 1 ? ProductLayout::Taps::offsets : ProductLayout::Taps::none,
         .tap_count = lines,
         .a_row_stride = 1,
         .a_depth_stride = x_.strides.back() * (cut_.by_taps ? 1 : cut_.geometry.strides.back()),
         .b_depth_stride = dy_.strides.back(),
         .b_vector_stride = tiling.arithmetic.lanes(),
         .b_tap_stride = width * dy_.strides.back(),
         .epilogue = Epilogue::adding({cut_.type, sums_strides_[1], 1}),
         .arithmetic = tiling.arithmetic},
        tiling,
        width,
        {.streams_are_cached = sums_bytes_ <= machine().l2_bytes / 3, .prefetched_lines = ImageStage::fetched_lines}};
  }

  /// Applies the epilogue to a block of sums.
  void finish(const Dims& corner, int64_t outputs, int64_t inputs, const Pointer* operands, Pointer sums) const {
    const auto routine = finishes_.get({outputs, inputs}, {}, [&] {
      ops::Step map{ops::Loops{}, joined({1, outputs, inputs}, cut_.geometry.kernel), {}, step_.formula, step_.inputs,
                    step_.outputs};
      map.inputs[0] = in_memory(cut_.type, joined({0}, sums_strides_));
      if (cut_.is_channelwise) {
        // The first axis becomes the groups. A lane of the sums is an input, and the member is the output.
        map.extents[0] = outputs / cut_.inputs, map.extents[1] = map.extents[2] = cut_.inputs;
        for (auto* accesses : {&map.inputs, &map.outputs})
          for (ops::Access& access : *accesses) access.strides[0] = cut_.inputs * access.strides[1];
        std::swap(map.inputs[0].strides[1], map.inputs[0].strides[2]);
      }
      return std::make_unique<const LoopsRoutine>(std::move(map), 1);
    });
    Pointer at[graph::max_operands] = {sums};
    for (size_t i = 1; i <= step_.inputs.size(); ++i) {
      const ops::Access& operand = i < step_.inputs.size() ? step_.inputs[i] : step_.outputs[0];
      at[i] = operands[step_.sources.size() + i] + offset_of(corner, operand.strides) * size_of(operand.dtype);
    }
    (*routine)->run_all(at, 0);
  }

  const ops::Step step_;
  const WeightBlocking cut_;
  const int64_t bytes_;    ///< Of a sum.
  const bool joins_taps_;  ///< Whether a row of taps continues x's few channels, and so gives a tile more rows.
  const ImageStage dy_, x_;
  const int64_t dy_at_, x_at_;
  Dims sums_strides_;  ///< Over a block's [outputs, inputs, kernel...].
  int64_t sums_bytes_ = 0, sums_at_ = 0, winograd_at_ = 0;
  std::vector<int64_t> line_offsets_;
  MadeWhenMet<Copier> finishes_;
  MadeWhenMet<Product> products_;
  MadeWhenMet<ChannelSums> channel_sums_;
  MadeWhenMet<WinogradSums> winograd_;
};

}  // namespace

void use_weight_sums_if_quicker(ops::Step& step) {
  const int last = step.extents.size() - 1;
  if (!step.as<ops::Matmul>() || step.sources.size() > 2) return;
  const ops::Source a = step.sources[0], b = step.sources[1];
  const int64_t rows = step.extents[last - 1], columns = step.extents[last], depth = a.shape[last];
  if (b.packed || a.dtype != f32 || b.dtype != f32 || rows * columns != element_count(step.extents) ||
      a.strides[last - 1] != 1 || b.strides[last] != 1 || std::min(rows, columns) < machine().lanes() || depth < 128)
    return;
  // Where each element is used this often, whole copies of the operands are as good as free.
  if (rows * columns >= 192 * (rows + columns)) return;
  step.nest = ops::ConvolutionWeights{{{1}, {1}, {1}, {0}}};
  step.extents = {columns, rows, 1};
  step.sources = {{{b.buffer, f32, b.offset, {0, 1, b.strides[last - 1]}}, {1, columns, depth}},
                  {{a.buffer, f32, a.offset, {0, 1, a.strides[last]}}, {1, rows, depth}}};
  for (auto* operands : {&step.inputs, &step.outputs})
    for (ops::Access& operand : *operands) operand.strides = {operand.strides[last], operand.strides[last - 1], 0};
}

void add_weight_sums(ops::Schedule& schedule, ops::Step step, bool direct_arithmetic) {
  // What is not staged box by box needs contiguous channels.
  const WeightBlocking given(step, direct_arithmetic);
  for (int i = 0; i < 2; ++i) {
    ops::Source& source = step.sources[i];
    const bool is_readable = source.strides[1] == 1 && (!given.by_winograd || source.dtype == f32);
    if (is_readable || !(given.by_winograd || given.in_place[i])) continue;
    const ops::Access copy = schedule.temporary(f32, source.shape, channels_last_order(source.shape.size()));
    schedule.store_into(ops::Field::load(source, source.shape), copy);
    source = {copy, source.shape};
  }
  const WeightBlocking cut(step, direct_arithmetic);
  // A part costs a pass over the weights, and a sum over too many boxes would drift.
  constexpr int64_t enough_tasks = 32, most_pixels = 1 << 16;
  const int64_t pixels = element_count(cut.pixels), least_pixels = cut.is_channelwise ? 512
                                                                   : cut.by_winograd  ? 4096
                                                                                      : 2048;
  const auto parts = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(
      std::clamp(std::min(ceil_div(enough_tasks, element_count(cut.blocks())), pixels / least_pixels),
                 ceil_div(pixels, most_pixels), element_count(cut.boxes)))));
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

std::unique_ptr<TaskRoutine> make_weight_sums(const ops::Step& step, int threads, bool direct_arithmetic) {
  return std::make_unique<WeightSums>(step, threads, direct_arithmetic);
}

}  // namespace kiln::cpu

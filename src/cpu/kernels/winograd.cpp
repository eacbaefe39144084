#include "cpu/kernels/winograd.hpp"

#include <cmath>
#include <cstring>

#include "base/errors.hpp"
#include "cpu/kernels/contraction_problem.hpp"
#include "cpu/kernels/loops.hpp"
#include "cpu/kernels/product.hpp"
#include "cpu/kernels/winograd_formulas.hpp"

namespace kiln::cpu {
namespace {

using expr::Op;

constexpr int most_points = 36;
/// A longer unbroken sum would exceed the error bound.
constexpr int64_t most_terms = 320;

/// Computes a transform's nodes in their own order, and hands each result over as soon as it is there.
void emit_transform(Builder& builder, const expr::Formula& formula, const std::function<Reg(int)>& operand,
                    const std::function<void(int, Reg)>& result) {
  NodeValues values(formula.nodes.size());
  for (int id = 0; id < std::ssize(formula.nodes); ++id) {
    emit_node(builder, formula, id, {&values, 1},
              [&](int load, int) { return operand(static_cast<int>(formula.nodes[load].bits)); });
    if (const auto found = std::ranges::find(formula.results, id); found != formula.results.end())
      result(static_cast<int>(found - formula.results.begin()), values[id]);
  }
}

/// Finishes one tile's outputs.
struct OutputKernelSpec {
  int tile, height, width;  ///< At the image's edge, a tile has fewer outputs.
  int tail;
  int64_t point_bytes;
  bool prefetches;
  bool repairs;  ///< Whether results that are not finite are replaced by direct sums.

  enum Argument {
    vectors,
    has_tail,
    products,
    verdict,
    direct_sums,
    first_stream
  };  // Then an address and a line's step for each stream.
};

KernelPointer output_kernel(const OutputKernelSpec& spec, const Epilogue& epilogue, int64_t direct_row_bytes) {
  using Spec = OutputKernelSpec;
  Key key;
  key << spec.tile << spec.height << spec.width << spec.tail << spec.point_bytes << spec.prefetches << spec.repairs
      << direct_row_bytes << epilogue;
  return cached_kernel("winograd_output", key, [&](Builder& b) {
    const expr::Formula formula = winograd_output_formula(spec.tile);
    const int lanes = machine().lanes();
    const Reg zero = b.constant(f32, 0), products = b.variable(b.argument(Spec::products)),
              direct = b.variable(b.argument(Spec::direct_sums));
    const Reg verdict = b.variable(zero);  // Turns NaN if a result is not finite.
    std::vector<Reg> streams;
    for (int i = 0; i < std::ssize(epilogue.streams); ++i)
      streams.push_back(b.variable(b.argument(Spec::first_stream + 2 * i)));

    const auto vector = [&](int count) {
      std::vector<Reg> line = streams;
      std::vector<Epilogue::Slot> slots;
      Reg total;
      emit_transform(
          b, formula,
          [&](int point) {
            return b.load(f32, {products, point * spec.point_bytes}, lanes);
          },
          [&](int output, Reg value) {
            const int row = output / spec.tile, column = output % spec.tile;
            if (row >= spec.height || column >= spec.width) return;
            total = total ? b.op(Op::add, f32, total, value) : value;
            if (spec.repairs) {
              const Reg is_finite = b.op(Op::equal, boolean, b.op(Op::mul, f32, value, zero), zero);
              value = b.op(Op::select, f32, is_finite, value, b.load(f32, {direct, output * direct_row_bytes}, count));
            }
            slots.push_back({value, column, 0, count});
            if (spec.prefetches)
              b.prefetch({line.back(), (column + 2 * spec.tile) * epilogue.streams.back().row_bytes()}, 2);
            if (column + 1 < spec.width) return;
            epilogue.emit(b, line, std::exchange(slots, {}));
            for (int i = 0; i < std::ssize(line); ++i)
              line[i] = b.scalar_op(Op::add, line[i], b.argument(Spec::first_stream + 2 * i + 1));
          });
      b.update(verdict, Op::fma, count < lanes ? keep_lanes(b, f32, total, 0, count, zero) : total, zero, verdict);
      for (const Reg pointer : {products, direct}) b.advance(pointer, lanes * float_bytes);
      for (size_t i = 0; i < streams.size(); ++i) b.advance(streams[i], lanes * epilogue.streams[i].lane_bytes());
    };
    b.loop(b.argument(Spec::vectors), [&] { vector(lanes); });
    if (spec.tail) b.when(b.argument(Spec::has_tail), [&] { vector(spec.tail); });
    b.store(f32, {b.argument(Spec::verdict)}, Accumulator(b, expr::Reducer::sum, f32).across_lanes(verdict, lanes), 1);
  });
}

/// Transforms panels of packed weights, each of `run` elements for a tap, into points that lie `pitch` apart.
ops::Step weights_step(int tile, int64_t panels, int64_t run, int64_t pitch, const ops::Access& from,
                       const ops::Access& to) {
  const int64_t points = int64_t{tile + 2} * (tile + 2);
  ops::Step step{ops::Loops{}, {panels, run}, {}, winograd_weights_formula(tile)};
  for (int64_t tap = 0; tap < 9; ++tap)
    step.inputs.push_back({from.buffer, f32, from.offset + tap * run, {9 * run, 1}});
  for (int64_t point = 0; point < points; ++point)
    step.outputs.push_back({to.buffer, f32, to.offset + point * pitch, {points * pitch, 1}});
  return step;
}

class Winograd final : public TaskRoutine {
 public:
  Winograd(const ops::Step& step, int threads)
      : step_(step),
        geometry_(step.as<ops::Convolution>()->geometry),
        side_(static_cast<int>(step.sources[2].shape[2])),
        tile_(side_ - 2),
        points_(side_ * side_),
        channels_(x_.shape[1]),
        lanes_(machine().lanes()),
        slice_(round_up(ceil_div(channels_, ceil_div(channels_, most_terms)), lanes_)),
        owns_weights_(!step.sources[2].packed),
        weights_pitch_((channels_ + owns_weights_) * lanes_),
        grid_{step.extents[0], ceil_div(step.extents[2], tile_), ceil_div(step.extents[3], tile_)},
        tiling_(Tiling::choose(element_count(grid_), step.extents[1], false, threads)),
        stream_steps_(stream_steps(step)),
        epilogue_(Epilogue::of(step, 3, 1)) {
    choose_tasks(threads);
    const int64_t most_tiles = ceil_div(tiling_.row_tiles(), row_parts_) * tiling_.tile_rows;
    input_pitch_ = round_up(channels_, lanes_) % 256 ? round_up(channels_, lanes_) : round_up(channels_, lanes_) + 16;
    product_pitch_ = strips_ * tiling_.tile_columns();
    input_point_bytes_ = odd_lines(most_tiles * input_pitch_ * float_bytes);
    product_point_bytes_ = odd_lines(most_tiles * product_pitch_ * float_bytes);
    inputs_at_ = reserve_scratch(points_ * input_point_bytes_);
    products_at_ = reserve_scratch(points_ * product_point_bytes_);
    zeros_at_ = reserve_scratch(channels_ * float_bytes);
    direct_at_ = reserve_scratch(tile_ * tile_ * product_pitch_ * float_bytes);

    if (owns_weights_) {
      weights_at_ = reserve_scratch(tiling_.tile_vectors * points_ * weights_pitch_ * float_bytes);
      weights_routine_.emplace(
          weights_step(tile_, 1, channels_ * lanes_, weights_pitch_, in_memory(f32, {}), in_memory(f32, {})), 1);
    }

    // The product covers whole vectors: the weights' last panel is filled up with zeros.
    Tiling whole_vectors = tiling_;
    whole_vectors.columns = round_up(tiling_.columns, lanes_);
    const Stream products{f32, product_pitch_, 1};
    for (int64_t first = 0; first < channels_; first += slice_)
      slices_.push_back(Product({.a_row_stride = input_pitch_,
                                 .b_depth_stride = lanes_,
                                 .b_vector_stride = points_ * weights_pitch_,
                                 .b_padded = true,
                                 .epilogue = first == 0 ? Epilogue::plain(products) : Epilogue::adding(products)},
                                whole_vectors, std::min(slice_, channels_ - first), {Product::Order::streaming, true}));
    input_kernel_ = winograd_transform(winograd_input_formula(tile_), side_, tile_, channels_, input_point_bytes_,
                                       is_streamed() ? tile_ * channels_ * float_bytes : 0);
    for (const bool last_row : {false, true})
      for (const bool last_column : {false, true})
        if ((last_row || grid_[1] > 1) && (last_column || grid_[2] > 1))
          output_kernels_[last_row][last_column] = finisher(last_row, last_column, false);
  }

  void run_task(int64_t task, const Pointer* operands, Pointer scratch) const override {
    const Range row_tiles = part_of(tiling_.row_tiles(), row_parts_, task % row_parts_),
                tiles = tiling_.rows_of(row_tiles);
    const Range column_tiles = part_of(tiling_.column_tiles(), column_parts_, task / row_parts_);
    transform_inputs(tiles, operands[0], scratch);

    const int64_t point_step = weights_pitch_ * float_bytes, strip_step = points_ * point_step * tiling_.tile_vectors;
    for (int64_t strip = column_tiles.first; strip < column_tiles.end; strip += strips_) {
      const Range strips{strip, std::min(strip + strips_, column_tiles.end)};
      const auto weights_of = [&](int64_t first) {
        return owns_weights_ ? scratch + weights_at_ : operands[2] + first * strip_step;
      };
      if (owns_weights_) transform_strip(tiling_.columns_of(strips), operands[1], scratch);
      multiply({row_tiles, strips}, weights_of(strip),
               weights_of(strips.end < column_tiles.end ? strips.end : column_tiles.first), scratch);
      transform_outputs(tiles, tiling_.columns_of(strips), operands, scratch);
    }
  }

  std::string plan() const override {
    return text("Winograd F({}, 3), {}, blocks of {} tiles by {}", tile_, tiling_.name(),
                ceil_div(tiling_.rows, row_parts_), product_pitch_);
  }

 private:
  void choose_tasks(int threads) {
    // Each block of tiles reads all the weights again, and each block of columns transforms the input again.
    const int64_t cached_tiles = machine().l2_bytes / 2 / (points_ * channels_ * float_bytes);
    const int64_t wanted = wanted_tasks(tiling_.cycles() * static_cast<double>(points_ * channels_), threads);
    row_parts_ = std::min(tiling_.row_tiles(), ceil_div(tiling_.rows, std::clamp<int64_t>(cached_tiles, 28, 48)));
    if (owns_weights_) row_parts_ = 1;
    if (wanted > 1 && row_parts_ < threads)
      column_parts_ = std::min(tiling_.column_tiles(), ceil_div(threads, row_parts_));
    if (wanted > 1 && (!owns_weights_ || column_parts_ < threads))
      row_parts_ = balanced_parts(row_parts_, {row_parts_, tiling_.row_tiles() + 1}, column_parts_, threads);
    strips_ = std::min<int64_t>(owns_weights_ ? 1 : 2, tiling_.column_tiles());
    tasks = row_parts_ * column_parts_;
    threaded = wanted > 1;
  }

  /// Whether the images may come from memory, so that each tile should ask for a later one's pixels.
  bool is_streamed() const {
    return (element_count(x_.shape) + element_count(step_.extents)) * float_bytes > machine().l3_bytes / 8;
  }

  KernelPointer finisher(bool last_row, bool last_column, bool repairs) const {
    const auto outputs = [&](bool last, int64_t size) {
      return last ? static_cast<int>((size - 1) % tile_) + 1 : tile_;
    };
    return output_kernel({tile_, outputs(last_row, step_.extents[2]), outputs(last_column, step_.extents[3]),
                          static_cast<int>(tiling_.columns % lanes_), product_point_bytes_, is_streamed(), repairs},
                         epilogue_, product_pitch_ * float_bytes);
  }

  /// The addresses of the square of pixels that a tile reads.
  void list_pixels(const Dims& index, Pointer data, Pointer zeros, Pointer* pixels) const {
    list_square(x_, {index[0], index[1] * tile_ - geometry_.pad_before[0], index[2] * tile_ - geometry_.pad_before[1]},
                side_, data, zeros, pixels);
  }

  /// Each product fetches the next one's weights, and the last those of the next strips.
  void multiply(Product::Block block, Pointer weights, Pointer next_weights, Pointer scratch) const {
    const Product::Addresses steps = {input_point_bytes_, weights_pitch_ * float_bytes, 0, product_point_bytes_};
    block.repeat_steps = &steps;
    for (int64_t point = 0; point < points_; point += block.repeats) {
      block.repeats = slices_.size() == 1 && point == 0 ? points_ - 1 : 1;
      const Pointer own = weights + point * steps[TileKernelSpec::b],
                    products = scratch + products_at_ + point * product_point_bytes_;
      for (int64_t first = 0; first < channels_; first += slice_) {
        const Pointer slice = own + first * lanes_ * float_bytes;
        block.prefetch = first + slice_ < channels_ ? slice + slice_ * lanes_ * float_bytes
                         : point + 1 < points_      ? own + steps[TileKernelSpec::b]
                                                    : next_weights;
        slices_[first / slice_].run(
            {scratch + inputs_at_ + point * input_point_bytes_ + first * float_bytes, slice, 0, products, products},
            block);
      }
    }
  }

  void transform_strip(Range columns, Pointer packed, Pointer scratch) const {
    Pointer at[9 + most_points];
    for (int64_t column = columns.first; column < columns.end; column += lanes_) {
      for (int tap = 0; tap < 9; ++tap) at[tap] = packed + (column * 9 + tap * lanes_) * channels_ * float_bytes;
      for (int point = 0; point < points_; ++point)
        at[9 + point] = scratch + weights_at_ +
                        ((column - columns.first) / lanes_ * points_ + point) * weights_pitch_ * float_bytes;
      weights_routine_->run_all(at, 0);
    }
  }

  void transform_inputs(Range tiles, Pointer data, Pointer scratch) const {
    std::memset(reinterpret_cast<void*>(scratch + zeros_at_), 0, channels_ * float_bytes);
    int64_t arguments[1 + most_points];
    Dims index = index_at(tiles.first, grid_);
    for (int64_t tile = 0; tile < tiles.size(); ++tile, next_index(index, grid_)) {
      arguments[0] = scratch + inputs_at_ + tile * input_pitch_ * float_bytes;
      list_pixels(index, data, scratch + zeros_at_, arguments + 1);
      (*input_kernel_)(arguments);
    }
  }

  void transform_outputs(Range tiles, Range columns, const Pointer* operands, Pointer scratch) const {
    using Spec = OutputKernelSpec;
    float verdict = 0;
    int64_t arguments[Spec::first_stream + 2 * Product::max_operands] = {
        columns.size() / lanes_, columns.size() % lanes_, 0, reinterpret_cast<Pointer>(&verdict), scratch + direct_at_};
    Dims index = index_at(tiles.first, grid_);
    for (int64_t tile = 0; tile < tiles.size(); ++tile, next_index(index, grid_)) {
      arguments[Spec::products] = scratch + products_at_ + tile * product_pitch_ * float_bytes;
      for (size_t i = 0; i < stream_steps_.size(); ++i) {
        const Dims& steps = stream_steps_[i];
        arguments[Spec::first_stream + 2 * i] = operands[first_stream(step_) + i] + index[0] * steps[0] +
                                                columns.first * steps[1] +
                                                (index[1] * steps[2] + index[2] * steps[3]) * tile_;
        arguments[Spec::first_stream + 2 * i + 1] = steps[2];
      }
      const bool last_row = index[1] + 1 == grid_[1], last_column = index[2] + 1 == grid_[2];
      (*output_kernels_[last_row][last_column])(arguments);
      if (std::isnan(verdict)) [[unlikely]] {
        sum_directly(index, columns, operands, scratch);
        (*finisher(last_row, last_column, true))(arguments);
      }
    }
  }

  /// The transforms spread a NaN or an infinity over the whole tile; direct sums say which outputs really have one.
  void sum_directly(const Dims& index, Range columns, const Pointer* operands, Pointer scratch) const {
    Pointer pixels[most_points], taps[most_points * 9];
    list_pixels(index, operands[0], scratch + zeros_at_, pixels);
    for (int output = 0; output < tile_ * tile_; ++output)
      for (int tap = 0; tap < 9; ++tap)
        taps[output * 9 + tap] = pixels[(output / tile_ + tap / 3) * side_ + output % tile_ + tap % 3];
    const ProductLayout layout{.taps = ProductLayout::Taps::lists,
                               .tap_count = 9,
                               .b_depth_stride = lanes_,
                               .b_vector_stride = 9 * channels_ * lanes_,
                               .b_tap_stride = channels_ * lanes_,
                               .list_length = 9,
                               .b_padded = true,
                               .epilogue = Epilogue::plain({f32, product_pitch_, 1})};
    Product(layout, Tiling::choose(tile_ * tile_, columns.size(), true), channels_, {})
        .run({0, operands[1] + columns.first * 9 * channels_ * float_bytes, reinterpret_cast<Pointer>(taps),
              scratch + direct_at_});
  }

  const ops::Step step_;
  const ops::Source& x_ = step_.sources[0];
  const ops::Geometry geometry_;
  const int side_, tile_, points_;
  const int64_t channels_, lanes_, slice_;  ///< The channels are summed a slice at a time.
  const bool owns_weights_;      ///< Whether each strip of weights is transformed into scratch when it is needed.
  const int64_t weights_pitch_;  ///< Between the points of a panel.
  const Dims grid_;              ///< Of tiles: images, rows and columns.
  const Tiling tiling_;
  const std::vector<Dims> stream_steps_;
  const Epilogue epilogue_;
  int64_t row_parts_ = 1, column_parts_ = 1, strips_ = 1;
  int64_t input_pitch_ = 0, product_pitch_ = 0, input_point_bytes_ = 0, product_point_bytes_ = 0;
  int64_t inputs_at_ = 0, products_at_ = 0, zeros_at_ = 0, direct_at_ = 0;
  int64_t weights_at_ = 0;
  std::optional<LoopsRoutine> weights_routine_;
  std::vector<Product> slices_;
  KernelPointer input_kernel_, output_kernels_[2][2];
};

}  // namespace

KernelPointer winograd_transform(const expr::Formula& formula, int side, int tile, int64_t channels,
                                 int64_t point_bytes, int64_t lookahead) {
  Key key;
  return cached_kernel("winograd_input", key << formula << tile << channels << point_bytes << lookahead,
                       [&](Builder& b) {
                         const int lanes = machine().lanes();
                         const Reg offset = b.variable(b.scalar(0)), target = b.variable(b.argument(0));
                         const auto vector = [&](int count) {
                           emit_transform(
                               b, formula,
                               [&](int pixel) {
                                 const Address address{b.argument(1 + pixel), 0, offset};
                                 if (lookahead && pixel % side >= side - tile) b.prefetch(address + lookahead, 2);
                                 return b.load(f32, address, count);
                               },
                               [&](int point, Reg value) {
                                 b.store(f32, {target, point * point_bytes}, value, lanes);
                               });
                           b.advance(offset, lanes * float_bytes);
                           b.advance(target, lanes * float_bytes);
                         };
                         b.loop(b.scalar(channels / lanes), [&] { vector(lanes); });
                         if (channels % lanes) vector(static_cast<int>(channels % lanes));
                       });
}

void list_square(const ops::Source& image, const std::array<int64_t, 3>& corner, int side, Pointer data, Pointer zeros,
                 Pointer* pixels) {
  // Copies, which the stores below can't be thought to change.
  const auto [number, top, left] = corner;
  const int64_t height = image.shape[2], width = image.shape[3];
  const int64_t line_step = image.strides[2] * float_bytes, pixel_step = image.strides[3] * float_bytes;
  Pointer line = data + number * image.strides[0] * float_bytes + top * line_step;
  for (int64_t y = top; y < top + side; ++y, line += line_step) {
    const auto limit = static_cast<uint64_t>(y >= 0 && y < height ? width : 0);
    for (int64_t x = left; x < left + side; ++x)
      *pixels++ = static_cast<uint64_t>(x) < limit ? line + x * pixel_step : zeros;
  }
}

bool transforms_weights_in_tasks(const ops::Step& step, int tile) {
  const int64_t most_tiles = std::min<int64_t>(step.extents[1] / 2, 192);
  return step.extents[0] * ceil_div(step.extents[2], tile) * ceil_div(step.extents[3], tile) <= most_tiles &&
         element_count(winograd_weights_shape(step, tile)) * float_bytes > machine().l2_bytes;
}

int choose_winograd_tile(const ops::Step& step, bool constant_weights) {
  const auto& [geometry, groups] = *step.as<ops::Convolution>();
  const int64_t inputs = step.sources[0].shape[1], outputs = step.extents[1], lanes = machine().lanes();
  constexpr int64_t most_inputs = 1024;  // Past this, a block of transformed tiles is far larger than the second cache.
  if (groups != 1 || geometry.kernel != Dims{3, 3} || geometry.strides != Dims{1, 1} ||
      geometry.dilations != Dims{1, 1} || inputs < few_channels || inputs > most_inputs)
    return 0;

  // Weights may have to come from memory, at about six bytes a cycle, while the products run.
  const auto cycles = [&](int tile) {
    const int64_t side = tile + 2, points = tile ? side * side : 9, step_size = std::max(tile, 1);
    const int64_t tiles = step.extents[0] * ceil_div(step.extents[2], step_size) * ceil_div(step.extents[3], step_size);
    const auto weights = static_cast<double>(points * inputs * outputs);
    const bool in_tasks = tile > 0 && !constant_weights && transforms_weights_in_tasks(step, tile);
    const double products =
        std::max(Tiling::choose(tiles, outputs).cycles() * static_cast<double>(points * (inputs + 4)),
                 in_tasks ? 0 : weights * float_bytes / 6);
    if (tile == 0) return products;
    const auto vectors = static_cast<double>(tiles * points * (ceil_div(inputs, lanes) + ceil_div(outputs, lanes)));
    return products + 4 * vectors + (constant_weights ? 0 : in_tasks ? weights / 2 : weights);
  };
  constexpr std::array tiles = {0, 2, 4};
  return *std::ranges::min_element(tiles, {}, cycles);
}

Dims winograd_weights_shape(const ops::Step& step, int tile) {
  return {round_up(step.extents[1], machine().lanes()), step.sources[0].shape[1], tile + 2, tile + 2};
}

void transform_weights(ops::Schedule& schedule, const ops::Source& packed, int tile, const ops::Access& place) {
  const int64_t lanes = machine().lanes(), run = packed.shape[1] * lanes;
  schedule.add(weights_step(tile, ceil_div(packed.shape[0], lanes), run, run, packed, place));
}

std::unique_ptr<TaskRoutine> make_winograd(const ops::Step& step, int threads) {
  return std::make_unique<Winograd>(step, threads);
}

}  // namespace kiln::cpu

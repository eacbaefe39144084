#include "cpu/kernels/winograd_sums.hpp"

#include <cmath>
#include <cstring>

#include "cpu/kernels/winograd.hpp"
#include "cpu/kernels/winograd_formulas.hpp"

namespace kiln::cpu {
namespace {

constexpr int side = WinogradSums::tile + 2, points = side * side, taps = 9;
constexpr int64_t most_tiles = 64;

Dims grid_of(const ops::Source& dy) {
  return {dy.shape[0], ceil_div(dy.shape[2], WinogradSums::tile), ceil_div(dy.shape[3], WinogradSums::tile)};
}

}  // namespace

WinogradSums::Point::Point(int64_t outputs, int64_t inputs, int64_t tiles)
    : dy_pitch(odd_lines(outputs * float_bytes)),
      x_pitch(odd_lines(inputs * float_bytes)),
      x_at(tiles * dy_pitch),
      sums_at(x_at + tiles * x_pitch),
      bytes(odd_lines(sums_at + inputs * round_up(outputs * float_bytes, cache_line))) {}

bool WinogradSums::suits(const ops::Step& step) {
  const auto& [geometry, groups] = *step.as<ops::ConvolutionWeights>();
  if (step.sum_type() != f32 || geometry.kernel != Dims{3, 3} || geometry.strides != Dims{1, 1} ||
      geometry.dilations != Dims{1, 1})
    return false;
  const ops::Source& dy = step.sources[0];
  const int64_t outputs = dy.shape[1] / groups, inputs = step.sources[1].shape[1] / groups, lanes = machine().lanes();
  // In cycles. A transform takes about four for each vector of each point.
  const double product = Tiling::choose(inputs, outputs).cycles();
  const auto tiles = static_cast<double>(element_count(grid_of(dy))),
             pixels = static_cast<double>(element_count(without(dy.shape, 2U))),
             vectors = static_cast<double>(ceil_div(outputs, lanes) + ceil_div(inputs, lanes));
  return inputs >= lanes / 2 && points * (tiles * (product + 4 * vectors) + 12 * product) < taps * pixels * product;
}

int64_t WinogradSums::scratch_bytes(int64_t outputs, int64_t inputs) {
  return points * Point(outputs, inputs, most_tiles).bytes + odd_lines(std::max(outputs, inputs) * float_bytes);
}

WinogradSums::WinogradSums(const ops::Step& step, int64_t outputs, int64_t inputs, int64_t tiles, const Dims& sums)
    : step_(step),
      tiles_(tiles),
      round_(ceil_div(tiles, ceil_div(tiles, most_tiles))),
      point_(outputs, inputs, round_) {
  const auto lookahead = [&](int source) { return tile * step.sources[source].strides[3] * float_bytes; };
  dy_kernel_ = winograd_transform(winograd_gradient_formula(tile), tile, tile, outputs, point_.bytes, lookahead(0));
  x_kernel_ = winograd_transform(winograd_input_formula(tile), side, tile, inputs, point_.bytes, lookahead(1));

  const Stream own{f32, round_up(outputs, cache_line / float_bytes), 1};
  const auto product = [&](int64_t depth, const Epilogue& epilogue) {
    return Product({.a_row_stride = 1,
                    .a_depth_stride = point_.x_pitch / float_bytes,
                    .b_depth_stride = point_.dy_pitch / float_bytes,
                    .b_vector_stride = machine().lanes(),
                    .b_padded = true,
                    .epilogue = epilogue},
                   Tiling::choose(inputs, outputs), depth, {Product::Order::columns_first, true, point_.bytes});
  };
  first_ = product(round_, Epilogue::plain(own));
  if (tiles >= 2 * round_) middle_ = product(round_, Epilogue::adding(own));
  if (tiles % round_) last_ = product(tiles % round_, Epilogue::adding(own));

  ops::Step finish{ops::Loops{}, {outputs, inputs}, {}, winograd_taps_formula(tile)};
  finish.inputs.assign(points, in_memory(f32, {1, own.row_stride}));
  finish.outputs.assign(taps, in_memory(f32, subrange(sums, 0, 2)));
  finish_ = std::make_unique<const LoopsRoutine>(std::move(finish), 1);
  for (int tap = 0; tap < taps; ++tap) tap_offsets_.push_back(offset_of({0, 0, tap / 3, tap % 3}, sums) * float_bytes);

  ops::Step total{ops::Loops{15U},        {outputs, inputs, 3, 3},       {}, {},
                  {in_memory(f32, sums)}, {in_memory(f32, {0, 0, 0, 0})}};
  total.formula.results = {reduce(expr::Reducer::sum, total.formula.load(0, f32)).id};
  total_ = std::make_unique<const LoopsRoutine>(std::move(total), 1);
}

bool WinogradSums::run(int64_t first_tile, Pointer dy, Pointer x, Pointer sums, Pointer scratch) const {
  const Dims grid = grid_of(step_.sources[0]), &before = step_.as<ops::ConvolutionWeights>()->geometry.pad_before;
  const Pointer zeros = scratch + points * point_.bytes;
  std::memset(reinterpret_cast<void*>(zeros), 0, std::max(point_.dy_pitch, point_.x_pitch));
  Pointer at[points + taps];
  Dims index = index_at(first_tile, grid);
  for (int64_t done = 0; done < tiles_; done += round_) {
    const int64_t count = std::min(round_, tiles_ - done);
    for (int64_t i = 0; i < count; ++i, next_index(index, grid)) {
      const int64_t top = index[1] * tile, left = index[2] * tile;
      at[0] = scratch + i * point_.dy_pitch;
      list_square(step_.sources[0], {index[0], top, left}, tile, dy, zeros, at + 1);
      (*dy_kernel_)(at);
      at[0] = scratch + point_.x_at + i * point_.x_pitch;
      list_square(step_.sources[1], {index[0], top - before[0], left - before[1]}, side, x, zeros, at + 1);
      (*x_kernel_)(at);
    }
    const Product& product = done == 0 ? first_ : count == round_ ? middle_ : last_;
    for (Pointer point = scratch; point < zeros; point += point_.bytes)
      product.run({point + point_.x_at, point, 0, point + point_.sums_at, point + point_.sums_at},
                  point + point_.bytes);
  }
  for (int point = 0; point < points; ++point) at[point] = scratch + point * point_.bytes + point_.sums_at;
  for (int tap = 0; tap < taps; ++tap) at[points + tap] = sums + tap_offsets_[tap];
  finish_->run_all(at, 0);
  float total = 0;
  total_->run_all(std::array{sums, reinterpret_cast<Pointer>(&total)}.data(), 0);
  return std::isfinite(total);
}

}  // namespace kiln::cpu

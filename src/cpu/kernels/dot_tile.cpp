#include "cpu/kernels/dot_tile.hpp"

#include "cpu/kernels/chunk_kernel.hpp"

namespace kiln::cpu {

using expr::Op;
using Spec = TileKernelSpec;

int DotTile::most_rows(const Arithmetic& arithmetic) {
  const int columns = group_columns(arithmetic);
  int rows = 6;
  while (rows * columns + std::min(rows, columns) + 1 > machine().vector_registers) --rows;
  return rows;
}

std::vector<Reg> DotTile::sum(int columns, Reg a, Reg b, Reg prefetch) {
  const int group = group_columns(layout_.arithmetic), groups = static_cast<int>(ceil_div(columns, group));
  const int vector_bytes = machine().vector_bytes;
  const Reg memory = b_.local_memory(groups * rows_ * vector_bytes), results = b_.variable(memory);
  const Reg ahead = prefetch ? b_.scalar_op(Op::sub, prefetch, b) : Reg{};
  b = b_.variable(b);
  b_.loop(b_.scalar(columns / group), [&] {
    sum_group(group, a, b, ahead, results);
    b_.advance(b, layout_.b_bytes(group * layout_.b_column_stride));
    b_.advance(results, rows_ * vector_bytes);
  });
  if (columns % group) sum_group(columns % group, a, b, ahead, results);
  if (prefetch)
    b_.advance(prefetch, b_.scalar_op(Op::mul, b_.argument(Spec::depth_blocks), b_.argument(Spec::prefetch_step)));

  std::vector<Reg> sums(rows_), parts(groups);
  for (int row = 0; row < rows_; ++row) {
    for (int i = 0; i < groups; ++i) parts[i] = b_.load(type_, {memory, (i * rows_ + row) * vector_bytes}, lanes_);
    sums[row] = folded(parts, group, lanes_);
  }
  return sums;
}

/// Stores a vector for each row, whose lanes hold parts of the columns' sums by turns.
void DotTile::sum_group(int columns, Reg a, Reg b, Reg ahead, Reg results) {
  std::vector<Reg> sums(static_cast<size_t>(rows_) * columns);
  for (Reg& sum : sums) sum = b_.variable(b_.constant(type_, 0));
  if (ahead) ahead = b_.variable(b_.scalar_op(Op::add, b, ahead));
  a = b_.variable(a), b = b_.variable(b);
  const auto column_at = [&](int column) { return layout_.b_bytes(column * layout_.b_column_stride); };
  const auto multiply = [&](int lanes) {
    const auto load = [&](DType storage, Address address) {
      const Reg x = b_.load(storage, address, lanes);
      return lanes == lanes_ ? x : keep_lanes(b_, type_, x, 0, lanes, b_.constant(type_, 0));
    };
    for_each_product(
        rows_, columns,
        [&](int row) {
          return load(type_, {a, layout_.a_bytes(row * layout_.a_row_stride)});
        },
        [&](int column) {
          return load(layout_.arithmetic.b, {b, column_at(column)});
        },
        [&](int cell, Reg x, Reg y) { b_.update(sums[cell], Op::fma, x, y, sums[cell]); });
  };
  b_.loop(b_.argument(Spec::depth_blocks), [&] {
    multiply(lanes_);
    for (int line = 0; line < spec_.prefetched_lines; ++line) b_.prefetch({ahead, column_at(line)}, 2);
    if (ahead) b_.advance(ahead, b_.argument(Spec::prefetch_step));
    b_.advance(a, layout_.a_bytes(lanes_));
    b_.advance(b, layout_.b_bytes(lanes_));
  });
  if (spec_.depth) multiply(static_cast<int>(spec_.depth));
  for (int row = 0; row < rows_; ++row) {
    const auto first = sums.begin() + int64_t{row} * columns;
    b_.store(type_, {results, row * machine().vector_bytes},
             folded({first, first + columns}, 1, group_columns(layout_.arithmetic)), lanes_);
  }
}

/// Adds the lanes whose numbers differ in the bits from `distance` up to `end`. Those bits then number the vectors.
Reg DotTile::folded(std::vector<Reg> vectors, int distance, int end) {
  for (; distance < end; distance *= 2) {
    for (size_t i = 0; i < vectors.size(); i += 2)
      vectors[i / 2] = fold_lanes(b_, type_, vectors[i], vectors[std::min(i + 1, vectors.size() - 1)], distance);
    vectors.resize((vectors.size() + 1) / 2);
  }
  return vectors[0];
}

}  // namespace kiln::cpu

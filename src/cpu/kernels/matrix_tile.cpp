#include "cpu/kernels/matrix_tile.hpp"

namespace kiln::cpu {
namespace {

// The numbers of the matrix registers.
constexpr int sums_of(int i, int j) { return 2 * i + j; }
constexpr int a_of(int i) { return 4 + i; }
constexpr int b_of(int j) { return 6 + j; }

}  // namespace

bool MatrixTile::suits(const ProductLayout& layout, int64_t rows, int64_t depth) {
  const Arithmetic& arithmetic = layout.arithmetic;
  const bool is_native = (arithmetic.a == bf16 || size_of(arithmetic.a) == 1) && !arithmetic.chunk;
  // Below these sizes, loading B or filling up a block takes longer than the vectors' products would.
  return machine().dots.matrices && is_native && layout.b_padded && layout.a_depth_stride == 1 && rows >= 4 &&
         depth >= 4 && depth * layout.tap_count >= block_steps();
}

MatrixTile::MatrixTile(Builder& builder, const ProductLayout& layout, Reg blocks, int64_t tail)
    : b_(builder),
      layout_(layout),
      blocks_(blocks),
      tail_(static_cast<int>(tail)),
      lanes_(machine().lanes()),
      bytes_(machine().vector_bytes),
      a_copy_(b_.local_memory(most_rows() * machine().vector_bytes)),
      b_copy_(b_.local_memory(most_vectors * lanes_ * machine().vector_bytes)),
      sums_(b_.local_memory(most_rows() * most_vectors * machine().vector_bytes)) {
  for (int j = 0; j < most_vectors && tail_; ++j)
    for (int step = tail_; step < lanes_; ++step)
      b_.store(s32, {b_copy_, (j * lanes_ + step) * bytes_}, b_.constant(s32, 0), lanes_);
}

void MatrixTile::set_rows(int rows) {
  rows_ = rows;
  std::array<uint8_t, vir::matrix_registers> shapes = {};
  for (int i = 0; i < row_matrices(); ++i)
    shapes[a_of(i)] = shapes[sums_of(i, 0)] = shapes[sums_of(i, 1)] = std::min(lanes_, rows - i * lanes_);
  shapes[b_of(0)] = shapes[b_of(1)] = lanes_;
  b_.shape_matrices(shapes);
}

void MatrixTile::start(int columns) {
  columns_ = columns;
  for (int i = 0; i < row_matrices(); ++i)
    for (int j = 0; j < vectors(); ++j) b_.clear_matrix(sums_of(i, j));
}

void MatrixTile::sum_over_depth(Reg a, Reg list, Reg b) {
  a = b_.variable(a), b = b_.variable(b);
  b_.loop(blocks_, [&] {
    multiply(a, list, b, lanes_);
    b_.advance(a, bytes_);
    b_.advance(b, layout_.b_bytes(lanes_ * layout_.b_depth_stride));
  });
  if (tail_) multiply(a, list, b, tail_);
}

/// Whole blocks of evenly spaced rows are loaded where they lie. The rest is copied first, and filled up with zeros.
void MatrixTile::multiply(Reg a, Reg list, Reg b, int steps) {
  const bool copies_b = steps < lanes_, copies_a = copies_b || list;
  const int64_t a_stride = layout_.a_bytes(layout_.a_row_stride), b_stride = layout_.b_bytes(layout_.b_depth_stride);
  const auto panel = [&](int j) { return Address{b, layout_.b_bytes(j * layout_.b_vector_stride)}; };
  for (int row = 0; row < rows_ && copies_a; ++row) {
    const Address from = list
                             ? Address{b_.load_scalar({list, row * layout_.list_length * int64_t{sizeof(void*)}}), 0, a}
                             : Address{a, row * a_stride};
    const Reg words = b_.load(s32, from, steps);
    b_.store(s32, {a_copy_, row * bytes_}, copies_b ? keep_lanes(b_, s32, words, 0, steps, b_.constant(s32, 0)) : words,
             lanes_);
  }
  for (int j = 0; j < vectors() && copies_b; ++j)
    for (int step = 0; step < steps; ++step)
      b_.store(s32, {b_copy_, (j * lanes_ + step) * bytes_}, b_.load(s32, panel(j) + step * b_stride, lanes_), lanes_);

  // Each load comes just before its first use, when the register has been free the longest.
  for (int i = 0; i < row_matrices(); ++i) {
    const int64_t stride = copies_a ? bytes_ : a_stride;
    b_.load_matrix(a_of(i), {copies_a ? a_copy_ : a, stride * i * lanes_}, b_.scalar(stride));
    for (int j = 0; j < vectors(); ++j) {
      if (i == 0)
        b_.load_matrix(b_of(j), copies_b ? Address{b_copy_, bytes_ * j * lanes_} : panel(j),
                       b_.scalar(copies_b ? bytes_ : b_stride));
      b_.matrix_dot(sums_of(i, j), layout_.arithmetic.a, a_of(i), layout_.arithmetic.b, b_of(j));
    }
  }
}

/// The sums pass through memory into vectors, a row at a time.
void MatrixTile::finish(std::span<const Reg> streams) {
  const int64_t pitch = most_vectors * bytes_;
  for (int i = 0; i < row_matrices(); ++i)
    for (int j = 0; j < vectors(); ++j)
      b_.store_matrix(sums_of(i, j), {sums_, pitch * i * lanes_ + j * bytes_}, b_.scalar(pitch));
  layout_.epilogue.emit_rows(b_, streams, {layout_.arithmetic.sum_type(), {sums_}, lanes_}, pitch, rows_, columns_);
}

}  // namespace kiln::cpu

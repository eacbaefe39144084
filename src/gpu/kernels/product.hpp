// The portable product of two tiles, through local memory into registers.
#pragma once

#include "gpu/source/memory.hpp"

namespace kiln::gpu {

/// One side of a product: lines (A's rows, or B's columns) by depth.
struct Matrix {
  Operand operand;
  bool is_along_depth = true;  ///< Which way its neighbours in memory lie.
  int width = 1;               ///< How many of those one load can take.
  int zero_point = 0;

  struct Found {
    Code offset, exists;
    /// If a run that starts here may be cut short: how many neighbours are left. The depth's end is not counted.
    Code room = {};
  };
  /// A line past the end gives any that exists.
  std::function<Found(const Code& line, const Code& depth)> find;
  std::optional<DType> format = {};  ///< If its bytes are to be decoded into floats.
};

struct Tile {
  int rows, columns, depth;
  int thread_rows, thread_columns;  ///< What each thread sums.

  int column_threads() const { return columns / thread_columns; }
  int threads() const { return rows / thread_rows * column_threads(); }
  /// The elements from one depth to the next in local memory, where a side has this many lines.
  static int pitch(int lines) { return lines + 4; }
  /// Both sides, twice: one pair is filled while the other is multiplied.
  int local_elements() const { return 2 * depth * (pitch(rows) + pitch(columns)); }
};

class TileProduct {
 public:
  /// With `rows_together`, the threads that share a row are neighbours.
  TileProduct(Writer& writer, const Tile& tile, DType type, bool rows_together);

  /// In the tile, the thread's row i and column j. They come in runs of neighbours.
  Code row(int i) const { return line(row_thread_, i, tile_.thread_rows, tile_.rows); }
  Code column(int j) const { return line(column_thread_, j, tile_.thread_columns, tile_.columns); }
  int run_of(int count) const { return std::min(count, widest_access / size_of(type_)); }

  /// Adds the product over a range of depths to `sums`, an array of the thread's rows by its columns. A is a matrix, or
  /// an array that lies in local memory already, with its first depth at `first`.
  void add(const Code& sums, const std::variant<Matrix, Code>& a, const Matrix& b, const Code& first, const Code& end,
           const std::function<void(const Code& depth)>& after_each_slice = {});

 private:
  struct Fetched {
    Packet packet;
    Code offset, is_wanted, exists;
  };

  Code line(const Code& thread, int i, int count, int lines) const;
  std::vector<Fetched> fetch(const Matrix& matrix, int lines, const Code& depth, const Code& end);
  void deposit(const Matrix& matrix, int lines, const std::vector<Fetched>& fetched, const Code& array);
  void multiply(const Code& sums, const Code& a, const Code& b);

  Writer& w_;
  Tile tile_;
  DType type_;
  Code row_thread_, column_thread_;
};

}  // namespace kiln::gpu

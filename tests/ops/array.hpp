// The tests' own tensor, and seeded random ones.
#pragma once

#include <functional>
#include <kiln/kiln.hpp>
#include <limits>
#include <random>
#include <vector>

namespace kiln::test {

inline constexpr double inf = std::numeric_limits<double>::infinity();
inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

/// The nearest value that a float type holds; an integer type truncates and wraps.
double round_to(DType type, double value);
/// The distance from a value to the next larger one of a float type.
double ulp(DType type, double value);

/// Calls `visit` with each index of a shape, in row-major order.
template <class Visit>
void for_each_index(const Dims& shape, Visit visit) {
  Dims index = Dims::filled(shape.size(), 0);
  for (int64_t left = element_count(shape); left > 0; --left) {
    visit(static_cast<const Dims&>(index));
    for (int axis = shape.size() - 1; axis >= 0 && ++index[axis] == shape[axis]; --axis) index[axis] = 0;
  }
}

/// Row-major float64 values that stand for elements of any type.
struct Array {
  Array() = default;
  /// A plain number, which takes the type of the arrays beside it.
  Array(double number) : dtype(f64), values{number}, is_number(true) {}
  /// The values are rounded to the type, and repeat until the shape is full.
  Array(DType dtype, const Dims& shape, const std::vector<double>& pattern);
  /// Elements of a float type keep their full precision.
  static Array generate(DType dtype, const Dims& shape, const std::function<double(const Dims&)>& element);

  int rank() const { return shape.size(); }
  /// Broadcasts: the index lines up with the last axes, and is ignored on axes of size 1.
  int64_t offset(const Dims& index) const;
  double operator[](const Dims& index) const { return values[offset(index)]; }

  DType dtype = f32;
  Dims shape;
  std::vector<double> values;
  bool is_number = false;
};
using Arrays = std::vector<Array>;

/// Uses none of the standard distributions, whose results differ between libraries.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  /// Both ends are included.
  int between(int64_t low, int64_t high) {
    return static_cast<int>(low + static_cast<int64_t>(engine_() % (high - low + 1)));
  }
  double uniform(double low, double high) {
    return low + (high - low) * static_cast<double>(engine_() >> 11) * 0x1p-53;
  }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[between(0, std::ssize(choices) - 1)];
  }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return pick(std::vector<T>(choices));
  }

  /// From 1 to `most`, and often small.
  int64_t size(int64_t most) { return between(1, one_in(3) ? std::min<int64_t>(most, 3) : most); }
  /// The same, but now and then 0.
  int64_t size_or_zero(int64_t most) { return one_in(25) ? 0 : size(most); }
  /// A shape of at most about `elements`.
  Dims shape(int rank, int64_t elements = 3000, bool may_be_empty = true);
  /// A shape that broadcasts to the given one.
  Dims broadcastable_to(Dims shape);
  Dims permutation(int rank);
  /// Counted from either end.
  int axis(int rank) { return between(-rank, rank - 1); }
  /// Mostly f32.
  DType float_type() { return one_in(4) ? pick({f64, f16, bf16}) : f32; }
  /// One that is computed in f32.
  DType narrow_float_type() { return one_in(6) ? pick({f16, bf16}) : f32; }
  DType number_type() { return one_in(3) ? pick({s32, s64, s32, s64, s8, u8, s16, u16}) : float_type(); }
  DType any_type() { return one_in(10) ? boolean : number_type(); }

  /// Floats from -1 to 1, or integers from -100 to 100.
  Array array(DType type, const Dims& shape);
  /// Now and then it is constant along an axis, which can then have a stride of 0.
  Array array(DType type, const Dims& shape, double low, double high);
  /// Overwrites a few elements with the given values.
  Array sprinkle(Array array, const std::vector<double>& values);

 private:
  std::mt19937_64 engine_;
};

}  // namespace kiln::test

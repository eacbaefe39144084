// Loads and stores, as wide as each operand's layout allows.
#pragma once

#include "gpu/source/writer.hpp"

namespace kiln::gpu {

inline constexpr int widest_access = 16;

/// One of a step's accesses, as a kernel sees it. Its axes of size 1 have stride 0.
struct Operand {
  int number = 0;  ///< Its place among the step's addresses.
  DType dtype = f32;
  Dims strides;
  int alignment = 1;
  bool through_image = false;
  bool has_shifted_runs = false;  ///< Whether the kernel starts each row's runs wherever this is aligned.

  /// How many elements one access can take along an axis, out of runs that start at multiples of `run`.
  int width(int axis, int64_t run) const;
};

struct Operands {
  explicit Operands(const ops::Step& step);
  std::vector<Operand> sources, inputs, outputs;
};

/// Neighbouring elements as they lie in memory, in one variable of 1 to 16 bytes.
struct Packet {
  Code name;
  DType dtype;
  int count;

  /// The type of that variable.
  std::string_view type() const;
  /// In the compute type.
  Code element(Writer& writer, int which) const;
};

/// Where `valid` does not hold, nothing is read and the elements are 0.
Packet load(Writer& writer, const Operand& operand, const Code& offset, int count, const Code& valid = {});
/// On CUDA, asks for an element's line to be brought into the first or the second cache.
void prefetch(Writer& writer, const Operand& operand, const Code& offset, int level);
Packet pack(Writer& writer, DType dtype, std::span<const Code> values);
void store(Writer& writer, const Operand& operand, const Code& offset, std::span<const Code> values);

/// The same for an array in local memory, whose elements have the size of `dtype`.
Packet load_local(Writer& writer, const Code& array, DType dtype, const Code& offset, int count);
void store_local(Writer& writer, const Code& array, const Code& offset, const Packet& packet);

}  // namespace kiln::gpu

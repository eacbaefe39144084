// Prints a formula for each of a thread's elements. What they have in common is printed once, by Writer::let.
#pragma once

#include "gpu/source/memory.hpp"

namespace kiln::gpu {

/// An element's row-major position among some of a step's axes. It is number `at` in a run of neighbours on the last of
/// those axes. The run starts at `first`, and its length divides both that and the axis.
struct Coordinate {
  Dims axes;
  Code first;
  int run = 1, at = 0;
};

/// Axes that no coordinate has are at 0.
using Place = std::vector<Coordinate>;

/// The same place, at another element of its last coordinate's run.
Place lane_of(Place place, int at);
Code offset_of(Writer& writer, const Dims& extents, const Operand& operand, const Place& place);

class Printer {
 public:
  /// The values that stand for some nodes, such as reductions, or the loads of a nest's own result.
  using Given = std::map<int, Code>;

  /// With `is_rough`, the results will be rounded to 16 bits, so a quotient that is only summed and scaled on the way
  /// there may be off by two units in f32's last place.
  Printer(Writer& writer, const expr::Formula& formula, Dims extents, std::vector<Operand> inputs,
          bool is_rough = false);

  Code value(int node, const Place& place, const Given& given = {});
  Code load(const Operand& operand, const Place& place);
  /// Starts the loads of the run of a place's last coordinate, without waiting for them.
  void fetch(const Operand& operand, const Place& place);
  /// Gives the loads of an operand. An epilogue's operand 0 is the nest's sum.
  Given given(const Code& value, int64_t operand = 0) const;

  /// Stores the run of a place's last coordinate.
  void store(const Operand& operand, const Place& place, std::span<const Code> values);

 private:
  std::pair<Packet, int> packet_at(const Operand& operand, const Place& place);
  Code print(int node, const Place& place, Codes& values);
  Code operation(int id, const Code& a, const Code& b, const Code& c);

  Writer& writer_;
  const expr::Formula& formula_;
  Dims extents_;
  std::vector<Operand> inputs_;
  std::vector<bool> may_be_rough_;
};

/// Whether all of a step's outputs are 16-bit floats.
bool has_rough_outputs(const ops::Step& step);

/// The node of an output, before any rounding that its store does anyway.
int stored_result(const ops::Step& step, size_t output);

/// A run of a nest's results. Its place lies inside the step's extents even where it is not valid.
struct Results {
  Place place;
  Code valid;
  Codes sums;
};
/// Adds neighbouring sums in a row of a batch of matrices, whose axes are `axes[0]` to `axes[2]`. The sums start at a
/// multiple of their count, and may overhang.
void add_runs(Writer& writer, std::vector<Results>& results, const Dims& extents, const std::array<Dims, 3>& axes,
              const Code& which, const Code& row, const Code& column, std::span<const Code> sums);
/// Applies the step's epilogue to each, and stores them. All loads come before the first store.
void write_epilogue(Writer& writer, const ops::Step& step, const Operands& operands, std::span<const Results> runs);
/// Stores them as they are, `start` elements into an array that has the step's extents.
void write_part(Writer& writer, const ops::Step& step, const Operand& array, const Code& start,
                std::span<const Results> runs);

}  // namespace kiln::gpu

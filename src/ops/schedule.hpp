// The steps and buffers that a graph comes to, for particular shapes.
#pragma once

#include <functional>
#include <span>

#include "ops/field.hpp"

namespace kiln::ops {

struct Buffer {
  enum class Kind : uint8_t { temporary, input, output, constant };

  Kind kind = Kind::temporary;
  int64_t bytes = 0;  ///< Of a temporary.
  int port = 0;       ///< Of an input or output.
  Tensor tensor;      ///< Of a constant.
  bool packed = false;
  bool is_aligned = true;  ///< Whether it starts on a cache line, and shares no memory with an input.
  int alignment = 16;      ///< Of its start on a GPU, in bytes, up to 16.
  bool is_kept = false;    ///< A temporary that steps added after fusion will read.
  bool is_fixed = false;   ///< An input of a loop's body that is the same at every turn.
  /// Whether a nest with an epilogue writes it and only one formula reads it, so that the formula could run for free.
  bool awaits_epilogue = false;
};

class Schedule {
 public:
  std::vector<Buffer> buffers;
  std::vector<Step> steps;  ///< Each element of a buffer is written once.
  int current_node = -1;    ///< The node being lowered.
  /// Where that node's result has to end up, if it is an output.
  std::optional<Access> destination;
  /// The input buffers that seldom change. What follows from them alone is computed ahead of the runs.
  std::vector<int> weights;

  Access add_buffer(Buffer buffer, DType dtype, const Dims& strides);
  Access temporary(DType dtype, const Dims& shape, const Dims& order);
  Access constant(const Tensor& tensor, bool packed = false);
  /// A field that reads a constant. A single element becomes part of the formula if `literal` is set.
  Field constant_field(const Tensor& tensor, bool literal);
  /// Memory for the current node's result, for operators that write it piece by piece.
  Access result(DType dtype, const Dims& shape, const Dims& order);

  /// Computes a field into memory, unless it is there already, and makes it a load from there.
  Access store(Field& field);
  Access store(Field& field, const Dims& order);
  void store_into(const Field& field, const Access& target);
  /// The field in memory, in the given type.
  Source source(Field& field, DType dtype);
  Source source(Field& field) { return source(field, field.dtype); }

  /// The order of axes in which a field is cheapest to store.
  Dims natural_order(const Field& field) const;
  bool reads_awaited_buffer(const Field& field) const;

  /// Changes of view that store the field first where they have to.
  Field viewable(Field& field);
  Field reshaped(Field& field, const Dims& shape);

  /// Applies a formula to fields, broadcast to `shape`. It stores those that can't be fused.
  using Combine = std::function<expr::Expr(FieldBuilder&, std::span<const expr::Expr>)>;
  Field combine(std::span<Field* const> fields, const Dims& shape, DType dtype, const Combine& formula);

  /// Adds a nest other than Loops, and gives its result.
  Field add_nest(Step step, DType dtype, const Dims& order);
  void add(Step step);
};

/// Stores x inside a larger tensor, at `before`, and around it the boxes that `border(start, extents)` gives.
void pad_into(Schedule& schedule, const Field& x, Access target, const Dims& shape, const Dims& before,
              const std::function<Field(const Dims& start, const Dims& extents)>& border);

}  // namespace kiln::ops

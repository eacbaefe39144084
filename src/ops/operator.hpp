#pragma once

#include <kiln/ops.hpp>
#include <memory>
#include <span>
#include <string_view>

#include "base/errors.hpp"
#include "ops/schedule.hpp"

namespace kiln::ops {

struct TensorType {
  DType dtype = f32;
  Dims shape;
};

/// In a list of sizes, one that is not known yet. -1 won't do: it means something to `reshape` and `slice`.
inline constexpr int64_t unknown_size = INT64_MIN + 0x5eed;

/// What is known of an operator's input: some of it while the graph is built, and all of it when shapes are planned.
struct Argument : TensorType {
  const Tensor* elements = nullptr;  ///< If the host knows them. An s64 one may hold `unknown_size`.

  int rank() const { return shape.size(); }
  /// The elements of an input in the role `sizes`.
  Dims sizes() const;
  /// Element i of a row-major input whose elements are known.
  double number(int64_t i = 0) const;
};
using Arguments = std::span<const Argument>;

/// What an operator does with an input.
enum class Role : uint8_t {
  fused,    ///< Joins its formula to its own.
  stored,   ///< Reads it from memory.
  weights,  ///< The same, and a constant may be packed for the target beforehand.
  sizes,    ///< Needs its elements on the host, while planning.
  shape,    ///< Needs only its shape.
};

/// What `lower` works with. Every size is known, and the result has elements.
struct Lowering {
  Schedule& schedule;
  Arguments arguments;
  std::span<Field* const> fields;  ///< Null for the roles `sizes` and `shape`.
  const TensorType& result;

  Field& field(int input) const { return *fields[input]; }
  Field filled(double value) const;
};

struct Backward;

/// An operator's checks, shape rule, formula and gradient. It knows no target.
class Operator {
 public:
  virtual ~Operator() = default;
  virtual std::string_view name() const = 0;
  virtual Role role(int /*input*/) const { return Role::fused; }
  /// Checks the arguments, whose sizes may be dynamic.
  virtual TensorType infer(Arguments arguments) const = 0;
  virtual Field lower(const Lowering& lowering) const = 0;
  /// For each input in turn its gradient, in its shape. One that is empty or left off is zero. By default it throws.
  virtual std::vector<Value> gradient(const Backward& backward) const;

  /// Whether it copies this input's elements to its result, unchanged.
  virtual bool copies(int /*input*/) const { return false; }
  /// Whether it knows what codes mean. Other operators may only copy them.
  virtual bool reads_codes() const { return false; }
  /// For a concat, the axis along which it joins its inputs.
  virtual std::optional<int> joined_axis() const { return std::nullopt; }
  virtual bool reduces() const { return false; }
  /// The result, where the shapes alone give it. It may hold `unknown_size`.
  virtual std::optional<Tensor> from_shapes(Arguments /*arguments*/) const { return std::nullopt; }
  /// For the role `weights`: a step with just the nest. By that and its sources, the target picks a format.
  virtual std::optional<Step> weights_use(Arguments /*arguments*/) const { return std::nullopt; }
};

/// Adds a node to the graph of its inputs.
Value add_node(std::shared_ptr<const Operator> op, const std::vector<Value>& inputs);

template <class Op, class... Attributes>
Value add_node(const std::vector<Value>& inputs, Attributes&&... attributes) {
  return add_node(std::make_shared<const Op>(std::forward<Attributes>(attributes)...), inputs);
}

/// Runs `build`, and puts an operator's name before the message of any error.
template <class Build>
auto as_operator(std::string_view name, const Build& build) {
  try {
    return build();
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", name, error.what());
  }
}

/// A number as a tensor of rank 0. Throws if an integer type can't hold it.
Tensor scalar_tensor(const Operand& operand, DType dtype);
/// An operand or a list of sizes, as a value in the graph of `beside`.
Value value_of(const Operand& operand, const Value& beside, DType dtype);
Value value_of(const Sizes& sizes, const Value& beside);

void require_float(DType dtype, std::string_view argument);
void require_same_type(DType first, DType other, std::string_view argument);
/// For nests that sum in f32: refuses what that would not do justice to.
void require_f32_or_narrower(DType dtype, std::string_view argument);

}  // namespace kiln::ops

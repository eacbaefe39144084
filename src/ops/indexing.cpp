// Operators that read at computed places, and that count.
#include "ops/indexing.hpp"

#include <cmath>

#include "expr/scalar.hpp"
#include "ops/gradient.hpp"

namespace kiln {
namespace ops {

using expr::Expr;

Lookup::Lookup(Schedule& schedule, const Source& tensor, const Dims& domain)
    : builder(domain), base(tensor), schedule_(schedule), tensor_(tensor), domain_(domain) {
  int64_t reach = 0;
  for (int axis = 0; axis < tensor.shape.size(); ++axis)
    reach += tensor.shape[axis] * std::max<int64_t>(std::abs(tensor.strides[axis]), 1);
  offset_type_ = index_type(reach * size_of(tensor.dtype));  // Kernels take steps in bytes.
}

Expr Lookup::table(int axis, const Tensor& elements) {
  Access access = schedule_.constant(elements);
  access.strides = replaced(Dims::filled(domain_.size(), 0), 1U << axis, 1);
  return builder.load(access);
}

Expr Lookup::table(int axis, std::span<const double> numbers, DType type) {
  const Tensor elements(type, {std::ssize(numbers)});
  for (size_t i = 0; i < numbers.size(); ++i)
    expr::store_element(type, static_cast<std::byte*>(elements.data()) + i * size_of(type),
                        expr::bits_of(type, numbers[i]));
  return table(axis, elements);
}

Expr Lookup::offsets(int axis, const std::function<int64_t(int64_t)>& index) {
  const Tensor elements(offset_type_, {domain_[axis]});
  for (int64_t i = 0; i < domain_[axis]; ++i)
    expr::store_element(offset_type_, static_cast<std::byte*>(elements.data()) + i * size_of(offset_type_),
                        expr::bits_of_integer(offset_type_, index(i) * tensor_.strides[axis]));
  base.strides[axis] = 0;
  return table(axis, elements);
}

Expr Lookup::offsets(Field indices, int64_t size, int64_t stride) {
  Source stored = schedule_.source(indices, indices.dtype);
  Step check{IndexCheck{size}, stored.shape, {stored}};
  for (int axis = 0; axis < stored.shape.size(); ++axis)
    if (stored.strides[axis] == 0) check.extents[axis] = 1;
  schedule_.add(std::move(check));

  stored.strides = broadcast_strides(stored.shape, stored.strides, domain_);
  if (stored.dtype == s64 && offset_type_ == s32) {
    // A checked index fits its low half, and reading only that keeps the kernel at its full number of lanes.
    stored.dtype = s32;
    stored.offset *= 2;
    for (int64_t& step : stored.strides) step *= 2;
  }
  const Expr index = convert(builder.load(stored), offset_type_);
  const Expr count = builder.size(size, offset_type_), place = select(index < 0, index + count, index);
  // A GPU goes on after a failed check, and must stay inside the tensor.
  return min_or_second(max_or_second(place, 0), count - 1) * builder.size(stride, offset_type_);
}

Expr Lookup::load(Expr further) {
  if (!further.formula) return builder.load_at(base, offset_, run);
  if (!offset_.formula) return builder.load_at(base, further, run);
  // A sum would not tell which of its terms is the table that rises.
  return builder.load_at(base, run.formula ? further - (0 - offset_) : offset_ + further, run);
}

namespace {

class GatherOperator : public Operator {
 public:
  Role role(int) const override { return Role::stored; }

 protected:
  static void require_indices(const Argument& indices) {
    require(indices.dtype == s32 || indices.dtype == s64, "the indices are {}, expected s32 or s64", indices.dtype);
  }

  /// Looks up `count` axes of x from `first` on. In the result, `batch` axes of the indices match x's first axes, and
  /// their others stand in for those looked up. `coordinate(i)` gives the indices into the i-th such axis.
  static Field gather(const Lowering& lowering, int first, int count, int batch,
                      const std::function<Field(int)>& coordinate) {
    const Source x = lowering.schedule.source(lowering.field(0), lowering.result.dtype);
    const Dims& shape = lowering.result.shape;
    const int rank = x.shape.size(), trailing = rank - first - count;
    Lookup lookup(lowering.schedule, x, shape);
    lookup.base.strides =
        joined(joined(subrange(x.strides, 0, first), Dims::filled(shape.size() - first - trailing, 0)),
               subrange(x.strides, first + count, rank));
    for (int i = 0; i < count; ++i) {
      Field indices = coordinate(i);
      Dims spread = joined(indices.shape, Dims::filled(trailing, 1));
      for (int axis = batch; axis < first; ++axis) spread.insert(batch, 1);
      lookup.move(
          lookup.offsets(lowering.schedule.reshaped(indices, spread), x.shape[first + i], x.strides[first + i]));
    }
    return lookup.builder.finish(lookup.load(), x.dtype);
  }
};

class Gather final : public GatherOperator {
 public:
  explicit Gather(int axis) : axis_(axis) {}
  std::string_view name() const override { return "gather"; }
  bool copies(int input) const override { return input == 0; }

  TensorType infer(Arguments arguments) const override {
    require_indices(arguments[1]);
    const Dims& shape = arguments[0].shape;
    const int axis = resolve_axis(axis_, shape.size());
    return {arguments[0].dtype,
            joined(joined(subrange(shape, 0, axis), arguments[1].shape), subrange(shape, axis + 1, shape.size()))};
  }

  Field lower(const Lowering& lowering) const override {
    const int axis = resolve_axis(axis_, lowering.arguments[0].rank());
    const Argument& indices = lowering.arguments[1];
    if (indices.elements && indices.elements->size() == 1) {
      // One known index is a slice.
      const int64_t size = lowering.arguments[0].shape[axis], index = std::llround(indices.number());
      require(index >= -size && index < size, "index {} is out of range for an axis of size {}", index, size);
      Field field = lowering.schedule.viewable(lowering.field(0));
      field.slice(axis, index < 0 ? index + size : index, 1);
      field.reshape(lowering.result.shape);
      return field;
    }
    const Dims order = lowering.schedule.natural_order(lowering.field(0));
    Field field = gather(lowering, axis, 1, 0, [&](int) { return lowering.field(1); });
    if (indices.rank() == 1) field.order = order;
    return field;
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    return {scatter(filled_like(backward.inputs[0], 0), backward.inputs[1], backward.seed(), axis_, ScatterMode::add)};
  }

 private:
  int axis_;
};

class GatherNd final : public GatherOperator {
 public:
  explicit GatherNd(int batch_axes) : batch_(batch_axes) {}
  std::string_view name() const override { return "gather_nd"; }

  TensorType infer(Arguments arguments) const override {
    const Dims &shape = arguments[0].shape, &indices = arguments[1].shape;
    require_indices(arguments[1]);
    require(batch_ >= 0 && batch_ < indices.size() && indices.back() >= 1 && indices.back() <= shape.size() - batch_,
            "indices {} with {} batch axes do not address {}", indices, batch_, shape);
    for (int axis = 0; axis < batch_; ++axis)
      require(may_equal(shape[axis], indices[axis]), "{} and indices {} differ on batch axis {}", shape, indices, axis);
    return {arguments[0].dtype, joined(subrange(indices, 0, indices.size() - 1),
                                       subrange(shape, batch_ + static_cast<int>(indices.back()), shape.size()))};
  }

  Field lower(const Lowering& lowering) const override {
    lowering.schedule.store(lowering.field(1));
    const Dims& shape = lowering.arguments[1].shape;
    return gather(lowering, batch_, static_cast<int>(shape.back()), batch_, [&](int i) {
      Field coordinate = lowering.field(1);
      coordinate.slice(shape.size() - 1, i, 1);
      coordinate.reshape(subrange(shape, 0, shape.size() - 1));
      return coordinate;
    });
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    return {
        scatter_nd(filled_like(backward.inputs[0], 0), backward.inputs[1], backward.seed(), ScatterMode::add, batch_)};
  }

 private:
  int batch_;
};

class GatherElements final : public GatherOperator {
 public:
  explicit GatherElements(int axis) : axis_(axis) {}
  std::string_view name() const override { return "gather_elements"; }

  TensorType infer(Arguments arguments) const override {
    const Dims &shape = arguments[0].shape, &indices = arguments[1].shape;
    require_indices(arguments[1]);
    require(indices.size() == shape.size(), "{} and indices {} differ in rank", shape, indices);
    const int axis = resolve_axis(axis_, shape.size());
    for (int other = 0; other < shape.size(); ++other)
      require(other == axis || shape[other] == dynamic || indices[other] <= shape[other],
              "indices {} are larger than {} on axis {}", indices, shape, other);
    return {arguments[0].dtype, indices};
  }

  Field lower(const Lowering& lowering) const override {
    const Source x = lowering.schedule.source(lowering.field(0), lowering.result.dtype);
    const int axis = resolve_axis(axis_, x.shape.size());
    Lookup lookup(lowering.schedule, x, lowering.result.shape);
    lookup.base.strides[axis] = 0;
    return lookup.builder.finish(lookup.load(lookup.offsets(lowering.field(1), x.shape[axis], x.strides[axis])),
                                 x.dtype);
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    return {scatter_elements(filled_like(backward.inputs[0], 0), backward.inputs[1], backward.seed(), axis_,
                             ScatterMode::add)};
  }

 private:
  int axis_;
};

/// Inputs: start, limit and step on the host, and then start and step again as fields.
class Arange final : public Operator {
 public:
  std::string_view name() const override { return "arange"; }
  Role role(int input) const override { return input < 3 ? Role::sizes : Role::fused; }

  TensorType infer(Arguments arguments) const override {
    const DType dtype = arguments[0].dtype;
    require(dtype != boolean, "the start is boolean, expected a number");
    bool known = true;
    for (const Argument& argument : arguments) {
      require_same_type(dtype, argument.dtype, "the limit or step");
      require(argument.rank() == 0, "an argument has shape {}, expected rank 0", argument.shape);
      known &= argument.elements && (dtype != s64 || *argument.elements->data<int64_t>() != unknown_size);
    }
    if (!known) return {dtype, {dynamic}};
    // Large integers are subtracted before they are rounded.
    const auto exactly = [&](int i) {
      return dtype == s64 ? static_cast<long double>(*arguments[i].elements->data<int64_t>()) : arguments[i].number();
    };
    const double count = std::ceil(static_cast<double>(exactly(1) - exactly(0)) / arguments[2].number());
    require(std::abs(count) < 0x1p53, "{} to {} in steps of {} has no end", arguments[0].number(),
            arguments[1].number(), arguments[2].number());
    return {dtype, {std::max<int64_t>(static_cast<int64_t>(count), 0)}};
  }

  Field lower(const Lowering& lowering) const override {
    const Dims& shape = lowering.result.shape;
    for (Field* field : lowering.fields.subspan(3)) lowering.schedule.viewable(*field);
    return lowering.schedule.combine(
        lowering.fields.subspan(3), shape, lowering.result.dtype, [&](FieldBuilder& builder, auto x) {
          return convert(builder.position(0, index_type(shape[0])), x[0].type()) * x[1] + x[0];
        });
  }
};

}  // namespace
}  // namespace ops

Value gather(const Value& x, const Value& indices, int axis) { return ops::add_node<ops::Gather>({x, indices}, axis); }

Value gather_elements(const Value& x, const Value& indices, int axis) {
  return ops::add_node<ops::GatherElements>({x, indices}, axis);
}

Value gather_nd(const Value& x, const Value& indices, int batch_axes) {
  return ops::add_node<ops::GatherNd>({x, indices}, batch_axes);
}

Value arange(const Operand& start, const Operand& limit, const Operand& step) {
  const Value* any = nullptr;
  for (const Operand* operand : {&step, &limit, &start})
    if (std::holds_alternative<Value>(*operand)) any = &std::get<Value>(*operand);
  require(any != nullptr, "arange: one argument at least must be a Value");
  const auto value = [&](const Operand& operand) { return ops::value_of(operand, *any, any->dtype()); };
  const Value first = value(start), stride = value(step);
  return ops::add_node<ops::Arange>({first, value(limit), stride, first, stride});
}

}  // namespace kiln

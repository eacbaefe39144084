// Where a max pool finds its results, and the gradient that goes back to those places.
#include "ops/pool.hpp"
#include "ops/taps.hpp"

namespace kiln {
namespace ops {
namespace {

using expr::Expr;
using expr::Reducer;

/// The row-major position among an image's spatial axes, from `index` along each.
Expr position_in(const Dims& image, Taps& taps, std::span<const Links> links, const Taps::Entry& index,
                 std::optional<double> padding = {}) {
  const int64_t size = element_count(subrange(image, 2, image.size()));
  if (size > INT32_MAX / 4) unsupported("x {} has more than 2^29 positions in an image", image);
  Expr position;
  for (const Links& along : links) {
    const auto stride = static_cast<double>(row_major_strides(image)[along.axis]);
    const Expr step = taps.table(
        along, s32, [&](int64_t i, auto& link) { return index(i, link) * stride; }, padding);
    position = position.formula ? position + step : step;
  }
  return position;
}

class MaxPoolIndices final : public Operator {
 public:
  explicit MaxPoolIndices(Pool pool) : pool_(std::move(pool)) {}
  std::string_view name() const override { return "max_pool_indices"; }
  Role role(int) const override { return Role::stored; }
  TensorType infer(Arguments arguments) const override { return {s32, pool_.infer(arguments).shape}; }

  Field lower(const Lowering& lowering) const override {
    require(element_count(lowering.field(0).shape) > 0, "x {} has no elements to pool", lowering.field(0).shape);
    const Source x = lowering.schedule.source(lowering.field(0));
    const std::vector<Links> links = pool_.links(x.shape, false);
    Taps taps(lowering.schedule, x, links);
    const Expr value = taps.load(x);
    const Expr position = position_in(x.shape, taps, links, [](int64_t, auto& link) { return link.index; });
    // A NaN's position is inverted, so that the last one has the lowest key of all.
    const Expr is_largest = equal(value, taps.reduce(Reducer::fast_max, value));
    const Expr key =
        taps.reduce(Reducer::min, select(is_nan(value), ~position, select(is_largest, position, INT32_MAX)));
    return taps.finish(select(key < 0, ~key, key), s32);
  }

 private:
  Pool pool_;
};

/// Inputs: the seed, x and the indices. Each element looks for itself in the windows that cover it.
class MaxPoolBackward final : public Operator {
 public:
  explicit MaxPoolBackward(Pool pool) : pool_(std::move(pool)) {}
  std::string_view name() const override { return "max_pool_backward"; }
  Role role(int input) const override { return input == 1 ? Role::shape : Role::stored; }

  TensorType infer(Arguments arguments) const override {
    const Argument &dy = arguments[0], &indices = arguments[2];
    const Dims pooled = pool_.infer(arguments.subspan(1)).shape;
    require_float(dy.dtype, "dy");
    require(indices.dtype == s32 || indices.dtype == s64, "the indices are {}, expected s32 or s64", indices.dtype);
    require(std::ranges::equal(dy.shape, pooled, may_equal) && std::ranges::equal(indices.shape, pooled, may_equal),
            "dy is {} and the indices are {}, expected the pool's shape {}", dy.shape, indices.shape, pooled);
    return {dy.dtype, arguments[1].shape};
  }

  Field lower(const Lowering& lowering) const override {
    const auto& [dtype, shape] = lowering.result;
    if (element_count(lowering.field(0).shape) == 0) return lowering.filled(0);
    const Source dy = lowering.schedule.source(lowering.field(0));
    const std::vector<Links> links = pool_.links(shape, true);
    Taps taps(lowering.schedule, dy, links);
    const Expr own = position_in(
        shape, taps, links, [](int64_t i, auto&) { return i; }, INT32_MIN / 4);
    const Expr is_chosen = equal(taps.load(lowering.schedule.source(lowering.field(2), s32)), own);
    return taps.finish(taps.reduce(Reducer::sum, select(is_chosen, taps.load(dy), 0)), dtype);
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    const Value& indices = backward.inputs[2];
    const auto flat = [](const Value& image) { return merged(image, 2, image.rank()); };
    return {reshape(gather_elements(flat(backward.seed()), flat(indices), 2), shape_of(indices))};
  }

 private:
  Pool pool_;
};

}  // namespace

std::vector<Value> Pool::gradient(const Backward& backward) const {
  if (!is_max()) return {adjoint(*this, backward)};
  const Value& x = backward.inputs[0];
  return {add_node<MaxPoolBackward>({backward.seed(), x, add_node<MaxPoolIndices>({x}, *this)}, *this)};
}

}  // namespace ops

Value max_pool_indices(const Value& x, const Dims& kernel, const Window& window, bool ceil_mode) {
  return cast(ops::add_node<ops::MaxPoolIndices>({x}, ops::Pool(ops::Pool::Kind::max, kernel, window, ceil_mode)), s64);
}

Value max_pool_backward(const Value& dy, const Value& x, const Value& indices, const Dims& kernel, const Window& window,
                        bool ceil_mode) {
  return ops::add_node<ops::MaxPoolBackward>({dy, x, indices},
                                             ops::Pool(ops::Pool::Kind::max, kernel, window, ceil_mode));
}

}  // namespace kiln

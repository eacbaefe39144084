#include <kiln/decoding.hpp>

#include "ops/gradient.hpp"

namespace kiln {
namespace ops {
namespace {

class RotaryEmbedding final : public Operator {
 public:
  explicit RotaryEmbedding(bool interleaved) : interleaved_(interleaved) {}
  std::string_view name() const override { return "rotary_embedding"; }
  Role role(int) const override { return Role::stored; }

  TensorType infer(Arguments arguments) const override {
    const Dims& x = arguments[0].shape;
    require_float(arguments[0].dtype, "x");
    for (const Argument& table : arguments.subspan(1)) {
      require_same_type(arguments[0].dtype, table.dtype, "the cosine or sine");
      const Dims& shape = table.shape;
      const auto fits = [&](int axis) {
        return may_equal(shape[axis], 1) || may_equal(shape[axis], x[x.size() - shape.size() + axis]);
      };
      require(!shape.empty() && shape.size() <= x.size() && (x.back() == dynamic || 2 * shape.back() <= x.back()) &&
                  std::ranges::all_of(identity_order(shape.size() - 1), fits) &&
                  may_equal(shape.back(), arguments[1].shape.back()),
              "the cosine is {} and the sine is {}, expected them to broadcast to the pairs of x {}",
              arguments[1].shape, arguments[2].shape, x);
    }
    return arguments[0];
  }

  Field lower(const Lowering& lowering) const override {
    Schedule& schedule = lowering.schedule;
    const auto& [dtype, shape] = lowering.result;
    const int last = shape.size() - 1;
    const int64_t pairs = lowering.arguments[1].shape.back();
    Access x = schedule.store(lowering.field(0));
    const Access whole = schedule.result(
        dtype, shape, joined(memory_order(subrange(shape, 0, last), subrange(x.strides, 0, last)), {last}));

    // The last axis becomes two: the side of a pair, and the pair.
    const Dims domain = joined(subrange(shape, 0, last), {2, pairs});
    const auto paired = [&](Access access) {
      const int64_t stride = access.strides[last];
      access.strides[last] = interleaved_ ? stride : pairs * stride;
      access.strides.push_back(interleaved_ ? 2 * stride : stride);
      return access;
    };
    FieldBuilder builder(domain);
    const auto table = [&](int input) {
      Source source = schedule.source(lowering.field(input));
      source.strides = broadcast_strides(source.shape, source.strides, without(domain, 1U << last));
      source.strides.insert(last, 0);
      return builder.load(source);
    };
    Access partner = paired(x);
    slice_access(partner, last, 1, -1);
    const expr::Expr cosine = table(1), sine = table(2);
    const expr::Expr turn = builder.load(partner) * select(equal(builder.position(last, s32), 0.0), -sine, sine);
    const Field turned = builder.finish(fma(builder.load(paired(x)), cosine, turn), dtype);

    // Vectors follow the output's memory, so interleaved sides, which alternate there, are written one at a time.
    const int64_t sides = interleaved_ ? 1 : 2;
    for (int64_t side = 0; side < 2; side += sides) {
      Field part = turned;
      Access target = paired(whole);
      part.slice(last, side, sides);
      slice_access(target, last, side);
      schedule.store_into(part, target);
    }
    Access rest = whole;
    for (Access* access : {&x, &rest}) slice_access(*access, last, 2 * pairs);
    schedule.store_into(Field::load(x, replaced(shape, 1U << last, shape[last] - 2 * pairs)), rest);
    return Field::load(whole, shape);
  }

  std::vector<Value> gradient(const Backward& backward) const override {
    const Value &x = backward.inputs[0], &cosine = backward.inputs[1], &sine = backward.inputs[2],
                &dy = backward.seed();
    const Value pairs = size_along(cosine, -1);
    const auto side = [&](const Value& all, int64_t which) {
      return widened(interleaved_ ? slice(all, {-1}, {which}, pairs * 2, {2})
                                  : slice(all, {-1}, pairs * which, pairs * (which + 1)));
    };
    return {rotary_embedding(dy, cosine, -sine, interleaved_),
            sum_to(side(dy, 0) * side(x, 0) + side(dy, 1) * side(x, 1), cosine),
            sum_to(side(dy, 1) * side(x, 0) - side(dy, 0) * side(x, 1), sine)};
  }

 private:
  bool interleaved_;
};

}  // namespace
}  // namespace ops

Value rotary_embedding(const Value& x, const Value& cosine, const Value& sine, bool interleaved) {
  return ops::add_node<ops::RotaryEmbedding>({x, cosine, sine}, interleaved);
}

}  // namespace kiln

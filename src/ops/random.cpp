// Random numbers that are a function of a seed and a position, so that they fuse and are alike on every device.
#include <cmath>

#include "ops/gradient.hpp"

namespace kiln {
namespace ops {
namespace {

using expr::Expr;
using Words = std::array<Expr, 2>;

/// Threefry-2x32-20, of Salmon and others, "Parallel random numbers: as easy as 1, 2, 3". It needs no wide product.
Words threefry(const Words& key, const Words& counter) {
  constexpr int rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const Expr keys[] = {key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA};
  Expr a = counter[0] + keys[0], b = counter[1] + keys[1];
  for (int round = 1; round <= 20; ++round) {
    const int places = rotations[(round - 1) % 8], injection = round / 4;
    a = a + b;
    b = (b << places | b >> (32 - places)) ^ a;
    if (round % 4 == 0) a = a + keys[injection % 3], b = b + (keys[(injection + 1) % 3] + injection);
  }
  return {a, b};
}

Words halves(Expr wide) { return {convert(wide, s32), convert(wide >> 32, s32)}; }

class RandomUniform final : public Operator {
 public:
  explicit RandomUniform(DType dtype) : dtype_(dtype) {}
  std::string_view name() const override { return "random_uniform"; }
  Role role(int input) const override { return input == 0 ? Role::stored : Role::sizes; }

  TensorType infer(Arguments arguments) const override {
    require(arguments[0].dtype == s64 && arguments[0].rank() == 0, "the seed is {} {}, expected s64 of rank 0",
            arguments[0].dtype, arguments[0].shape);
    require_float(dtype_, "the type");
    return {dtype_, as_shape(arguments[1])};
  }

  Field lower(const Lowering& lowering) const override {
    const int64_t count = element_count(lowering.result.shape);
    FieldBuilder builder({count});
    // The seed is read as two words, since s64 would halve the lanes.
    const Access seed = lowering.schedule.store(lowering.field(0));
    const auto word = [&](int which) { return builder.load({seed.buffer, s32, 2 * seed.offset + which, {0}}); };
    const Expr position = builder.position(0, index_type(count));
    const auto [high, low] =
        threefry({word(0), word(1)}, position.type() == s32 ? Words{position, position.like(0)} : halves(position));

    // No more bits than the type holds, or some results would round up to 1.
    const int bits = dtype_ == bf16 ? 8 : dtype_ == f16 ? 11 : dtype_ == f32 ? 24 : 26;
    Expr number = convert(high >> (32 - bits), expr::compute_type(dtype_)) * std::exp2(-bits);
    if (dtype_ == f64) number = number + convert(low >> 5, f64) * 0x1p-53;
    Field field = builder.finish(number, dtype_);
    field.reshape(lowering.result.shape);
    return field;
  }

 private:
  DType dtype_;
};

}  // namespace
}  // namespace ops

Value random_uniform(const Value& seed, const Sizes& shape, DType dtype) {
  return ops::add_node<ops::RandomUniform>({seed, ops::value_of(shape, seed)}, dtype);
}

DropoutResult dropout(const Value& x, double probability, const Value& seed) {
  return ops::as_operator("dropout", [&] {
    ops::require_float(x.dtype(), "x");
    require(probability >= 0 && probability <= 1, "the probability is {}, expected 0 to 1", probability);
    const auto masked = [factor = probability < 1 ? 1 / (1 - probability) : 0](const Value& all, const Value& mask) {
      const Value wide = ops::widened(all);
      return cast(wide * where(mask, all.graph().scalar(factor, wide.dtype()), 0), all.dtype());
    };
    const Value mask = greater_equal(random_uniform(seed, shape_of(x)), probability), output = masked(x, mask);
    // So that the mask is what is kept for the gradient, not the factors.
    ops::set_gradient({output}, {x, mask}, [masked](const ops::Backward& backward) {
      return std::vector{masked(backward.seed(), backward.inputs[1])};
    });
    return DropoutResult{output, mask};
  });
}

}  // namespace kiln

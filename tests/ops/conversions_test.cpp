// Every value of each narrow type, and every point at which rounding to it changes.
#include <cmath>
#include <cstring>

#include "check.hpp"

namespace kiln::test {
namespace {

/// From the definitions: IEEE 754, and the Open Compute Project's 8-bit and microscaling formats.
struct NarrowFloat {
  DType type;
  int exponent_bits, fraction_bits;
  bool has_infinity;

  int count() const { return 2 << (exponent_bits + fraction_bits); }
  /// As if every code were a finite number.
  double magnitude(int code) const {
    const int exponent = code >> fraction_bits, fraction = code % (1 << fraction_bits);
    return std::ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                      std::max(exponent, 1) + 1 - (1 << (exponent_bits - 1)) - fraction_bits);
  }
  int finite_codes() const { return count() / 2 - (has_infinity ? 1 << fraction_bits : type == f8e4m3); }
  double value(int code) const {
    const int rest = code % (count() / 2);
    const double size = rest < finite_codes() ? magnitude(rest) : has_infinity && rest == finite_codes() ? inf : NAN;
    return code == rest ? size : -size;
  }
};
const NarrowFloat narrow_floats[] = {
    {f16, 5, 10, true}, {bf16, 8, 7, true}, {f8e4m3, 4, 3, false}, {f8e5m2, 5, 2, true}, {f4e2m1, 2, 1, false}};

Tensor run_on(const View& input, const std::function<Value(const Value&)>& function) {
  Graph graph;
  graph.output(function(graph.input("x", input.dtype, input.shape)));
  return compile(graph).run({input})[0];
}

bool is_same_float(float a, double b) {
  return std::isnan(b) ? std::isnan(a) : a == b && std::signbit(a) == std::signbit(b);
}

TEST(Conversions, EveryCodeWidens) {
  for (const NarrowFloat& format : narrow_floats) {
    const Tensor codes(format.type, {format.count()});
    for (int code = 0; code < format.count(); ++code)
      std::memcpy(static_cast<char*>(codes.data()) + code * size_of(format.type), &code, size_of(format.type));
    const Tensor wide = run_on(codes, [](const Value& x) { return cast(x, f32); });
    for (int code = 0; code < format.count(); ++code)
      ASSERT_TRUE(is_same_float(wide.data<float>()[code], format.value(code))) << name_of(format.type) << " " << code;
  }
}

TEST(Conversions, RoundingIsToNearestEven) {
  for (const NarrowFloat& format : narrow_floats)
    for (const bool saturates : {false, true}) {
      if (saturates && !is_code(format.type)) continue;
      const int last = format.finite_codes() - 1;
      const auto value = [&](int code) {
        return format.value(saturates || format.type == f4e2m1 ? std::min(code, last) : code);
      };
      std::vector<float> inputs;
      std::vector<double> answers;
      const auto expect = [&](float input, double answer) {
        inputs.insert(inputs.end(), {input, -input});
        answers.insert(answers.end(), {answer, -answer});
      };
      for (int code = 0; code <= last; ++code) {
        const auto middle = static_cast<float>((format.magnitude(code) + format.magnitude(code + 1)) / 2);
        expect(static_cast<float>(value(code)), value(code));
        expect(std::nextafter(middle, 0.0F), value(code));
        expect(middle, value(code + code % 2));
        expect(std::nextafter(middle, INFINITY), value(code + 1));
      }
      expect(INFINITY, value(last + 1));
      expect(NAN, format.type == f4e2m1 ? 6 : NAN);
      const Tensor codes = run_on(view(inputs.data(), {std::ssize(inputs)}), [&](const Value& x) {
        return saturates ? quantize(x, format.type, {x.graph().scalar(1)}) : cast(x, format.type);
      });
      for (size_t i = 0; i < inputs.size(); ++i) {
        int code = 0;
        std::memcpy(&code, static_cast<char*>(codes.data()) + i * size_of(format.type), size_of(format.type));
        ASSERT_TRUE(code < format.count() && is_same_float(static_cast<float>(format.value(code)), answers[i]))
            << name_of(format.type) << " of " << inputs[i] << " is code " << code << ", not " << answers[i];
      }
    }
}

TEST(Conversions, FourBitIntegersUnpackLowHalfFirst) {
  const Array bytes = Array::generate(u8, {2, 128}, [](const Dims& index) { return 128 * index[0] + index[1]; });
  for (const DType type : {u4, s4}) {
    const Array numbers = Array::generate(s32, {2, 256}, [&](const Dims& index) {
      const int64_t code = (128 * index[0] + index[1] / 2) >> (index[1] % 2 * 4) & 15;
      return type == s4 && code > 7 ? code - 16 : code;
    });
    for_each_seed(6, [&](Random& random) {
      check(random, {bytes}, {[&](const Values& x) { return cast(unpack(x[0], type), s32); }, numbers});
      check(random, {numbers}, {[&](const Values& x) { return pack(cast(x[0], type)); }, bytes});
    });
  }
}

TEST(Conversions, CodesAreOnlyStorage) {
  Graph graph;
  const Value x = graph.input("x", f8e4m3, {4, 6});
  EXPECT_EQ(transpose(concat({x, x}, 0)).dtype(), f8e4m3);
  EXPECT_THROW(x + x, Error);
  EXPECT_THROW(matmul(x, transpose(x)), Error);
  EXPECT_THROW(pack(graph.input("odd", s4, {3})), Error);
  EXPECT_THROW(dequantize(x, {graph.input("scale", f32, {4, 4}), {}, 1, 2}), Error);
  EXPECT_THROW(quantize(cast(x, f32), f16, {graph.scalar(1)}), Error);
  EXPECT_THROW(fit_quantization(cast(x, f32), u8), Error);
}

}  // namespace
}  // namespace kiln::test

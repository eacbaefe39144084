#include <bit>
#include <cmath>

#include "check.hpp"

namespace kiln::test {
namespace {

const std::vector<double> special_values = {0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, 2.5, inf, -inf, not_a_number};

Bound bound_of(const std::string& name) {
  Bound bound{.ulps = scalar_rules().at(name).ulps};
  if (name == "gelu" || name == "gelu_tanh" || name == "hard_swish") bound.of_input = 3e-7;
  if (name == "normal_cdf") bound.absolute = 3e-7;
  return bound;
}

Function by_name(const std::string& name) {
  return [=]<class T>(const std::vector<T>& x) {
    using Argument = std::conditional_t<std::is_same_v<T, Value>, Operand, Array>;
    return elementwise(name, std::vector<Argument>(x.begin(), x.end()));
  };
}

std::vector<std::string> names_where(bool (*condition)(const ScalarRule&)) {
  std::vector<std::string> names;
  for (const auto& [name, rule] : scalar_rules())
    if (condition(rule)) names.push_back(name);
  return names;
}

std::string name_of_case(const testing::TestParamInfo<std::string>& info) { return info.param; }

TEST(Elementwise, EveryOperatorHasAReference) {
  EXPECT_EQ(elementwise_operators().size(), scalar_rules().size());
  for (const auto& [name, arity] : elementwise_operators())
    EXPECT_EQ(scalar_rules().at(std::string(name)).arity, arity) << name;
}

class EachOperator : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Elementwise, EachOperator,
                         testing::ValuesIn(names_where([](const ScalarRule&) { return true; })), name_of_case);

TEST_P(EachOperator, OnRandomTensors) {
  const std::string& name = GetParam();
  const ScalarRule& rule = scalar_rules().at(name);
  for_each_seed(24, [&](Random& random) {
    const DType type = rule.types == ScalarRule::floats    ? random.float_type()
                       : rule.types == ScalarRule::numbers ? random.number_type()
                       : rule.types == ScalarRule::bits    ? random.pick({boolean, s8, u8, s16, u16, s32, s64})
                                                           : random.any_type();
    const Dims shape = random.shape(random.between(0, 5), 1000);
    Arrays inputs;
    for (int i = 0; i < rule.arity; ++i) {
      const DType own_type = name == "where" && i == 0 ? boolean : type;
      const Dims own_shape = random.broadcastable_to(shape);
      if (name == "celu" && i == 1)
        inputs.push_back(random.array(type, own_shape, 0.5, 2));
      else if (name == "pow" && !is_float(type))
        inputs.push_back(random.array(type, own_shape, type == u8 || type == u16 ? 0 : -4, 9));
      else if (is_float(own_type))
        inputs.push_back(random.sprinkle(random.array(type, own_shape, -5, 5), special_values));
      else
        inputs.push_back(random.array(own_type, own_shape));
    }
    check(random, inputs, by_name(name), bound_of(name));
  });
}

class EachFunction : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Elementwise, EachFunction, testing::ValuesIn(names_where([](const ScalarRule& rule) {
                           return rule.arity == 1 && rule.types != ScalarRule::bits;
                         })),
                         name_of_case);

TEST_P(EachFunction, OverEveryExponent) {
  const std::string& name = GetParam();
  for_each_seed(1, [&](Random& random) {
    for (DType type : {f32, f64}) {
      const int highest = type == f32 ? 127 : 1023,
                largest = name == "sin" || name == "cos" || name == "tan" ? 18 : highest;
      std::vector<double> x = special_values;
      for (int i = 0; i < (type == f32 ? 20000 : 3000); ++i) {
        const double fraction = random.uniform(-2, 2);
        x.insert(x.end(), {std::ldexp(fraction, random.between(-highest - 22, largest)), fraction * 3,
                           fraction * highest * 0.45});
      }
      Bound bound = bound_of(name);
      // These two multiply x by a factor that goes denormal before their result does.
      if (name == "silu" || name == "mish") bound.absolute = type == f32 ? 1e-42 : 1e-300;
      const Array input(type, {std::ssize(x)}, x);
      Subject subject(random, {input}, by_name(name), {{Role::fixed}});
      subject.check({input}, bound);
      const Array actual = subject.run({input})[0], expected = elementwise(name, {input});
      for (int zero : {0, 1})
        if (const double want = expected.values[zero]; want == 0 || want == 1 || std::isinf(want)) {
          EXPECT_EQ(std::bit_cast<uint64_t>(actual.values[zero]), std::bit_cast<uint64_t>(want)) << "at " << x[zero];
        }
    }
  });
}

TEST_P(EachFunction, FoldsOnAConstant) {
  for_each_seed(3, [&](Random& random) {
    check(random, {random.array(f32, {}, -3, 3)}, by_name(GetParam()), bound_of(GetParam()), {{Role::constant}});
  });
}

TEST(Elementwise, NumbersAsOperands) {
  for_each_seed(20, [](Random& random) {
    const Array x = random.sprinkle(random.array(f32, random.shape(2), -4, 4), special_values);
    const double slope = random.pick({0.125, 1.0, 0.0, -0.5, 3.0}), low = random.pick({-inf, 0.0, 2.0}),
                 high = random.pick({inf, 1.0});
    check(random, {x}, [&](const auto& x) {
      return std::vector{elementwise("leaky_relu", {x[0], slope}), elementwise("clip", {x[0], low, high}), 2 - x[0],
                         1.5 / x[0], elementwise("where", {elementwise("less", {x[0], 0}), slope, x[0]})};
    });
    check(
        random, {x},
        [](const auto& x) {
          return elementwise("elu", {x[0], 1});
        },
        bound_of("elu"));
  });
}

TEST(Elementwise, ConstantExponents) {
  for (double exponent : {0.0, 1.0, 2.0, 3.0, 7.0, 8.0, 9.0, -1.0, -2.0, -5.0, 1.5, -2.5, 0.75, -0.75, 0.25, inf})
    for_each_seed(2, [&](Random& random) {
      note("exponent " + std::to_string(exponent));
      const Array x =
          concat({random.array(f32, {500}, -9, 9), Array(f32, {std::ssize(special_values)}, special_values)}, 0);
      check(
          random, {x}, [&](const auto& x) { return pow(x[0], exponent); }, bound_of("pow"));
    });
}

TEST(Elementwise, BinaryOperatorsOnEveryPairOfSpecialValues) {
  const int64_t count = std::ssize(special_values);
  for (const std::string& name :
       names_where([](const ScalarRule& rule) { return rule.arity == 2 && rule.types != ScalarRule::bits; }))
    for_each_seed(1, [&](Random& random) {
      note(name);
      check(random, {Array(f32, {count, 1}, special_values), Array(f32, {count}, special_values)}, by_name(name),
            bound_of(name));
    });
}

TEST(Elementwise, RemaindersOfLargeQuotientsAreExact) {
  for_each_seed(4, [](Random& random) {
    const Arrays inputs = {random.array(f32, {999}, -1e15, 1e15), random.array(f32, {999}, 0.01, 7)};
    check(random, inputs, by_name("fmod"));
  });
}

TEST(Elementwise, SinesOfLargeAngles) {
  for_each_seed(2, [](Random& random) {
    for (const char* name : {"sin", "cos"}) {
      check(random, {random.array(f32, {5000}, -1e8, 1e8)}, by_name(name), {.absolute = 3e-7, .of_input = 2e-14});
      const Arrays huge = {random.array(f32, {5000}, -3e38, 3e38)};
      for (const Array& result : Subject(random, huge, by_name(name)).run(huge))
        EXPECT_TRUE(std::ranges::all_of(result.values, [](double value) { return std::abs(value) <= 1; }));
    }
  });
}

TEST(Elementwise, GeluVanishesFarBelowZero) {
  for_each_seed(1, [](Random& random) {
    for (const char* name : {"gelu", "gelu_tanh"})
      check(random, {Array(f32, {5}, {-6, -10, -75, -1e10, -3e38})},
            {[&](const Values& x) { return elementwise(name, {x[0]}); }, Array(f32, {5}, {0})});
  });
}

TEST(Elementwise, CastsBetweenEveryPairOfTypes) {
  const DType types[] = {f32, f64, f16, bf16, s8, u8, s16, u16, s32, s64, boolean};
  for (DType from : types)
    for (DType to : types)
      for_each_seed(1, [&](Random& random) {
        const Dims shape = {random.size(9), 37};
        Array x = random.array(from, shape, -60000, 60000);
        if (is_float(from) && is_integer(to))
          x = random.array(from, shape, to == u8 || to == u16 ? 0 : -120, 120);
        else if (is_float(from))
          x = random.sprinkle(x, {0.0, inf, not_a_number, 1e-6, 1e-40, 65519, 65520});
        // From f64, 16-bit floats are reached through f32, as in PyTorch.
        check(random, {from == f64 && size_of(to) == 2 ? cast(cast(x, f32), f64) : x},
              [&](const auto& x) { return cast(x[0], to); });
      });
}

TEST(Elementwise, WideIntegersKeepEveryBit) {
  constexpr int64_t big = (int64_t{1} << 60) + 1, lowest = std::numeric_limits<int64_t>::min();
  const int64_t a[] = {big, -big, lowest, 3}, b[] = {3, 7, -1, 39};
  Graph graph;
  const Value x = graph.input("a", s64, {4}), y = graph.input("b", s64, {4});
  for (const Value& output : {x * y, x / y, remainder(x, y), x + big, slice(pow(x, y), {0}, {3}, {4})})
    graph.output(output);
  const std::vector<std::vector<int64_t>> expected = {{3 * big, -7 * big, lowest, 117},
                                                      {big / 3, -big / 7, lowest, 0},
                                                      {big % 3, 7 - big % 7, 0, 3},
                                                      {2 * big, 0, lowest + big, big + 3},
                                                      {4052555153018976267}};
  std::vector<std::vector<int64_t>> actual;
  for (const Tensor& result : compile(graph).run({view(a, {4}), view(b, {4})}))
    actual.emplace_back(result.data<int64_t>(), result.data<int64_t>() + result.size());
  EXPECT_EQ(actual, expected);
}

TEST(Elementwise, LargeTensors) {
  for_each_seed(12, [](Random& random) {
    const Dims shape = {random.size(4), random.between(50, 300), random.between(200, 700)};
    check(random, {random.array(f32, shape), random.array(f32, random.broadcastable_to(shape))}, by_name("sub"));
  });
}

}  // namespace
}  // namespace kiln::test

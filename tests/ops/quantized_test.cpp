#include <cmath>

#include "device.hpp"
#include "geometry.hpp"

namespace kiln::test {
namespace {

std::pair<double, double> range_of(DType type) {
  if (type == s4 || type == u4) return type == s4 ? std::pair{-8, 7} : std::pair{0, 15};
  return type == s8 ? std::pair{-128, 127} : type == u8 ? std::pair{0, 255} : std::pair{-32768, 32767};
}

bool is_float_format(DType type) { return type == f8e4m3 || type == f8e5m2 || type == f4e2m1; }

/// Over the type's whole range. Codes come as the numbers that they stand for, to be cast in the graph.
Array random_codes(Random& random, DType type, const Dims& shape) {
  if (!is_float_format(type))
    return random.array(is_code(type) ? s8 : type, shape, range_of(type).first, range_of(type).second);
  return Array::generate(f32, shape, [&](const Dims&) {
    if (type == f4e2m1) return random.pick({0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0}) * random.pick({-1, 1});
    return type == f8e4m3 ? std::ldexp(random.between(-14, 14), random.between(-9, 5))
                          : std::ldexp(random.between(-7, 7), random.between(-16, 13));
  });
}

/// A quantized tensor, as the inputs of a test.
struct Coded {
  DType type;
  Array codes, scale, zero;
  int axis = 0;
  int64_t group = 0;

  Coded(Random& random, DType type, const Dims& shape, const Dims& parameters, bool has_zero, DType scale_type = f32)
      : type(type),
        codes(random_codes(random, type, shape)),
        scale(random.array(scale_type, parameters, 0.001, 0.01)),
        zero(has_zero && !is_float_format(type) ? random_codes(random, type, parameters) : Array(s8, {}, {0})) {}

  Dims parameter_index(Dims index) const {
    if (group) index[axis] /= group;
    return index;
  }
  Array centred() const {
    return Array::generate(f64, codes.shape, [&](const Dims& at) { return codes[at] - zero[parameter_index(at)]; });
  }
  Array numbers() const {
    const Array steps = centred();
    return Array::generate(f64, codes.shape, [&](const Dims& at) { return steps[at] * scale[parameter_index(at)]; });
  }
  Arrays after(Arrays inputs) const {
    inputs.insert(inputs.end(), {codes, scale, zero});
    return inputs;
  }
  Value dequantized(const Values& x, int first) const {
    return dequantize(cast(x[first], type), {x[first + 1], x[first + 2], axis, group});
  }
};

Array as_type(Array array, DType type) {
  array.dtype = type;
  return array;
}

Array magnitudes(const Array& x) { return elementwise("abs", {x}); }

/// Runs once, and compares with the answer in f64. Returns the steps.
std::vector<StepInfo> check_sums(Random& random, const Arrays& inputs, const std::function<Value(const Values&)>& build,
                                 const Array& answer, const Array& terms, const Options& options) {
  Subject subject(random, inputs, {build, answer}, options);
  const std::vector<StepInfo> steps = subject.steps(inputs);
  expect_close(subject.run(inputs)[0], answer, {.of_terms = sum_bound.of_terms, .narrow_weights = 1}, terms);
  return steps;
}

TEST(Quantize, RoundsSaturatesAndComesBack) {
  for_each_seed(150, [](Random& random) {
    const DType type = random.pick({s8, u8, s4, u4, s16});
    const Dims shape = random.shape(random.between(1, 3));
    const int axis = random.between(0, shape.size() - 1);
    const int64_t group = random.one_in(2) ? random.size(20) : 0;
    Dims parameters = group ? shape : random.broadcastable_to(shape);
    if (group) parameters[axis] = (shape[axis] + group - 1) / group;
    parameters = join(Dims::filled(shape.size() - parameters.size(), 1), parameters);
    Coded q(random, type, shape, parameters, random.one_in(2));
    q.axis = axis, q.group = group;
    note("axis, group", {axis, group});
    check(random, q.after({}), {[&](const Values& x) { return q.dequantized(x, 0); }, as_type(q.numbers(), f32)});

    const Array x = random.sprinkle(random.array(f32, shape), {inf, -inf, 1e30});
    const Array steps = Array::generate(s32, shape, [&](const Dims& at) {
      const Dims of = q.parameter_index(at);
      return std::clamp(std::nearbyint(round_to(f32, x[at] / q.scale[of])) + q.zero[of], range_of(type).first,
                        range_of(type).second);
    });
    check(random, {x, q.scale, q.zero},
          {[&](const Values& v) {
             return cast(quantize(v[0], type, {v[1], v[2], axis, group}), s32);
           },
           steps});
  });
}

TEST(Quantize, AFitIsWithinHalfAStep) {
  for_each_seed(60, [](Random& random) {
    const bool symmetric = random.one_in(2);
    const DType type = symmetric ? random.pick({s8, s4}) : random.pick({s8, u8, u4});
    const Array x = random.array(f32, {random.size(70), random.size(70)}, random.pick({-1, 0}), random.pick({0, 1}));
    const Dims axes = random.pick<Dims>({{}, {0}, {-1}});
    const int64_t group = axes.empty() ? 0 : random.pick({0, 16, 32});
    const auto [lowest, highest] = range_of(type);
    const auto round_trip = [&](const Values& v) {
      const Quantization fit = fit_quantization(v[0], type, axes, group, symmetric);
      return dequantize(quantize(v[0], type, fit), fit);
    };
    check(random, {x}, {round_trip, x}, {.absolute = 1.0001 / (symmetric ? 2 * highest : highest - lowest)},
          {{Role::weights}});
  });
}

void check_byte_matmul(Random& random, const Dims& a_batch, const Dims& b_batch, int64_t rows, int64_t depth,
                       int64_t columns) {
  const auto operand = [&](const Dims& batch, const Dims& shape, const Dims& parameters) {
    return Coded(random, random.pick({s8, u8}), join(batch, shape),
                 join(Dims::filled(batch.size(), 1), random.one_in(2) ? parameters : Dims{1, 1}), random.one_in(2));
  };
  const Coded a = operand(a_batch, {rows, depth}, {rows, 1}), b = operand(b_batch, {depth, columns}, {1, columns});
  const Options options = {{Role::any, Role::any, Role::any, Role::weights, Role::any, Role::weights}};
  const Arrays inputs = b.after(a.after({}));
  check(random, inputs,
        {[](const Values& x) { return matmul_integer(x[0], x[3], x[2], x[5]); },
         as_type(matmul(a.centred(), b.centred()), s32)},
        {}, options);
  check_sums(
      random, inputs, [&](const Values& x) { return matmul(a.dequantized(x, 0), b.dequantized(x, 3)); },
      as_type(matmul(a.numbers(), b.numbers()), f32), matmul(magnitudes(a.numbers()), magnitudes(b.numbers())),
      options);
}

TEST(Integers, MatmulIsExactInEveryPairing) {
  for_each_seed(200, [](Random& random) {
    const Dims batch = random.shape(random.between(0, 2), 6);
    check_byte_matmul(random, random.broadcastable_to(batch), random.broadcastable_to(batch), random.size_or_zero(40),
                      random.size_or_zero(90), random.size_or_zero(90));
  });
}

void check_byte_conv(Random& random, int64_t batch, const Channels& c, const Geometry& g) {
  const Dims one = Dims::filled(g.sizes.size() + 2, 1), per_output = join({c.groups * c.outputs}, part(one, 1));
  const Coded x(random, random.pick({s8, u8}), join({batch, c.groups * c.inputs}, g.sizes), one, !random.one_in(3));
  const Coded w(random, random.pick({s8, s8, u8}), join({c.groups * c.outputs, c.inputs}, g.kernel),
                random.one_in(2) ? one : per_output, random.one_in(3));
  const auto sums = [&](const Array& image, const Array& weights) {
    return conv(image, weights, 0.0, g.window, c.groups);
  };
  const Options options = {{Role::any, Role::any, Role::weights, Role::weights, Role::any, Role::weights},
                           {.direct_arithmetic = true}};
  const Arrays inputs = w.after(x.after({}));
  check(random, inputs,
        {[&](const Values& v) { return conv_integer(v[0], v[3], v[2], v[5], g.window, c.groups); },
         as_type(sums(x.centred(), w.centred()), s32)},
        {}, options);
  check_sums(
      random, inputs,
      [&](const Values& v) { return conv(x.dequantized(v, 0), w.dequantized(v, 3), {}, g.window, c.groups); },
      as_type(sums(x.numbers(), w.numbers()), f32), sums(magnitudes(x.numbers()), magnitudes(w.numbers())), options);
}

TEST(Integers, ConvIsExactInEveryPairing) {
  for_each_seed(200, [](Random& random) {
    const Geometry geometry = random_geometry(random);
    check_byte_conv(random, random.size_or_zero(2), random_channels(random), geometry);
  });
}

TEST(Integers, LargeLayers) {
  const auto square = [](int64_t size, int64_t taps, int64_t stride) {
    return Geometry{{size, size + 1}, {taps, taps}, {{stride, stride}, {}, {taps / 2, taps / 2}, {taps / 2, taps / 2}}};
  };
  for_each_seed(3, [&](Random& random) {
    check_byte_matmul(random, {}, {}, 1, 1100, 517);
    check_byte_matmul(random, {}, {}, 130, 259, 133);
    check_byte_matmul(random, {}, {}, 9, 12003, 35);
    check_byte_conv(random, 1, {1, 3, 32}, square(31, 7, 2));
    check_byte_conv(random, 1, {1, 130, 70}, square(14, 1, 2));
    check_byte_conv(random, 1, {1, 1200, 20}, square(4, 3, 1));
    check_byte_conv(random, 2, {2, 64, 48}, square(6, 3, 1));
    check_byte_conv(random, 1, {100, 1, 1}, square(20, 3, 2));
  });
}

TEST(Integers, Pools) {
  for_each_seed(80, [](Random& random) {
    const Geometry g = random_geometry(random, true);
    const Coded x(random, random.pick({s8, u8}), join({random.size(2), random.size(40)}, g.sizes), {}, true);
    const bool padded = random.one_in(2);
    const Options options = {{Role::any, Role::weights, Role::weights}};
    const auto mean = [&](const auto& image) { return average_pool(image, g.kernel, g.window, false, padded); };
    check_sums(
        random, x.after({}), [&](const Values& v) { return mean(x.dequantized(v, 0)); },
        as_type(mean(x.numbers()), f32), mean(magnitudes(x.numbers())), options);
    check(random, x.after({}),
          {[&](const Values& v) { return max_pool(x.dequantized(v, 0), g.kernel, g.window); },
           as_type(max_pool(x.numbers(), g.kernel, g.window), f32)},
          {}, options);
  });
}

TEST(Integers, TheMaximumOfPaddingIsTheLowestValue) {
  for_each_seed(4, [](Random& random) {
    const auto pooled = [](const Value& x) { return max_pool(x, {1}, {.pad_before = {1}, .pad_after = {0}}); };
    const Array x(s8, {1, 1, 2}, {-5, 7});
    check(random, {x}, {[&](const Values& v) { return pooled(v[0]); }, Array(s8, {1, 1, 3}, {-128, -5, 7})});
    check(random, {x, Array(f32, {}, {2})},
          {[&](const Values& v) { return pooled(dequantize(v[0], {v[1]})); }, Array(f32, {1, 1, 3}, {-inf, -10, 14})});
  });
}

TEST(Integers, ARequantizedLayerIsOneStep) {
  Graph graph;
  const Tensor weights(s8, {32, 32, 3, 3});
  std::fill_n(weights.data<int8_t>(), weights.size(), 1);
  const Quantization q = {graph.scalar(0.5), graph.scalar(3, u8)};
  const Value x = dequantize(graph.input("x", u8, {1, 32, 9, 9}), q);
  const Value y = conv(x, dequantize(graph.constant(weights), {graph.scalar(0.25)}), {}, {{}, {}, {1, 1}, {1, 1}});
  graph.output(quantize(relu(y + x), u8, q));
  View image = view(nullptr, u8, {1, 32, 9, 9});
  image.strides = channels_last_strides(image.shape);
  std::string operators;
  for (const StepInfo& step : compile(graph, Device::cpu(), {.keep_channels_last = true}).explain({image}))
    if (step.nest != "map" || step.operators != "conv")  // Some CPUs widen the bytes first.
      operators += step.nest + ": " + step.operators + ";";
  EXPECT_TRUE(operators.starts_with("contract: conv") && operators.ends_with("relu+quantize;")) << operators;
  EXPECT_EQ(std::ranges::count(operators, ';'), 1) << operators;
}

void check_coded_matmul(Random& random, const Dims& batch, int64_t rows, int64_t depth, int64_t columns) {
  const DType format = random.pick({s4, s4, u4, u4, s8, u8, f8e4m3, f8e5m2, f4e2m1}), type = random.narrow_float_type();
  const int64_t group =
                    type == f32 && random.one_in(8) ? random.size(24) : random.pick({0, 16, 32, 32, 48, 64, 128, 256}),
                groups = group ? (depth + group - 1) / group : 1;
  const bool transposed = batch.empty() && random.one_in(2), byte_rows = random.one_in(3) && type == f32;
  const auto laid = [&](int64_t along_depth) {
    return transposed ? Dims{columns, along_depth} : join(batch, {along_depth, columns});
  };
  note("format " + std::string(name_of(format)) + ", group, transposed, byte rows", {group, transposed, byte_rows});
  Coded w(random, format, laid(depth), laid(groups), random.one_in(2), type);
  w.axis = transposed ? 1 : batch.size(), w.group = group;
  if (type == f32 && random.one_in(3)) w.scale = as_type(cast(w.scale, random.pick({f16, bf16})), f32);
  if (type == f16) w.scale = cast(w.scale * 0.1, f16);
  Coded a(random, s8, {rows, depth}, {rows, groups}, false);
  a.axis = 1, a.group = group;
  const Array x = byte_rows ? a.numbers() : as_type(random.array(type, {rows, depth}), f64);
  const Array weights = transposed ? transpose(w.numbers()) : w.numbers();
  const Role role = random.one_in(4) ? Role::fixed : Role::constant;
  Options options = {{role, random.one_in(8) ? Role::fixed : role, role, Role::batched}};
  // Weights that are few, or in odd groups, are dequantized beforehand, and so rounded to their type.
  if (type != f32 && element_count(w.codes.shape) <= 256) options.roles[0] = Role::fixed;
  const Arrays inputs = byte_rows ? a.after(w.after({})) : Arrays{w.codes, w.scale, w.zero, as_type(x, type)};
  const auto build = [&](const Values& v) {
    const Value b = w.dequantized(v, 0);
    return matmul(byte_rows ? a.dequantized(v, 3) : v[3], transposed ? transpose(b) : b);
  };
  check_sums(random, inputs, build, as_type(matmul(x, weights), type), matmul(magnitudes(x), magnitudes(weights)),
             options);
}

TEST(CodedWeights, EveryFormatAndGroup) {
  for_each_seed(400, [](Random& random) {
    check_coded_matmul(random, random.one_in(5) ? Dims{2} : Dims{}, random.size(40),
                       random.one_in(2) ? 32 * random.size(9) : random.size(300), random.size(90));
  });
}

// GPUs take a few rows by whole chunks of the depth in a kernel of their own.
TEST(CodedWeights, WholeChunks) {
  for_each_seed(gpu_seeds(20, 300), [](Random& random) {
    check_coded_matmul(random, {}, random.size(120), 128 * random.size(9), random.size(90));
  });
}

TEST(CodedWeights, EightBitFloatsOnBothSides) {
  for_each_seed(gpu_seeds(30, 100), [](Random& random) {
    const int64_t rows = random.size(200), depth = random.one_in(4) ? random.size(300) : 16 * random.size(40),
                  columns = random.size(200);
    const auto side = [&](const Dims& shape, const Dims& scales) {
      return Coded(random, random.pick({f8e4m3, f8e5m2}), shape, random.one_in(3) ? Dims{1, 1} : scales, false);
    };
    const Coded a = side({rows, depth}, {rows, 1}), b = side({depth, columns}, {1, columns});
    const auto build = [&](const Values& v) {
      return matmul(dequantize(cast(v[0], a.type), {v[1]}), dequantize(cast(v[2], b.type), {v[3]}));
    };
    const Array answer = as_type(matmul(a.numbers(), b.numbers()), f32);
    const Role role = random.pick({Role::fixed, Role::constant});
    Subject subject(random, {a.codes, a.scale, b.codes, b.scale}, {build, answer},
                    {{Role::fixed, Role::fixed, role, role}});
    expect_close(subject.run({a.codes, a.scale, b.codes, b.scale})[0], answer,
                 tested_device().kind == Device::Kind::cuda ? Bound{.of_terms = 0x1p-10} : sum_bound,
                 matmul(magnitudes(a.numbers()), magnitudes(b.numbers())));
  });
}

TEST(CodedWeights, LargeLayers) {
  for_each_seed(12, [](Random& random) {
    check_coded_matmul(random, {}, random.size(3), 1152, 333);
    check_coded_matmul(random, {}, random.between(4, 20), 5000, 40);
    check_coded_matmul(random, {}, 210, 640, 70);
  });
}

TEST(SixteenBits, EveryKindOfOperator) {
  const Window same = {.padding = Window::Padding::same_upper};
  for (const DType type : {f16, bf16})
    for_each_seed(3, [&](Random& random) {
      // Far from 0, so that a sum kept in 16 bits would show.
      const Arrays inputs = {random.array(type, {2, 20, 9, 70}, 0.5, 2), random.array(type, {20}, 0.5, 2),
                             random.array(type, {20, 20, 3, 3}), random.array(type, {20, 1, 3, 3})};
      check(random, inputs,
            [&](const auto& v) {
              const auto &x = v[0], &c = v[1];
              return std::vector{gelu(x),
                                 reduce_sum(x, {1, 3}),
                                 reduce_mean(x),
                                 reduce_variance(x, {3}),
                                 reduce_max(x, {1}),
                                 cumsum(x, 3),
                                 softmax(x),
                                 log_softmax(x, 1),
                                 layer_norm(x),
                                 rms_norm(x),
                                 group_norm(x, 5, c, c),
                                 instance_norm(x),
                                 batch_norm(x, c, c, c, c),
                                 batch_norm_training(x).output,
                                 lrn(x, 5),
                                 matmul(x, transpose(x, {0, 1, 3, 2})),
                                 conv(x, v[2], c, same),
                                 conv(x, v[3], c, same, 20),
                                 conv_transpose(x, v[2], c, {{2, 2}}),
                                 max_pool(x, {3, 3}),
                                 average_pool(x, {3, 3}),
                                 resize(x, Dims{2, 20, 14, 33}, {Resampling::Mode::linear}),
                                 attention(x, x, x)};
            },
            chain_bound, {{Role::any, Role::any, Role::weights, Role::weights}});
    });
}

TEST(SixteenBits, WidenedOperandsMix) {
  for_each_seed(80, [](Random& random) {
    const int64_t rows = random.size(60), depth = random.size(90), columns = random.size(90);
    check(random,
          {random.array(random.pick({f32, f16, bf16}), {rows, depth}),
           random.array(random.pick({f16, bf16}), {columns, depth})},
          [](const auto& x) { return matmul(cast(x[0], f32), transpose(cast(x[1], f32))); }, sum_bound,
          {{Role::any, Role::weights}});
  });
}

TEST(SixteenBits, LargeProducts) {
  for (const Dims& one : {Dims{1, 1100, 517}, {130, 515, 133}, {7, 9001, 35}, {30, 64, 1030}})
    for_each_seed(4, [&](Random& random) {
      const DType type = random.pick({f16, bf16, f64});
      check(random, {random.array(type, {one[0], one[1]}), random.array(type, {one[1], one[2]})},
            [](const auto& x) { return matmul(x[0], x[1]); }, sum_bound, {{Role::batched, Role::weights}});
    });
}

}  // namespace
}  // namespace kiln::test

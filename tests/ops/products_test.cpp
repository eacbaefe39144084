#include "geometry.hpp"

namespace kiln::test {
namespace {

const Function product = [](const auto& x) { return matmul(x[0], x[1]); };

TEST(Matmul, BatchedAndBroadcast) {
  for_each_seed(300, [](Random& random) {
    const DType type = random.one_in(8) ? random.pick({s32, s64}) : random.float_type();
    const Dims batch = random.shape(random.between(0, 2), 8);
    const int64_t rows = random.size_or_zero(40), depth = random.size_or_zero(70), columns = random.size_or_zero(70);
    const Dims a = random.one_in(10) ? Dims{depth} : join(random.broadcastable_to(batch), {rows, depth});
    const Dims b = random.one_in(10) ? Dims{depth} : join(random.broadcastable_to(batch), {depth, columns});
    check(random, {random.array(type, a), random.array(type, b)}, product, sum_bound);
  });
}

TEST(Matmul, TransposedOperandsAndResult) {
  for_each_seed(40, [](Random& random) {
    const int64_t rows = random.size(50), depth = random.size(50), columns = random.size(50);
    check(
        random, {random.array(f32, {depth, rows}), random.array(f32, {columns, depth})},
        [](const auto& x) { return transpose(matmul(transpose(x[0]), transpose(x[1]))); }, sum_bound);
  });
}

TEST(Matmul, AFewRowsByTransposedWeights) {
  for_each_seed(30, [](Random& random) {
    const DType type = random.float_type();
    const int64_t depth = random.between(120, 700);
    check(random,
          {random.array(type, {random.size(2), random.size(5), depth}), random.array(type, {random.size(60), depth})},
          [](const auto& x) { return matmul(x[0], transpose(x[1])); }, sum_bound,
          {{Role::any, Role::fixed}, {}, {}, true});
  });
}

/// Rows from few to many, so that the weights are read in place, as dot products, transposed in registers or in strips.
TEST(Matmul, RunTimeWeightsInEitherOrder) {
  for_each_seed(30, [](Random& random) {
    const DType type = random.one_in(3) ? random.float_type() : f32;
    const int64_t rows = random.size(random.pick({12, 45, 150})), columns = random.size(random.pick({20, 150}));
    const int64_t depth = random.size(random.pick({30, 300, 2500}));
    const bool turns = !random.one_in(3);
    const Arrays inputs = {random.array(type, {rows, depth}),
                           random.array(type, turns ? Dims{columns, depth} : Dims{depth, columns}),
                           random.array(type, {columns})};
    check(random, inputs, [&](const auto& x) { return matmul(x[0], turns ? transpose(x[1]) : x[1]) + x[2]; },
          {.ulps = 1, .of_terms = type == f32 || type == f64 ? sum_bound.of_terms : 1e-2},
          {{Role::fixed, Role::fixed}, {}, {}, true});
  });
}

TEST(Matmul, ManyRowsByAFewColumns) {
  for_each_seed(16, [](Random& random) {
    const int64_t batch = random.size(2), depth = random.between(120, 300);
    check(random,
          {random.array(f32, {batch, random.between(30, 70), depth}),
           random.array(f32, {random.pick({int64_t{1}, batch}), depth, random.size(9)})},
          product, sum_bound, {{Role::any, Role::weights}, {}, {}, true});
  });
}

TEST(Matmul, LargeShapes) {
  // Batch, rows, depth and columns.
  const Dims cases[] = {{1, 257, 515, 263}, {1, 1, 1100, 1301}, {1, 5, 2051, 517}, {1, 16, 769, 1025},
                        {1, 2053, 67, 97},  {1, 1201, 301, 1},  {1, 7, 40009, 19}, {1, 50, 31, 4099},
                        {701, 8, 8, 8},     {12, 65, 64, 129}};
  for (const Dims& one : cases)
    for_each_seed(3, [&](Random& random) {
      check(random, {random.array(f32, {one[0], one[1], one[2]}), random.array(f32, {one[0], one[2], one[3]})}, product,
            sum_bound, {{Role::batched, Role::weights}});
    });
}

void check_conv(Random& random, DType type, int64_t batch, const Channels& c, const Geometry& g, bool direct = true) {
  const Arrays inputs = {random.array(type, join({batch, c.groups * c.inputs}, g.sizes)),
                         random.array(type, join({c.groups * c.outputs, c.inputs}, g.kernel)),
                         random.array(type, {c.groups * c.outputs})};
  check(random, inputs, [&](const auto& x) { return conv(x[0], x[1], x[2], g.window, c.groups); },
        direct ? sum_bound : winograd_bound, {{Role::any, Role::weights}, {.direct_arithmetic = direct}});
}

TEST(Conv, RandomGeometry) {
  for_each_seed(400, [](Random& random) {
    const Geometry geometry = random_geometry(random);
    const Channels channels = random_channels(random);
    const DType type = random.float_type();
    check_conv(random, type, random.size_or_zero(2), channels, geometry);
  });
}

TEST(Conv, DepthwiseOverSeveralBandsOfLines) {
  for_each_seed(24, [](Random& random) {
    const Dims shape = {random.size(2), random.pick({2, 3, 19, 32}), random.between(15, 45), random.between(15, 40)};
    const auto pair = [&](int low, int high) { return Dims{random.between(low, high), random.between(low, high)}; };
    const Window window = {pair(1, 2), pair(1, 2), pair(0, 4), pair(0, 4)};
    const Arrays inputs = {random.array(f32, shape), random.array(f32, join({shape[1], 1}, pair(2, 7))),
                           random.array(f32, {shape[1]})};
    const Dims planar = {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1};
    for (const Dims& strides : {planar, Dims{planar[0], 1, shape[3] * shape[1], shape[1]}})
      check(random, inputs, [&](const auto& x) { return conv(x[0], x[1], x[2], window, shape[1]); }, sum_bound,
            {{Role::any, Role::weights}, {}, strides});
  });
}

TEST(Conv, LargeRunTimeWeightsInEitherOrder) {
  for_each_seed(16, [](Random& random) {
    const int64_t groups = random.pick({1, 1, 2}), channels = random.between(40, 230), kernel = random.pick({1, 3, 3});
    const int64_t outputs = groups * random.between(20, 110), pad = kernel / 2;
    const bool is_last = random.one_in(2), direct = random.one_in(2);
    const Arrays inputs = {
        random.array(f32, {1, groups * channels, random.size(15), random.size(15)}),
        random.array(f32, is_last ? Dims{outputs, kernel, kernel, channels} : Dims{outputs, channels, kernel, kernel}),
        random.array(f32, {outputs})};
    const auto function = [&](const auto& x) {
      return conv(x[0], is_last ? transpose(x[1], {0, 3, 1, 2}) : x[1], x[2], {{}, {}, {pad, pad}, {pad, pad}}, groups);
    };
    check(random, inputs, function, direct ? sum_bound : winograd_bound,
          {{Role::fixed, Role::fixed}, {.direct_arithmetic = direct}, {}, true});
  });
}

TEST(Conv, DefaultsAndNoBias) {
  for_each_seed(10, [](Random& random) {
    check(random, {random.array(f32, {2, 5, 9, 11}), random.array(f32, {5, 5, 2, 3})},
          [](const auto& x) {
            return std::vector{conv(x[0], x[1]), conv_transpose(x[0], x[1])};
          },
          sum_bound, {{Role::any, Role::weights}});
  });
}

TEST(Conv, ThreeByThreeWithManyChannels) {
  for_each_seed(24, [](Random& random) {
    const Geometry geometry = {{random.between(6, 30), random.between(6, 30)},
                               {3, 3},
                               {.pad_before = {random.between(0, 2), random.between(0, 2)},
                                .pad_after = {random.between(0, 2), random.between(0, 2)}}};
    const Channels channels = {random.pick({1, 1, 1, 2}), random.between(16, 70), random.between(16, 70)};
    note("before", geometry.window.pad_before), note("after", geometry.window.pad_after),
        note("groups", {channels.groups});
    check_conv(random, f32, random.size(2), channels, geometry, false);
  });
}

TEST(Conv, ThreeByThreeWithAnEpilogue) {
  for_each_seed(8, [](Random& random) {
    const Dims shape = {random.size(2), random.between(16, 50), random.between(8, 22), random.between(8, 22)};
    const Arrays inputs = {random.array(f32, shape), random.array(f32, {shape[1], shape[1], 3, 3}, -0.2, 0.2),
                           random.array(f32, {shape[1]}), random.array(f32, random.broadcastable_to(shape))};
    check(random, inputs,
          [](const auto& x) {
            const Window same = {.padding = Window::Padding::same_upper};
            return conv(gelu(conv(x[0], x[1], x[2], same) * x[3]) + x[0], x[1], x[2], same);
          },
          chain_bound, {{Role::any, Role::weights}});
  });
}

TEST(Conv, LargeLayers) {
  const auto square = [](int64_t size, int64_t taps, int64_t stride) {
    return Geometry{{size, size + 1}, {taps, taps}, {{stride, stride}, {}, {taps / 2, taps / 2}, {taps / 2, taps / 2}}};
  };
  for_each_seed(2, [&](Random& random) {
    check_conv(random, f32, 1, {1, 3, 32}, square(75, 7, 2));
    check_conv(random, f32, 2, {1, 530, 70}, square(14, 1, 1));
    check_conv(random, f32, 1, {1, 130, 130}, square(27, 1, 2));
    check_conv(random, f32, 1, {1, 260, 100}, square(7, 3, 1));
    check_conv(random, f32, 1, {1, 260, 100}, square(14, 3, 1), false);
    check_conv(random, f32, 1, {50, 1, 1}, square(28, 7, 1));
    check_conv(random, f32, 2, {100, 1, 1}, square(57, 3, 2));
    check_conv(random, f32, 1, {32, 4, 4}, square(28, 3, 1));
  });
}

TEST(Conv, Transposed) {
  for_each_seed(200, [](Random& random) {
    Geometry g = random_geometry(random);
    Dims extra;
    for (int axis = 0; axis < g.kernel.size(); ++axis) {
      const int64_t extent = (g.kernel[axis] - 1) * g.window.dilations[axis] + 1;
      int64_t& stride = g.window.strides[axis];
      g.sizes[axis] = random.size(g.kernel.size() == 3 ? 3 : 9);
      if (g.window.padding != Window::Padding::given) {
        stride = std::min(stride, extent);
        continue;
      }
      g.window.pad_before[axis] = random.between(-1, (extent - 1) / 2);
      g.window.pad_after[axis] = random.between(-1, (extent - 1) / 2);
      extra.push_back(random.between(0, stride - 1));
    }
    note("but strides", g.window.strides), note("before", g.window.pad_before), note("after", g.window.pad_after),
        note("output padding", extra);
    const Channels c = random_channels(random);
    const Arrays inputs = {random.array(f32, join({random.size_or_zero(2), c.groups * c.inputs}, g.sizes)),
                           random.array(f32, join({c.groups * c.inputs, c.outputs}, g.kernel)),
                           random.array(f32, {c.groups * c.outputs})};
    check(random, inputs, [&](const auto& x) { return conv_transpose(x[0], x[1], x[2], g.window, c.groups, extra); },
          sum_bound, {{Role::any, Role::weights}, {.direct_arithmetic = true}});
  });
}

TEST(Pool, MaxAndAverage) {
  for_each_seed(200, [](Random& random) {
    const Geometry g = random_geometry(random, true);
    const bool ceil_mode = g.window.padding == Window::Padding::given && random.one_in(2),
               count_padding = random.one_in(2);
    Array x = random.array(random.one_in(8) ? random.pick({s8, u8}) : random.float_type(),
                           join({random.size_or_zero(2), random.size(20)}, g.sizes));
    if (is_float(x.dtype) && random.one_in(4)) x = random.sprinkle(x, {not_a_number, inf, -inf});
    note("ceil mode, count padding", {ceil_mode, count_padding});
    check(random, {x}, [&](const auto& x) { return max_pool(x[0], g.kernel, g.window, ceil_mode); });
    if (is_float(x.dtype))
      check(
          random, {x}, [&](const auto& x) { return average_pool(x[0], g.kernel, g.window, ceil_mode, count_padding); },
          sum_bound);
  });
}

TEST(Pool, MaxKeepsNansLocal) {
  for_each_seed(12, [](Random& random) {
    const int64_t channels = random.between(2, 40);
    Array image = random.array(f32, {1, channels, 11, 30});
    for (const double special : {NAN, NAN, INFINITY, -INFINITY, INFINITY, -INFINITY})
      image.values[random.between(0, 330 * channels - 1)] = special;
    const Window window = {{1, random.between(1, 2)}, {}, {1, 1}, {1, 1}};
    check(random, {image},
          [&](const auto& x) {
            return max_pool(x[0], {3, 3}, window);
          },
          {}, {.first_strides = {330 * channels, 1, 30 * channels, channels}});
  });
}

TEST(Pool, LargeImages) {
  for_each_seed(3, [](Random& random) {
    const Window window = {{2, 2}, {}, {1, 1}, {1, 1}};
    check(random, {random.array(f32, {2, 35, 83, 85})},
          [&](const auto& x) {
            return std::vector{max_pool(x[0], {3, 3}, window), average_pool(x[0], {3, 3}, window)};
          },
          {.absolute = 5e-7});
  });
}

TEST(Resize, ToSizesAndByScales) {
  for_each_seed(200, [](Random& random) {
    const Resampling how = {static_cast<Resampling::Mode>(random.between(0, 1)),
                            static_cast<Resampling::Coordinates>(random.between(0, 4)),
                            static_cast<Resampling::Rounding>(random.between(0, 3))};
    const bool is_linear = how.mode == Resampling::Mode::linear;
    const Array x =
        random.array(is_linear ? random.float_type() : random.number_type(),
                     join({random.size(2), random.size(18)}, random.shape(random.between(1, 3), 80, false)));
    Dims shape = x.shape;
    Array scales(f32, {x.rank()}, {1});
    for (int axis = random.one_in(8) ? 0 : 2; axis < x.rank(); ++axis) {
      shape[axis] = random.size(2 * shape[axis] + 2);
      scales.values[axis] = x.shape[axis] < 4 ? 2 : random.pick({0.5, 0.75, 1.0, 1.5, 2.0, 3.0});
    }
    note("mode, coordinates, rounding", {is_linear, static_cast<int>(how.coordinates), static_cast<int>(how.rounding)});
    note("shape", shape), note("scales " + testing::PrintToString(scales.values));
    const Bound bound = {.absolute = is_linear ? 1e-6 : 0};
    check(
        random, {x}, [&](const auto& x) { return resize(x[0], shape, how); }, bound);
    check(random, {x, scales}, [&](const auto& x) { return rescale(x[0], x[1], how); }, bound,
          {{Role::any, Role::weights}});
  });
}

TEST(Resize, NearestOfPlanarImages) {
  for_each_seed(20, [](Random& random) {
    const Array x = random.array(random.number_type(), {2, 3, random.size(9), random.between(16, 70)});
    const Dims shape = {2, 3, random.size(20), x.shape[3] + random.between(1, 90)};
    check(random, {x}, [&](const auto& x) { return resize(x[0], shape, {Resampling::Mode::nearest}); }, {},
          {{Role::fixed}, {}, {}, true});
  });
}

void check_attention(Random& random, DType type, Dims batch, int64_t queries, int64_t keys, int64_t depth,
                     int64_t width) {
  const Dims shared = batch;
  if (!batch.empty()) batch.back() *= random.pick({1, 1, 2, 3});
  Arrays inputs = {random.array(type, join(batch, {queries, depth}), -2, 2),
                   random.array(type, join(shared, {keys, depth}), -2, 2),
                   random.array(type, join(shared, {keys, width}))};
  const Dims mask_shape = random.broadcastable_to(join(batch, {queries, keys}));
  if (!random.one_in(3))
    inputs.push_back(random.one_in(2) ? random.array(boolean, mask_shape)
                                      : random.sprinkle(random.array(type, mask_shape), {-inf}));
  const bool causal = random.one_in(3);
  const std::optional<double> scale = random.one_in(3) ? std::optional(0.125) : std::nullopt;
  note("causal, scaled", {causal, scale.has_value()});
  check(
      random, inputs,
      [&](const auto& x) {
        return x.size() == 4 ? attention(x[0], x[1], x[2], {x[3], causal, scale})
                             : attention(x[0], x[1], x[2], {.causal = causal, .scale = scale});
      },
      attention_bound);
}

TEST(Attention, MasksAndGroupedHeads) {
  for_each_seed(200, [](Random& random) {
    const Dims sizes = {random.size_or_zero(40), random.size_or_zero(70), random.size(40), random.size(40)};
    const DType type = random.narrow_float_type();
    check_attention(random, type, random.shape(random.between(0, 3), 4, false), sizes[0], sizes[1], sizes[2], sizes[3]);
  });
}

TEST(Attention, LargeSequences) {
  for_each_seed(2, [](Random& random) {
    check_attention(random, f32, {1, 1}, 301, 643, 64, 64);
    check_attention(random, f32, {2, 2}, 1, 4099, 80, 48);
  });
}

}  // namespace
}  // namespace kiln::test

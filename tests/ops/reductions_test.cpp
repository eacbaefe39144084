#include "check.hpp"
#include "device.hpp"

namespace kiln::test {
namespace {

struct Reduction {
  Dims shape, axes;
  bool keep;
};

Reduction random_reduction(Random& random, int64_t elements = 5000) {
  const Dims shape = random.shape(random.between(1, 5), elements);
  Dims axes = part(random.permutation(shape.size()), 0, random.between(0, 3));
  for (int64_t& axis : axes)
    if (random.one_in(2)) axis -= shape.size();
  note("axes", axes);
  return {shape, axes, random.one_in(2)};
}

Array now_and_then_special(Random& random, const Array& x) {
  return is_float(x.dtype) && random.one_in(4) ? random.sprinkle(x, {inf, -inf, not_a_number}) : x;
}

TEST(Reduce, SumAndMean) {
  for_each_seed(200, [](Random& random) {
    const Reduction r = random_reduction(random);
    const Array x = now_and_then_special(random, random.array(random.number_type(), r.shape));
    check(
        random, {x}, [&](const auto& x) { return reduce_sum(x[0], r.axes, r.keep); }, sum_bound);
    if (is_float(x.dtype))
      check(
          random, {x}, [&](const auto& x) { return reduce_mean(x[0], r.axes, r.keep); }, sum_bound);
  });
}

TEST(Reduce, Product) {
  for_each_seed(80, [](Random& random) {
    const Reduction r = random_reduction(random, 48);
    const Array x = random.array(random.pick({f32, f32, f64, s32, s64}), r.shape, -2, 2);
    check(random, {x}, [&](const auto& x) { return reduce_prod(x[0], r.axes, r.keep); }, {.relative = 48 * 6e-8});
  });
}

TEST(Reduce, MaxAndMin) {
  for_each_seed(200, [](Random& random) {
    const Reduction r = random_reduction(random);
    check(random, {now_and_then_special(random, random.array(random.any_type(), r.shape))}, [&](const auto& x) {
      return std::vector{reduce_max(x[0], r.axes, r.keep), reduce_min(x[0], r.axes, r.keep)};
    });
  });
}

TEST(Reduce, VarianceFarFromZero) {
  for_each_seed(100, [](Random& random) {
    const Reduction r = random_reduction(random);
    const double centre = random.pick({0.0, 1000.0});
    check(random, {random.array(random.pick({f32, f32, f64}), r.shape, centre - 1, centre + 1)},
          [&](const auto& x) { return reduce_variance(x[0], r.axes, r.keep); }, {.relative = 1e-5, .absolute = 1e-16});
  });
}

TEST(Reduce, ArgmaxAndArgmin) {
  for_each_seed(150, [](Random& random) {
    const DType type = random.number_type();
    // Whole numbers, so that there are ties.
    const Array x = now_and_then_special(
        random, cast(random.array(s32, random.shape(random.between(1, 4), 3000, false), 0, 20), type));
    const int axis = random.axis(x.rank());
    const bool keep = random.one_in(2), last = random.one_in(2);
    note("axis, keep, last", {axis, keep, last});
    check(random, {x}, [&](const auto& x) {
      return std::vector{argmax(x[0], axis, keep, last), argmin(x[0], axis, keep, last)};
    });
  });
}

TEST(Reduce, Cumsum) {
  for_each_seed(100, [](Random& random) {
    const Array x = random.array(random.number_type(), random.shape(random.between(1, 4)));
    const int axis = random.axis(x.rank());
    note("axis", {axis});
    check(
        random, {x}, [&](const auto& x) { return cumsum(x[0], axis); }, sum_bound);
  });
}

TEST(Reduce, LargeSumsDoNotDrift) {
  const std::pair<Dims, Dims> cases[] = {{{2000003}, {0}},   {{300007, 5}, {0}},  {{3, 400009}, {1}},
                                         {{20011, 67}, {0}}, {{1031, 1033}, {1}}, {{40, 19, 1601}, {0, 2}}};
  for (const auto& one : cases)
    for_each_seed(1, [&](Random& random) {
      const Array x = random.array(f32, one.first, 0.5, 1);
      check(random, {x},
            [&](const auto& x) {
              return std::vector{reduce_sum(x[0], one.second), reduce_max(x[0], one.second)};
            },
            {.relative = 1e-6}, {{Role::fixed}});
    });
}

TEST(Reduce, LargeSumsOfOneValueDoNotDrift) {
  // Equal terms round the same way each time, which is the worst case.
  for_each_seed(2, [](Random& random) {
    const Options fixed = {{Role::fixed}};
    for (const Dims& shape : {Dims{500009, 1}, Dims{100003, 3}, Dims{20011, 40}}) {
      const Array x(f32, shape, {0.1});
      check(
          random, {x}, [](const auto& x) { return reduce_sum(x[0], {0}); }, sum_bound, fixed);
      check(
          random, {x}, [](const auto& x) { return cumsum(x[0], 0); }, sum_bound, fixed);
      check(
          random, {x}, [](const auto& x) { return matmul(transpose(x[0]), x[0]); }, {.of_terms = 2e-5}, fixed);
    }
  });
}

TEST(Normalize, Softmax) {
  for_each_seed(150, [](Random& random) {
    const Array x =
        now_and_then_special(random, random.array(random.float_type(), random.shape(random.between(1, 4)), -8, 8));
    const int axis = random.axis(x.rank());
    note("axis", {axis});
    check(
        random, {x}, [&](const auto& x) { return softmax(x[0], axis); }, softmax_bound);
    check(random, {x}, [&](const auto& x) { return log_softmax(x[0], axis); }, {.relative = 1e-6, .absolute = 1e-6});
  });
}

TEST(Normalize, LayerAndRmsNorm) {
  for_each_seed(150, [](Random& random) {
    const Array x = random.array(random.float_type(), random.shape(random.between(1, 4)));
    const int first = random.one_in(2) ? x.rank() - 1 : random.between(0, x.rank() - 1);
    const Dims shape = random.one_in(3) ? random.broadcastable_to(x.shape) : part(x.shape, first);
    const Arrays inputs = {x, random.array(x.dtype, shape), random.array(x.dtype, shape)};
    note("first axis", {first});
    check(
        random, inputs, [&](const auto& x) { return layer_norm(x[0], x[1], x[2], 1e-3, first); }, norm_bound);
    check(
        random, inputs, [&](const auto& x) { return rms_norm(x[0], x[1], 1e-6, first); }, norm_bound);
    check(
        random, {x},
        [](const auto& x) {
          return std::vector{layer_norm(x[0]), rms_norm(x[0])};
        },
        norm_bound);
  });
}

/// An image and four lists with one positive element for each channel.
Arrays image_with_channel_lists(Random& random, DType type, const Dims& shape) {
  Arrays inputs = {random.array(type, shape)};
  while (inputs.size() < 5) inputs.push_back(random.array(type, {shape[1]}, 0.5, 1.5));
  return inputs;
}

void check_channel_norms(Random& random, const Arrays& inputs, int64_t groups) {
  note("groups", {groups});
  check(
      random, inputs, [&](const auto& x) { return group_norm(x[0], groups, x[1], x[2], 1e-3); }, norm_bound);
  check(
      random, inputs, [](const auto& x) { return instance_norm(x[0], x[1], x[2], 1e-3); }, norm_bound);
  check(
      random, inputs, [](const auto& x) { return batch_norm(x[0], x[1], x[2], x[3], x[4]); }, norm_bound);
  check(
      random, inputs,
      [](const auto& x) {
        const auto result = batch_norm_training(x[0], x[1], x[2], 1e-3);
        return std::vector{result.output, result.mean, result.variance};
      },
      norm_bound);
}

TEST(Normalize, OverChannels) {
  for_each_seed(80, [](Random& random) {
    const int64_t groups = random.size(5);
    const Dims shape = join({random.size_or_zero(3), groups * random.size(9)}, random.shape(random.between(1, 3), 100));
    check_channel_norms(random, image_with_channel_lists(random, random.float_type(), shape), groups);
  });
}

TEST(Normalize, WithoutScaleAndShift) {
  for_each_seed(10, [](Random& random) {
    check(
        random, image_with_channel_lists(random, f32, {2, 6, 23}),
        [](const auto& x) {
          return std::vector{group_norm(x[0], 3), instance_norm(x[0]), batch_norm(x[0], x[1], x[2]),
                             batch_norm_training(x[0]).output};
        },
        norm_bound);
  });
}

TEST(Normalize, LargeTensors) {
  for_each_seed(2, [](Random& random) {
    check_channel_norms(random, image_with_channel_lists(random, f32, {3, 44, 41, 43}), 4);
    for (const Dims& shape : {Dims{301, 769}, Dims{2, 100003}})
      check(
          random, {random.array(f32, shape, -4, 9)},
          [](const auto& x) {
            return std::vector{layer_norm(x[0]), softmax(x[0]), softmax(x[0], 0)};
          },
          norm_bound);
  });
}

// A GPU moves each row's vectors to where that row is aligned.
TEST(Normalize, DenseRowsOfOddLengths) {
  for_each_seed(gpu_seeds(4, 60), [](Random& random) {
    const DType type = random.narrow_float_type();
    const int64_t length = 2 * random.between(16, random.pick({40, 600, 30000})) + 1;
    const Arrays inputs = {random.array(type, {8, length}), random.array(type, {length})};
    const Options options = {
        {Role::fixed}, {.strategy = random.pick<std::string>({"peeled", "peeled streamed"})}, {}, true};
    check(
        random, {inputs[0]}, [](const auto& x) { return softmax(x[0], -1); }, softmax_bound, options);
    check(
        random, inputs, [](const auto& x) { return layer_norm(x[0], x[1], x[1], 1e-5, -1); }, norm_bound, options);
    check(
        random, {inputs[0]}, [](const auto& x) { return reduce_sum(x[0], {1}, false); }, sum_bound, options);
    check(
        random, {random.array(type, {length})}, [](const auto& x) { return relu(x[0]); }, {}, options);
  });
}

TEST(Normalize, Lrn) {
  for_each_seed(50, [](Random& random) {
    const Array x =
        random.array(f32, join({random.size(2), random.size(20)}, random.shape(random.between(1, 3), 60)), -3, 3);
    const int size = random.between(1, 6);
    const double beta = random.pick({0.75, 0.5, 0.6});
    note("size", {size});
    check(random, {x}, [&](const auto& x) { return lrn(x[0], size, 0.5, beta, 2); }, {.relative = 1e-6});
  });
}

TEST(Reduce, RowsOfOneElement) {
  for_each_seed(1, [](Random& random) {
    const Array x = Array::generate(f32, {300, 1}, [](const Dims& at) { return static_cast<double>(at[0]); });
    check(random, {x},
          [](const auto& x) { return reduce_sum(x[0], {1}, true) + reduce_variance(x[0], {1}, true) + softmax(x[0]); });
  });
}

}  // namespace
}  // namespace kiln::test

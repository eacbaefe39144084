#include "check.hpp"

namespace kiln::test {
namespace {

Array any_array(Random& random, int lowest_rank = 1, bool may_be_empty = true) {
  const DType type = random.any_type();
  return random.array(type, random.shape(random.between(lowest_rank, 5), 2000, may_be_empty));
}

Array as_array(const Dims& sizes) { return {s64, {sizes.size()}, {sizes.begin(), sizes.end()}}; }

/// In the range of an axis, counted from either end.
Array random_indices(Random& random, const Dims& shape, int64_t size) {
  return random.array(random.pick({s32, s64}), shape, static_cast<double>(-size), static_cast<double>(size - 1));
}

TEST(Movement, Transpose) {
  for_each_seed(150, [](Random& random) {
    const Array x = any_array(random, 0);
    const Dims order = random.one_in(8) ? Dims{} : random.permutation(x.rank());
    note("order", order);
    check(random, {x}, [&](const auto& x) { return transpose(x[0], order); });
  });
}

TEST(Movement, LargeTranspose) {
  for_each_seed(12, [](Random& random) {
    const Dims shape = {random.size(3), random.between(60, 600), random.between(60, 600)},
               order = random.permutation(3);
    check(random, {random.array(random.any_type(), shape)}, [&](const auto& x) { return transpose(x[0], order); });
  });
}

TEST(Movement, TransposeIntoRowsThatArePagesApart) {
  for_each_seed(10, [](Random& random) {
    const DType type = random.any_type();
    const Dims shape = {random.size(2), 4096 / size_of(type) + random.between(-2, 2), random.between(20, 110)};
    check(random, {random.array(type, shape)},
          [](const auto& x) {
            return transpose(x[0], {0, 2, 1});
          },
          {}, {{Role::fixed}, {}, {}, true});
  });
}

TEST(Movement, ReshapeOfAnyView) {
  for_each_seed(200, [](Random& random) {
    const Array x = any_array(random, 0);
    const Dims order = random.permutation(x.rank());
    Dims shape = Dims::filled(random.between(1, 4), 1);
    int64_t left = element_count(x.shape);
    for (int64_t factor = 2; left > 1; ++factor)
      for (; left % factor == 0; left /= factor) shape[random.between(0, shape.size() - 1)] *= factor;
    if (left == 0 || random.one_in(2)) shape[random.between(0, shape.size() - 1)] = left == 0 ? 0 : -1;
    note("order", order), note("shape", shape);
    check(random, {x}, [&](const auto& x) { return reshape(transpose(x[0], order), shape); });
  });
}

TEST(Movement, ReshapeKeepsSizesForZeros) {
  for_each_seed(10, [](Random& random) {
    check(random, {any_array(random, 2, false)}, [](const auto& x) { return reshape(x[0], {0, -1}, true); });
  });
}

TEST(Movement, ExpandSqueezeAndShapeOf) {
  for_each_seed(80, [](Random& random) {
    const Dims full = random.shape(random.between(1, 4)), target = random.broadcastable_to(full);
    const Array x = random.array(random.any_type(), random.broadcastable_to(full));
    const Dims added = {random.between(0, x.rank()), -1};
    note("target", target), note("added", added);
    check(random, {x}, [&](const auto& x) {
      const auto wider = unsqueeze(x[0], added);
      return std::vector{expand(x[0], target), wider, squeeze(wider, {added[0]}), shape_of(wider)};
    });
  });
}

TEST(Movement, Slice) {
  for_each_seed(200, [](Random& random) {
    const Array x = any_array(random);
    Dims axes = part(random.permutation(x.rank()), 0, random.between(1, 3)), starts, ends, steps;
    for (int64_t& axis : axes) {
      const int64_t size = x.shape[axis];
      steps.push_back(random.pick({1, 1, 1, 2, 3, -1, -2}));
      starts.push_back(random.between(-size - 2, size + 2));
      const int64_t far = steps.back() > 0 ? std::numeric_limits<int64_t>::max() : std::numeric_limits<int64_t>::min();
      ends.push_back(random.one_in(3) ? random.between(-size - 2, size + 2) : far);
      if (random.one_in(2)) axis -= x.rank();
    }
    note("axes", axes), note("starts", starts), note("ends", ends), note("steps", steps);
    check(random, {x}, [&](const auto& x) { return slice(x[0], axes, starts, ends, steps); });
  });
}

TEST(Movement, Concat) {
  for_each_seed(120, [](Random& random) {
    Arrays parts = {any_array(random)};
    const int rank = parts[0].rank(), axis = random.axis(rank);
    for (int left = random.between(0, 3); left > 0; --left) {
      Dims shape = parts[0].shape;
      shape[(axis + rank) % rank] = random.between(0, 9);
      parts.push_back(random.array(parts[0].dtype, shape));
    }
    note("axis", {axis});
    check(random, parts, [&](const auto& x) { return concat(x, axis); });
  });
}

TEST(Movement, Pad) {
  for_each_seed(200, [](Random& random) {
    const auto mode = static_cast<PadMode>(random.between(0, 3));
    const Array x = any_array(random, 1, mode == PadMode::constant);
    Dims before, after;
    for (int64_t size : x.shape)
      for (Dims* side : {&before, &after})
        side->push_back(random.one_in(2) ? 0 : random.between(mode == PadMode::constant ? -size / 2 : 0, 4));
    note("mode", {static_cast<int>(mode)}), note("before", before), note("after", after);
    check(random, {x, random.array(x.dtype, {})}, [&](const auto& x) { return pad(x[0], before, after, mode, x[1]); });
  });
}

TEST(Movement, Arange) {
  for_each_seed(40, [](Random& random) {
    const DType type = random.pick({f32, f64, s32, s64});
    Arrays bounds;
    for (int value : {random.between(-40, 40), random.between(-40, 40), random.pick({1, 1, 3, -1, -4})})
      bounds.push_back(Array(type, {}, {is_float(type) ? value / 4.0 : value}));
    check(random, bounds, [](const auto& x) { return arange(x[0], x[1], x[2]); });
  });
}

TEST(Movement, SizesGivenAtRunTime) {
  for_each_seed(5, [](Random& random) {
    const Array x = random.array(f32, {6, 10});
    const Options options = {{Role::any, Role::fixed}};
    // One program sees two lists of sizes, so a plan that is kept for the wrong list shows.
    const auto run_twice = [&](const std::function<Value(const Values&)>& build,
                               const std::function<Array(const Dims&)>& compute, const Dims& first,
                               const Dims& second) {
      Subject subject(random, {x, as_array(first)}, {build, {}}, options);
      for (const Dims& sizes : {first, second, first})
        expect_close(subject.run({x, as_array(sizes)})[0], compute(sizes));
    };
    run_twice([](const Values& v) { return reshape(v[0], v[1]); }, [&](const Dims& sizes) { return reshape(x, sizes); },
              {4, 15}, {-1, 2});
    run_twice([](const Values& v) { return expand(v[0], v[1]); }, [&](const Dims& sizes) { return expand(x, sizes); },
              {2, 1, 1}, {3, 6, 1});
    run_twice(
        [](const Values& v) {
          return slice(v[0], {0, 1}, v[1], {5, 9});
        },
        [&](const Dims& sizes) {
          return slice(x, {0, 1}, sizes, {5, 9});
        },
        {1, 2}, {-3, 0});
    run_twice([](const Values& v) { return pad(v[0], v[1], v[1]); },
              [&](const Dims& sizes) { return pad(x, sizes, sizes); }, {1, 2}, {0, -1});
    run_twice([](const Values& v) { return resize(v[0], v[1]); }, [&](const Dims& sizes) { return resize(x, sizes); },
              {12, 20}, {6, 30});
  });
}

TEST(Movement, SizesComputedFromShapes) {
  for_each_seed(10, [](Random& random) {
    const Array x = random.array(f32, random.shape(3));
    const auto build = [](const Values& v) {
      const auto size = [&](int axis) { return slice(shape_of(v[0]), {0}, {axis}, {axis + 1}); };
      return reshape(v[0], concat({size(0) * size(1), size(2)}, 0));
    };
    check(random, {x}, {build, reshape(x, {x.shape[0] * x.shape[1], x.shape[2]})});
  });
}

TEST(Movement, Gather) {
  for_each_seed(150, [](Random& random) {
    const Array x = any_array(random, 1, false);
    const int axis = random.axis(x.rank());
    const Array indices =
        random_indices(random, random.shape(random.between(0, 2), 30), x.shape[(axis + x.rank()) % x.rank()]);
    note("axis", {axis});
    check(random, {x, indices}, [&](const auto& x) { return gather(x[0], x[1], axis); });
  });
}

TEST(Movement, GatherElements) {
  for_each_seed(100, [](Random& random) {
    const Array x = any_array(random, 1, false);
    const int axis = random.between(0, x.rank() - 1);
    Dims shape = x.shape;
    for (int64_t& size : shape)
      if (random.one_in(4)) size = random.size(size);
    shape[axis] = random.size_or_zero(20);
    note("axis", {axis});
    check(random, {x, random_indices(random, shape, x.shape[axis])},
          [&](const auto& x) { return gather_elements(x[0], x[1], axis); });
  });
}

TEST(Movement, GatherNd) {
  for_each_seed(100, [](Random& random) {
    const Array x = any_array(random, 1, false);
    const int batch_axes = random.between(0, std::min(2, x.rank() - 1)),
              depth = random.between(1, x.rank() - batch_axes);
    const Dims shape = join(join(part(x.shape, 0, batch_axes), random.shape(random.between(0, 2), 20)), {depth});
    const Array indices = Array::generate(random.pick({s32, s64}), shape, [&](const Dims& index) {
      const int64_t size = x.shape[batch_axes + index.back()];
      return random.between(-size, size - 1);
    });
    note("batch axes", {batch_axes});
    check(random, {x, indices}, [&](const auto& x) { return gather_nd(x[0], x[1], batch_axes); }, {},
          {{Role::any, Role::weights}});
  });
}

}  // namespace
}  // namespace kiln::test

// Gradients against the reference's finite differences, and scatters, on random shapes, strides and thread counts.
#include <cmath>

#include "device.hpp"
#include "geometry.hpp"

namespace kiln::test {
namespace {

/// With no two elements alike, so that no maximum is tied.
Array distinct(Random& random, const Dims& shape) {
  return Array::generate(f32, shape, [&](const Dims&) { return round_to(f32, random.uniform(-1, 1)); });
}

/// Along a random direction, each float input's gradient must give the slope of the seeded sum of the results.
void check_gradients(Random& random, Arrays inputs, const Function& function, const Options& options = {}) {
  Arrays exact = inputs;
  std::vector<size_t> varied;
  for (size_t i = 0; i < inputs.size(); ++i)
    if (is_float(inputs[i].dtype)) varied.push_back(i), exact[i].dtype = f64;
  const Array seed = inputs.emplace_back(random.array(f32, function.compute(exact)[0].shape));
  Function backward = function;
  backward.build = [&](const Values& all) {
    Values sources;
    for (size_t i : varied) sources.push_back(all[i]);
    return grad(function.build({all.begin(), all.end() - 1}), sources, {all.back()});
  };
  const Arrays gradients = Subject(random, inputs, backward, options).run(inputs);

  constexpr double step = 1e-8;
  for (size_t which = 0; which < varied.size(); ++which) {
    const Array& gradient = gradients[which];
    ASSERT_EQ(gradient.shape, inputs[varied[which]].shape);
    Arrays above = exact, below = exact;
    double slope = 0, terms = 1;
    for (size_t i = 0; i < gradient.values.size(); ++i) {
      const double direction = random.uniform(-1, 1);
      above[varied[which]].values[i] += step * direction, below[varied[which]].values[i] -= step * direction;
      slope += gradient.values[i] * direction, terms += std::abs(gradient.values[i]);
    }
    const Array high = function.compute(above)[0], low = function.compute(below)[0];
    double expected = 0, squares = 0;
    for (size_t i = 0; i < seed.values.size(); ++i) {
      expected += seed.values[i] * (high.values[i] - low.values[i]) / (2 * step);
      squares += high.values[i] * high.values[i];
    }
    EXPECT_NEAR(slope, expected, 1e-5 * (terms + std::sqrt(squares))) << "input " << varied[which];
  }
}

TEST(Gradients, BroadcastsAndReductions) {
  for_each_seed(100, [](Random& random) {
    const Dims shape = random.shape(random.between(1, 4));
    const int axis = random.axis(shape.size());
    const Arrays inputs = {distinct(random, shape), distinct(random, random.broadcastable_to(shape))};
    note("axis", {axis});
    check_gradients(random, inputs, [&](const auto& x) { return reduce_sum(tanh(x[0] * x[1]) + x[1], {axis}); });
    if (element_count(shape) == 0) return;
    check_gradients(random, inputs, [&](const auto& x) {
      return softmax(x[0], axis) * reduce_max(x[0], {axis}, true) + reduce_variance(x[0] + x[1], {axis}, true);
    });
  });
}

TEST(Gradients, SlicesAndPads) {
  for_each_seed(150, [](Random& random) {
    const auto mode = static_cast<PadMode>(random.between(0, 3));
    const Array x = distinct(random, random.shape(random.between(1, 4), 2000, mode == PadMode::constant));
    Dims before, after, starts, ends, steps, axes = random.permutation(x.rank());
    for (int axis = 0; axis < x.rank(); ++axis) {
      const int64_t size = x.shape[axis];
      for (Dims* side : {&before, &after})
        side->push_back(random.one_in(2) ? 0 : random.between(mode == PadMode::constant ? -size / 2 : 0, 4));
      steps.push_back(random.pick({1, 1, 1, 2, 3, -1, -2}));
      starts.push_back(random.between(-x.shape[axes[axis]], x.shape[axes[axis]]));
      ends.push_back(steps.back() * 10000);
    }
    note("mode", {static_cast<int>(mode)}), note("before", before), note("after", after);
    note("axes", axes), note("starts", starts), note("steps", steps);
    check_gradients(random, {x, distinct(random, {})},
                    [&](const auto& x) { return pad(x[0], before, after, mode, x[1]); });
    check_gradients(random, {x}, [&](const auto& x) { return slice(x[0], axes, starts, ends, steps); });
  });
}

TEST(Gradients, PoolsAndResizes) {
  for_each_seed(100, [](Random& random) {
    const Geometry g = random_geometry(random, true);
    const bool ceil_mode = g.window.padding == Window::Padding::given && random.one_in(2), padded = random.one_in(2);
    const Array x = distinct(random, join({random.size(2), random.size(20)}, g.sizes));
    const Resampling how = {static_cast<Resampling::Mode>(random.between(0, 1)),
                            static_cast<Resampling::Coordinates>(random.between(0, 4)),
                            static_cast<Resampling::Rounding>(random.between(0, 3))};
    Dims shape = x.shape;
    for (int axis = 2; axis < x.rank(); ++axis) shape[axis] = random.size(2 * shape[axis] + 2);
    note("ceil mode, count padding", {ceil_mode, padded}), note("resized to", shape);
    check_gradients(random, {x}, [&](const auto& x) { return max_pool(x[0], g.kernel, g.window, ceil_mode); });
    check_gradients(random, {x},
                    [&](const auto& x) { return average_pool(x[0], g.kernel, g.window, ceil_mode, padded); });
    check_gradients(random, {x}, [&](const auto& x) { return resize(x[0], shape, how); });
  });
}

TEST(Gradients, Norms) {
  for_each_seed(60, [](Random& random) {
    const int64_t groups = random.size(5), channels = groups * random.size(9);
    const Array x = distinct(random, {random.size(9), channels, random.between(4, 70)});
    const Arrays image = {x, distinct(random, {channels}), distinct(random, {channels})};
    check_gradients(random, image, [&](const auto& x) { return group_norm(x[0], groups, x[1], x[2]); });
    check_gradients(random, image, [](const auto& x) { return instance_norm(x[0], x[1], x[2]); });
    check_gradients(random, image, [](const auto& x) { return batch_norm_training(x[0], x[1], x[2]).output; });
    const Dims row = {random.between(4, random.pick({20, 200, 1500}))};
    const Arrays rows = {distinct(random, {random.size(60000 / row[0]), row[0]}), distinct(random, row),
                         distinct(random, row)};
    check_gradients(random, rows, [](const auto& x) { return layer_norm(x[0], x[1], x[2]); },
                    {.is_dense = random.one_in(2)});
    check_gradients(random, {rows[0], rows[1]}, [](const auto& x) { return rms_norm(x[0], x[1]); });
  });
}

TEST(Gradients, NormsReadTheirDataOncePerPass) {
  const Dims shape = {1000, 96};
  Graph graph;
  const Value x = graph.input("x", f32, shape), scale = graph.input("scale", f32, {96}), shift = scale * 2;
  const Value y = layer_norm(x, scale, shift);
  graph.output(y);
  for (const Value& gradient : grad({y}, {x, scale}, {graph.input("dy", f32, shape)})) graph.output(gradient);
  const View all = view(nullptr, f32, shape);
  double bytes = 0;
  for (const StepInfo& step :
       compile(graph, tested_device()).explain({all, view(nullptr, f32, {96}), all}, {.copies_host_tensors = true}))
    bytes += step.bytes;
  EXPECT_LT(bytes, 5.3 * sizeof(float) * static_cast<double>(element_count(shape)));  // x and y; x, dy and dx.
}

/// `picks` is a gather, which tells where each update lands. `scatters` is its reverse.
template <class Gather>
void check_scatter(Random& random, const Array& x, const Array& indices, const Gather& picks,
                   const std::function<Value(const Values&, ScatterMode)>& scatters) {
  const Array places =
      picks(Array::generate(s64, x.shape, [&](const Dims& index) { return x.offset(index); }), indices);
  const auto mode = static_cast<ScatterMode>(random.between(0, 4));
  // Small whole numbers, so that sums and products are exact in any type.
  const Array updates =
      cast(random.array(s32, random.one_in(4) ? random.broadcastable_to(places.shape) : places.shape, -1, 1), x.dtype);
  Array expected = x;
  for_each_index(places.shape, [&](const Dims& index) {
    double& old = expected.values[static_cast<size_t>(places[index])];
    const double update = updates[index];
    old = std::array{update, old + update, old * update, std::max(old, update),
                     std::min(old, update)}[static_cast<int>(mode)];
    if (!is_float(x.dtype)) old = round_to(x.dtype, old);
  });
  note("mode", {static_cast<int>(mode)});
  const Options options = {{Role::any, Role::weights}};
  check(random, {x, indices, updates}, {[&](const Values& v) { return scatters(v, mode); }, expected}, {}, options);
  check_gradients(
      random, {distinct(random, x.shape), indices}, [&](const auto& v) { return picks(v[0], v[1]); }, options);
}

TEST(Scatter, ReversesEachGather) {
  for_each_seed(120, [](Random& random) {
    const Dims shape = random.shape(random.between(1, 4), random.pick({300, 3000, 60000}), false);
    const Array x = cast(random.array(s32, shape), random.any_type());
    const int axis = random.between(0, x.rank() - 1), depth = random.between(1, x.rank() - axis);
    const auto indices = [&](const Dims& sizes, bool are_coordinates = false) {
      return Array::generate(random.pick({s32, s64}), sizes, [&](const Dims& index) {
        const int64_t size = shape[axis + (are_coordinates ? index.back() : 0)];
        return random.between(-size, size - 1);
      });
    };
    note("axis", {axis});
    check_scatter(
        random, x, indices(random.shape(random.between(0, 2), 12)),
        [&](const auto& all, const auto& at) { return gather(all, at, axis); },
        [&](const Values& v, ScatterMode mode) { return scatter(v[0], v[1], v[2], axis, mode); });
    Dims some = shape;
    for (int64_t& size : some) size = random.one_in(4) ? random.size(size) : size;
    some[axis] = random.size_or_zero(8);
    check_scatter(
        random, x, indices(some), [&](const auto& all, const auto& at) { return gather_elements(all, at, axis); },
        [&](const Values& v, ScatterMode mode) { return scatter_elements(v[0], v[1], v[2], axis, mode); });
    check_scatter(
        random, x, indices(join(join(part(shape, 0, axis), random.shape(random.between(0, 2), 8)), {depth}), true),
        [&](const auto& all, const auto& at) { return gather_nd(all, at, axis); },
        [&](const Values& v, ScatterMode mode) { return scatter_nd(v[0], v[1], v[2], mode, axis); });
  });
}

}  // namespace
}  // namespace kiln::test

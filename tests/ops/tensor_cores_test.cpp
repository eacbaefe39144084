// Products and attention in the types, sizes and layouts that tensor cores take, under each of their strategies. On a
// device without them these are more cases for its own nests.
#include "device.hpp"
#include "geometry.hpp"

namespace kiln::test {
namespace {

Options forcing(Random& random, std::vector<Role> roles) {
  const std::string strategy = random.pick<std::string>({"mma",
                                                         "mma",
                                                         "mma split=2",
                                                         "mma warps=2x4",
                                                         "mma warps=1x4",
                                                         "mma stages=4",
                                                         "wgmma alone",
                                                         "wgmma together",
                                                         "wgmma turns",
                                                         "wgmma together cluster=2",
                                                         "wgmma turns cluster=2",
                                                         "wgmma split=2",
                                                         "wgmma tile=128x256",
                                                         "wgmma tile=256x64",
                                                         "wgmma turns tile=128x128",
                                                         "wgmma tile=64x96",
                                                         "wgmma tile=192x64",
                                                         "wgmma tile=192x128",
                                                         "wgmma tile=128x128",
                                                         "wgmma stored",
                                                         "wgmma copied alone",
                                                         "wgmma copied turns",
                                                         "wgmma copied together",
                                                         "wgmma copied tile=128x192",
                                                         "wgmma copied tile=256x64"});
  note("strategy: " + strategy);
  return {std::move(roles), {.direct_arithmetic = true, .strategy = strategy}, {}, !random.one_in(4)};
}

int64_t mostly_aligned(Random& random, int64_t most) {
  return random.one_in(4) ? random.size(most) : 8 * random.between(1, most / 8);
}

TEST(TensorCores, Matmul) {
  for_each_seed(gpu_seeds(12, 240), [](Random& random) {
    const DType type = random.pick({f16, bf16});
    const Dims batch = random.shape(random.pick({0, 0, 1, 2}), 4, false);
    const int64_t rows = mostly_aligned(random, 300), depth = mostly_aligned(random, 400),
                  columns = mostly_aligned(random, 300);
    const bool turns_a = random.one_in(3), turns_b = random.one_in(2);
    const Arrays inputs = {random.array(type, join(batch, turns_a ? Dims{depth, rows} : Dims{rows, depth})),
                           random.array(type, join(random.broadcastable_to(batch),
                                                   turns_b ? Dims{columns, depth} : Dims{depth, columns}))};
    const auto turned = [](const auto& x, int rank, bool turns) {
      Dims order;
      for (int axis = 0; axis < rank; ++axis) order.push_back(turns && axis >= rank - 2 ? 2 * rank - 3 - axis : axis);
      return transpose(x, order);
    };
    check(
        random, inputs,
        [&](const auto& x) {
          return matmul(turned(x[0], inputs[0].rank(), turns_a), turned(x[1], inputs[1].rank(), turns_b));
        },
        sum_bound, forcing(random, {Role::fixed, Role::weights}));
  });
}

TEST(TensorCores, LargeMatmulOfManyTilesWithAnEpilogue) {
  for_each_seed(gpu_seeds(1, 24), [](Random& random) {
    const int64_t rows = random.between(12000, 20000), depth = 8 * random.between(1, 20),
                  columns = mostly_aligned(random, 200);
    // Small whole numbers make every step exact, so that rounding between the operators can't differ.
    const auto whole = [&](const Dims& shape) { return cast(random.array(s32, shape, -1, 1), f16); };
    const int64_t kind = random.between(0, 3);
    check(
        random, {whole({rows, depth}), whole({depth, columns}), whole({columns}), whole({rows, columns})},
        [&](const auto& x) {
          const auto sums = relu(matmul(x[0], x[1]) + x[2]);
          return kind == 0 ? sums : kind == 1 ? tanh((sums + x[3]) * 0.125) : sums + x[3];
        },
        {.ulps = kind == 1 ? 1.0 : 0}, forcing(random, {Role::fixed, Role::weights, Role::weights, Role::fixed}));
  });
}

TEST(TensorCores, GroupedMatmul) {
  for_each_seed(gpu_seeds(6, 100), [](Random& random) {
    const DType type = random.pick({f16, bf16});
    const int64_t rows = random.size(400), picks = random.size(3), matrices = random.size(9),
                  depth = random.one_in(2) ? 128 * random.size(2) : mostly_aligned(random, 200),
                  columns = mostly_aligned(random, 150);
    // Some matrices are never picked, and small whole numbers stand for themselves as codes.
    const Array x = random.array(type, {rows, depth}), codes = random.array(s8, {matrices, depth, columns}, -8, 7),
                indices = random.array(s32, {rows, picks}, 0, static_cast<double>(random.size(matrices) - 1));
    const Array all = matmul(x, cast(codes, type));
    const Array answer = Array::generate(type, {rows, picks, columns}, [&](const Dims& at) {
      return all[{static_cast<int64_t>(indices[{at[0], at[1]}]), at[0], at[2]}];
    });
    const DType format = random.pick({type, type, s4, s8});
    const auto build = [&](const Values& v) {
      const Value weights = cast(v[1], format);
      return grouped_matmul(v[0], format == type ? weights : dequantize(weights, {v[3]}), v[2]);
    };
    check(random, {x, codes, indices, Array(type, {matrices, 1, columns}, {1})}, {build, answer}, {.absolute = 1e-3},
          forcing(random, {Role::fixed, Role::weights, Role::fixed, Role::constant}));
  });
}

TEST(TensorCores, WeightsGradient) {
  for_each_seed(gpu_seeds(6, 160), [](Random& random) {
    const Geometry g = random_geometry(random);
    const int64_t groups = random.pick({1, 1, 1, 2}), outputs = groups * mostly_aligned(random, 80);
    const Array x =
        random.array(random.pick({f16, bf16}), join({random.size(3), groups * mostly_aligned(random, 80)}, g.sizes));
    Graph graph;
    const Value y = conv(graph.input("x", f32, x.shape),
                         graph.input("w", f32, join({outputs, x.shape[1] / groups}, g.kernel)), {}, g.window, groups);
    check(
        random, {random.array(x.dtype, y.shape()), x},
        [&](const auto& in) { return conv_weights_gradient(in[0], in[1], g.kernel, g.window, groups); }, sum_bound,
        forcing(random, {Role::fixed, Role::fixed}));
  });
}

TEST(TensorCores, Bytes) {
  for_each_seed(gpu_seeds(6, 60), [](Random& random) {
    const int64_t rows = random.size(200), depth = 2 * mostly_aligned(random, 300),
                  columns = mostly_aligned(random, 200);
    const Array a = random.array(random.pick({s8, u8}), {rows, depth}, -128, 255),
                b = random.array(random.pick({s8, u8}), {depth, columns}, -128, 255);
    check(random, {a, b},
          {[](const Values& x) { return matmul_integer(x[0], x[1]); }, matmul(cast(a, s32), cast(b, s32))}, {},
          forcing(random, {Role::fixed, Role::weights}));
  });
}

TEST(TensorCores, Conv) {
  for_each_seed(gpu_seeds(10, 200), [](Random& random) {
    const DType type = random.pick({f16, bf16});
    const Geometry g = random_geometry(random);
    const int64_t groups = random.pick({1, 1, 1, 2}), inputs = mostly_aligned(random, 80),
                  outputs = mostly_aligned(random, 80);
    check(
        random,
        {random.array(type, join({random.size(3), groups * inputs}, g.sizes)),
         random.array(type, join({groups * outputs, inputs}, g.kernel)), random.array(type, {groups * outputs})},
        [&](const auto& x) { return conv(x[0], x[1], x[2], g.window, groups); }, sum_bound,
        forcing(random, {Role::fixed, Role::weights}));
  });
}

TEST(TensorCores, Attention) {
  for_each_seed(gpu_seeds(6, 160), [](Random& random) {
    const DType type = random.pick({f16, bf16});
    const int64_t heads = random.size(3), group = random.pick({1, 1, 4}), queries = random.size(200),
                  keys = random.size(500);
    const int64_t depth = random.pick({32, 40, 64, 64, 80, 128, 128, 256}), width = random.one_in(4) ? 48 : depth;
    Arrays inputs = {random.array(type, {heads * group, queries, depth}, -2, 2),
                     random.array(type, {heads, keys, depth}, -2, 2), random.array(type, {heads, keys, width})};
    const Dims mask = random.broadcastable_to({heads * group, queries, keys});
    if (random.one_in(2))
      inputs.push_back(random.one_in(2) ? random.array(boolean, mask)
                                        : random.sprinkle(random.array(type, mask), {-inf}));
    const bool causal = random.one_in(3);
    check(
        random, inputs,
        [&](const auto& x) {
          return x.size() == 4 ? attention(x[0], x[1], x[2], {x[3], causal})
                               : attention(x[0], x[1], x[2], {.causal = causal});
        },
        attention_bound, forcing(random, {Role::fixed, Role::fixed, Role::fixed}));
  });
}

}  // namespace
}  // namespace kiln::test

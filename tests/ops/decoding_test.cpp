#include <cmath>
#include <numeric>

#include "check.hpp"
#include "device.hpp"

namespace kiln::test {
namespace {

/// What an 8-bit cache gives back: each row is scaled so that its largest magnitude is the type's.
Array through_bytes(const Array& x, DType type) {
  const Array scale = cast(reduce_max(elementwise("abs", {x}), {-1}, true) / (type == s8 ? 127.0 : 448.0), f32);
  Array codes = cast(x / scale, f32);
  for (double& code : codes.values) {
    const double step = type == s8 ? 1 : std::ldexp(1, std::max(std::ilogb(code), -6) - 3);
    code = std::nearbyint(code / step) * step;
  }
  return codes * scale;
}

/// Fills a poisoned cache in steps of the given sizes, and compares each with attention over all positions so far.
void check_decoding(Random& random, const Dims& heads, int64_t depth, const std::vector<int64_t>& steps) {
  const DType type = random.narrow_float_type(), stored = random.pick({f32, f32, f16, bf16, s8, f8e4m3});
  const bool causal = !random.one_in(4), masked = random.one_in(3);
  const int64_t capacity = std::accumulate(steps.begin(), steps.end(), random.size_or_zero(600)),
                width = random.size(40);
  const auto shape = [&](int64_t positions, int64_t size, int64_t group = 1) {
    Dims dims = heads;
    if (!dims.empty()) dims.back() *= group;
    dims.push_back(positions), dims.push_back(size);
    return dims;
  };
  const int64_t group = random.pick({1, 1, 3, 8});
  note("keys", shape(capacity, depth)), note("group, causal, masked, width", {group, causal, masked, width});
  note(std::string(name_of(type)) + " into " + std::string(name_of(stored))), note("steps", steps);

  Graph graph;
  const Value q = graph.input("q", type, shape(dynamic, depth, group)),
              k = graph.input("k", type, shape(dynamic, depth)), v = graph.input("v", type, shape(dynamic, width)),
              mask = graph.input("mask", boolean, {dynamic, capacity});
  KeyValueCache cache{.length = graph.input("length", random.pick({s32, s64}), {})};
  std::vector<Buffer> memory;
  const auto remembered = [&](DType dtype, int64_t size) {
    memory.emplace_back(random, dtype, shape(capacity, size));
    return graph.input("cache", dtype, shape(capacity, size));
  };
  cache.keys = remembered(stored, depth), cache.values = remembered(stored, width);
  if (size_of(stored) == 1) cache.key_scales = remembered(f32, 1), cache.value_scales = remembered(f32, 1);
  const auto bound = [&] { return random.one_in(4) ? std::optional(random.size(300) - 1) : std::nullopt; };
  const std::optional<int64_t> before = bound(), after = bound();
  graph.output(cached_attention(q, k, v, cache, {masked ? mask : Value(), causal, {}, before, after}));
  const Program program =
      compile(graph, tested_device(), {.threads = random.between(1, 3), .strategy = random_strategy(random)});
  const std::vector<Mirror> remembering(memory.begin(), memory.end());

  Arrays keys, values;
  int64_t length = 0;
  for (const int64_t count : steps) {
    const Arrays fresh = {random.array(type, shape(count, depth, group), -2, 2),
                          random.array(type, shape(count, depth), -2, 2), random.array(type, shape(count, width)),
                          random.array(boolean, {count, capacity}),
                          Array(cache.length.dtype(), {}, {static_cast<double>(length)})};
    std::vector<Buffer> buffers;
    for (const Array& array : fresh) buffers.push_back(Buffer::input(random, array));
    std::vector<Mirror> mirrors(buffers.begin(), buffers.end());
    mirrors.insert(mirrors.end(), remembering.begin(), remembering.end());
    std::vector<View> views;
    for (const Mirror& mirror : mirrors) views.push_back(mirror.view());
    const Buffer output(random, type, shape(count, width, group));
    const Mirror result(output);
    program.run(views, {result.view()});
    result.fetch();

    const auto kept = [&](const Array& x) {
      return size_of(stored) == 1 ? through_bytes(cast(x, f32), stored) : cast(x, stored);
    };
    keys.push_back(kept(fresh[1])), values.push_back(kept(fresh[2]));
    const Array visible = Array::generate(boolean, {count, length + count}, [&](const Dims& at) {
      const int64_t ahead = at[1] - length - at[0];
      return (!masked || fresh[3][at] != 0) && ahead <= (causal ? 0 : after.value_or(ahead)) &&
             -ahead <= before.value_or(-ahead);
    });
    expect_close(output.read(), attention(fresh[0], concat(keys, -2), concat(values, -2), {visible}), attention_bound);
    EXPECT_TRUE(output.is_written_exactly());
    length += count;
  }
}

TEST(Decoding, CacheGrowsInPlace) {
  for_each_seed(60, [](Random& random) {
    check_decoding(random, random.shape(random.between(0, 2), 3, false), random.size(40),
                   {random.size(40), 1, 1, random.size(4), random.size(30), 1});
  });
}

TEST(Decoding, LargeCaches) {
  for_each_seed(8, [](Random& random) {
    check_decoding(random, {1}, 16, {1, 254, 1, 1, 1, random.size(300), 1, 3, random.size(200), 1});
  });
}

TEST(Decoding, LengthsThatDoNotFit) {
  Graph graph;
  const Value x = graph.input("x", f32, {2, 8}), keys = graph.input("keys", f32, {5, 8}),
              values = graph.input("values", f32, {5, 8});
  graph.output(cached_attention(x, x, x, {keys, values, graph.input("length", s64, {})}));
  const Program program = compile(graph, tested_device());
  EXPECT_FALSE(program.inputs()[0].is_written);
  EXPECT_TRUE(program.inputs()[1].is_written && program.inputs()[2].is_written);

  Random random(0);
  for (const double length : {4.0, -1.0, 0x1p40, 3.0}) {
    const std::vector<Buffer> buffers = {Buffer::input(random, Array(f32, {2, 8}, {1})), Buffer(random, f32, {5, 8}),
                                         Buffer(random, f32, {5, 8}), Buffer::input(random, Array(s64, {}, {length}))};
    const std::vector<Mirror> mirrors(buffers.begin(), buffers.end());
    const auto run = [&] { program.run({mirrors[0].view(), mirrors[1].view(), mirrors[2].view(), mirrors[3].view()}); };
    if (length == 3)
      EXPECT_NO_THROW(run());
    else
      EXPECT_THROW(run(), Error);
  }
}

TEST(Decoding, GroupedMatmul) {
  for_each_seed(80, [](Random& random) {
    const DType type = random.one_in(8) ? f64 : random.narrow_float_type();
    const int64_t rows = random.size_or_zero(random.one_in(8) ? 450 : 20), matrices = random.size(5),
                  depth = random.size_or_zero(30), columns = random.size(40);
    const Dims picks = random.one_in(2) ? Dims{rows} : Dims{rows, random.size(3)};
    const auto count = static_cast<double>(matrices);
    const Arrays inputs = {random.array(type, {rows, depth}), random.array(type, {matrices, depth, columns}),
                           random.array(random.pick({s32, s64}), picks, -count, count - 1)};
    const Array all = matmul(inputs[0], inputs[1]);
    Dims shape = picks;
    shape.push_back(columns);
    const Array answer = Array::generate(type, shape, [&](const Dims& index) {
      const auto matrix = static_cast<int64_t>(inputs[2][Dims(index.begin(), index.end() - 1)]);
      return all[{(matrix + matrices) % matrices, index[0], index.back()}];
    });
    check(random, inputs, {[](const Values& x) { return grouped_matmul(x[0], x[1], x[2]); }, answer},
          {.absolute = 1e-5});
  });
}

TEST(Decoding, RotaryEmbedding) {
  for_each_seed(60, [](Random& random) {
    const DType type = random.float_type();
    const bool interleaved = random.one_in(2);
    const int64_t pairs = random.size(40);
    Dims shape = random.shape(random.between(0, 3), 60), table = random.broadcastable_to(shape);
    shape.push_back(2 * pairs + random.pick({0, 0, 1, 7})), table.push_back(pairs);
    const Arrays inputs = {random.array(type, shape), random.array(type, table), random.array(type, table)};
    const Array answer = Array::generate(type, shape, [&](const Dims& index) {
      if (index.back() >= 2 * pairs) return inputs[0][index];
      const bool is_second = interleaved ? index.back() % 2 == 1 : index.back() >= pairs;
      Dims pair = index, partner = index;
      pair.back() = interleaved ? index.back() / 2 : index.back() % pairs;
      partner.back() += (interleaved ? 1 : pairs) * (is_second ? -1 : 1);
      return inputs[0][index] * inputs[1][pair] + inputs[0][partner] * inputs[2][pair] * (is_second ? 1 : -1);
    });
    check(random, inputs, {[&](const Values& x) { return rotary_embedding(x[0], x[1], x[2], interleaved); }, answer},
          {.absolute = 2e-7});
  });
}

}  // namespace
}  // namespace kiln::test

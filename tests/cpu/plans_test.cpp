// The quality of the CPU's plans and kernels, as far as it shows without a clock.
#include <gtest/gtest.h>

#include <cstring>
#include <kiln/kiln.hpp>
#include <random>

#include "base/errors.hpp"
#include "cpu/kernels/product.hpp"
#include "expr/math.hpp"

namespace kiln::cpu {
namespace {

using Taps = ProductLayout::Taps;

/// It has many constants, and no multiply-add by which its own loop could pass for the inner one.
Epilogue long_epilogue(DType sums) {
  Epilogue epilogue{{}, {{f32, 0, 1}, {f32, 512, 1}, {f32, 512, 1}}};
  expr::Formula& formula = epilogue.formula;
  expr::Expr x = convert(formula.load(0, sums), f32) + formula.load(1, f32);
  for (int i = 2; i < 12; ++i) x = max_or_second(x / (x + i), -i);
  formula.results = {(x + formula.load(2, f32)).id};
  return epilogue;
}

/// Those of plain products that this CPU uses.
std::vector<Arithmetic> arithmetics() {
  const vir::Dots& dots = machine().dots;
  std::vector<Arithmetic> all = {{}};
  if (dots.u8_s8) all.push_back({u8, s8});
  if (dots.s8_s8) all.push_back({s8, s8});
  if (!dots.u8_s8 && !dots.s8_s8) all.push_back({s16, s8});
  if (dots.bf16) all.push_back({bf16, bf16});
  return all;
}

TEST(Tiles, InnerLoopsNeverSpill) {
  if (!machine().target) GTEST_SKIP() << "the interpreter has no registers";
  for (const Arithmetic& arithmetic : arithmetics())
    for (const Taps taps : {Taps::none, Taps::offsets, Taps::lists})
      for (const int64_t rows : {1, 2, 3, 4, 5, 6, 8, 12, 48})
        for (const int64_t columns : {5, 8, 16, 24, 32, 64, 96}) {
          const Tiling tiling = Tiling::choose(rows, columns, taps == Taps::lists, 1, arithmetic);
          ProductLayout layout{.taps = taps,
                               .tap_count = taps == Taps::none ? 1 : 9,
                               .a_row_stride = 256,
                               .list_length = taps == Taps::lists ? 9 : 0,
                               .epilogue = long_epilogue(arithmetic.sum_type()),
                               .arithmetic = arithmetic};
          layout.use_panels(256);
          const auto width = static_cast<int>(std::min(columns, tiling.tile_columns()));
          const Kernel::HotLoop loop = tile_kernel(layout, {.rows = tiling.tile_rows,
                                                            .wide_columns = width,
                                                            .depth = 256,
                                                            .prefetches_strip = true,
                                                            .prefetched_lines = 1})
                                           ->hot_loop();
          SCOPED_TRACE(text("{} of {} with taps {}", tiling.name(), arithmetic.a, static_cast<int>(taps)));
          const int64_t vectors = ceil_div(width, arithmetic.lanes());
          EXPECT_EQ(loop.multiply_adds, TileKernelSpec::unroll * tiling.tile_rows * vectors);
          EXPECT_EQ(loop.spills, 0);
          EXPECT_EQ(loop.moves, 0);
          if (machine().multiplies_by_lane) continue;  // NEON's far offsets take instructions of their own.
          // SSE shuffles each broadcast, and products of s16 are added by a second instruction.
          const bool is_sse = machine().isa == "sse41", widens = arithmetic.widens_b();
          const int64_t loads = TileKernelSpec::unroll * (vectors + tiling.tile_rows * (1 + is_sse));
          // Besides: a prefetch for each vector, three pointers and the branch.
          EXPECT_LE(loop.instructions, loop.multiply_adds * (1 + widens) + loads + vectors + 4);
        }
}

/// With zero points, the loop reads several constants for each vector from the stack.
TEST(Tiles, CodedLoopsNeverSpill) {
  if (!machine().target) GTEST_SKIP() << "the interpreter has no registers";
  const vir::Dots& dots = machine().dots;
  for (const DType a : {f32, s8})
    for (const DType format : {s4, s8})
      for (const int64_t rows : {1, 2, 3, 4, 6, 8}) {
        if (a == s8 && !dots.u8_s8 && !(format == s4 && dots.s8_s8)) continue;
        const Arithmetic arithmetic{a, format, 128};
        const Tiling tiling = Tiling::choose(rows, 1024, false, 1, arithmetic);
        ProductLayout layout{.a_row_stride = 1024,
                             .a_depth_stride = arithmetic.row_chunk_words(),
                             .epilogue = Epilogue::plain({f32, 1024, 1}),
                             .arithmetic = arithmetic};
        layout.use_panels(8);
        const TileKernelSpec spec{.rows = tiling.tile_rows, .wide_columns = static_cast<int>(tiling.tile_columns())};
        EXPECT_EQ(tile_kernel(layout, spec)->hot_loop().spills, 0) << text("{} of {} by {}", tiling.name(), a, format);
      }
}

/// The kernel does not run, so the CPU needs only the vectors that go with matrix registers. inner_loops.py looks at
/// it.
TEST(Tiles, MatrixLoopsOnlyLoadAndMultiply) {
  if (!machine().target || machine().vector_bytes < vir::max_vector_bytes) GTEST_SKIP() << "the vectors are too short";
  ProductLayout layout{.a_row_stride = 256, .epilogue = long_epilogue(s32), .arithmetic = {u8, s8}};
  layout.use_panels(256);
  const Kernel::HotLoop loop = tile_kernel(layout, {.rows = 32, .wide_columns = 32, .on_matrices = true})->hot_loop();
  EXPECT_EQ(loop.multiply_adds, 4);
  EXPECT_EQ(loop.instructions, 4 + 4 + 2 + 1);  // Also four loads, two advances and the branch.
}

/// Builds networks with zeros for weights, which is enough to plan them.
class Network {
 public:
  Value input(const Dims& shape) { return graph_.input("x", f32, shape_ = shape); }
  Value weights(const Dims& shape) {
    const Tensor zeros(f32, shape);
    std::memset(zeros.data(), 0, zeros.size() * sizeof(float));
    return graph_.constant(zeros);
  }
  Value convolve(const Value& x, int64_t outputs, int64_t kernel, int64_t stride = 1, int64_t groups = 1) {
    const Dims pad = {kernel / 2, kernel / 2};
    return conv(x, weights({outputs, x.shape()[1] / groups, kernel, kernel}), weights({outputs}),
                {{stride, stride}, {}, pad, pad}, groups);
  }
  Value linear(const Value& x, int64_t outputs) {
    return matmul(x, weights({x.shape().back(), outputs})) + weights({outputs});
  }

  std::vector<StepInfo> plan(const Value& output, int threads) {
    graph_.output(output);
    return compile(graph_, Device::cpu(), {.threads = threads}).explain({view(nullptr, f32, shape_)});
  }

 private:
  Graph graph_;
  Dims shape_;
};

/// One block of each of ResNet-50's stages, after the one that leads into it.
Value resnet(Network& net) {
  Value x = max_pool(relu(net.convolve(net.input({1, 3, 224, 224}), 64, 7, 2)), {3, 3}, {{2, 2}, {}, {1, 1}, {1, 1}});
  for (const int64_t width : {64, 128, 256, 512})
    for (const bool leads : {true, false}) {
      const int64_t stride = leads && width > 64 ? 2 : 1;
      const Value inner = relu(net.convolve(relu(net.convolve(x, width, 1)), width, 3, stride));
      x = relu(net.convolve(inner, 4 * width, 1) + (leads ? net.convolve(x, 4 * width, 1, stride) : x));
    }
  return net.linear(reduce_mean(x, {2, 3}), 1000);
}

Value mobilenet(Network& net) {
  Value x = clip(net.convolve(net.input({1, 3, 224, 224}), 16, 3, 2), 0, 6);
  for (const int64_t width : {24, 32, 64, 160})
    for (const int64_t stride : {2, 1}) {
      const int64_t wide = 6 * x.shape()[1];
      const Value y =
          net.convolve(clip(net.convolve(clip(net.convolve(x, wide, 1), 0, 6), wide, 3, stride, wide), 0, 6), width, 1);
      x = stride == 1 ? x + y : y;
    }
  return net.linear(reduce_mean(net.convolve(x, 1280, 1), {2, 3}), 1000);
}

Value encoder_layer(Network& net, int64_t tokens, int64_t width) {
  const Value x = net.input({1, tokens, width});
  const auto heads = [&] {
    return transpose(reshape(net.linear(x, width), {1, tokens, 12, width / 12}), {0, 2, 1, 3});
  };
  const Value mixed = reshape(transpose(attention(heads(), heads(), heads()), {0, 2, 1, 3}), x.shape());
  const Value h = layer_norm(x + net.linear(mixed, width));
  return layer_norm(h + net.linear(gelu(net.linear(h, 4 * width)), width));
}

const std::pair<const char*, Value (*)(Network&)> networks[] = {
    {"ResNet-50", resnet},
    {"MobileNetV2", mobilenet},
    {"BERT", [](Network& net) { return encoder_layer(net, 128, 768); }},
    {"ViT", [](Network& net) { return encoder_layer(net, 197, 768); }},
    {"MiniLM", [](Network& net) { return encoder_layer(net, 32, 384); }},
};

TEST(Plans, BatchOneKeepsManyThreadsBusy) {
  for (const auto& [name, build] : networks)
    for (const int threads : {16, 64}) {
      // A step's tasks are near equal, so it lasts as many rounds as the busiest thread has tasks.
      double work = 0, occupied = 0;
      Network net;
      std::string report;
      for (const StepInfo& step : net.plan(build(net), threads)) {
        const double rounds = static_cast<double>(ceil_div(step.tasks, threads));
        work += step.flops;
        occupied += step.flops / static_cast<double>(step.tasks) * rounds * threads;
        report += "\n" + step.problem + ": " + std::to_string(step.tasks);
      }
      EXPECT_GT(work / occupied, threads == 16 ? 0.85 : 0.7) << name << " on " << threads << " threads" << report;
    }
}

TEST(Plans, LayoutsChangeOnlyAtTheEdges) {
  for (const auto& [name, build] : networks) {
    Network net;
    bool computing = false;
    for (const StepInfo& step : net.plan(build(net), 2)) {
      EXPECT_FALSE(computing && step.nest == "map") << name << ": " << step.operators << " " << step.problem;
      computing |= step.nest != "map";
    }
  }
}

TEST(Plans, GrowingConcatsCopyNothing) {
  Network net;
  std::vector<Value> features = {net.convolve(net.input({1, 3, 20, 20}), 16, 1)};
  for (int layer = 0; layer < 4; ++layer) features.push_back(net.convolve(concat(features, 1), 8, 3));
  for (const StepInfo& step : net.plan(reduce_mean(concat(features, 1), {2, 3}), 1))
    EXPECT_NE(step.nest, "map") << step.operators;
}

/// Some of four layers whose intermediates are wider than their ends.
Value wide_block(const Value& x, const std::vector<Value>& weights, int first, int end, Value& skip) {
  const Window padded{.pad_before = {1, 1}, .pad_after = {1, 1}};
  Value y = x;
  for (int layer = first; layer < end; ++layer) {
    if (layer == 0) y = relu(conv(y, weights[0]));
    if (layer == 1) y = skip = max_pool(y, {3, 3}, padded);
    if (layer == 2)
      y = relu(conv(y, weights[1], {}, {.dilations = {2, 1}, .pad_before = {2, 1}, .pad_after = {2, 1}}, 64)) + skip;
    if (layer == 3) y = conv(y, weights[2], {}, {{2, 2}, {}, {1, 1}, {1, 1}});
  }
  return y;
}

TEST(Bands, GiveTheSameBitsAsWholeLayers) {
  if (!machine().target) GTEST_SKIP() << "too large for the interpreter";
  std::mt19937 random(1);
  const auto filled = [&](const Dims& shape) {
    const Tensor tensor(f32, shape);
    std::generate_n(tensor.data<float>(), tensor.size(),
                    [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
    return tensor;
  };
  const Tensor weights[] = {filled({64, 8, 1, 1}), filled({64, 1, 3, 3}), filled({8, 64, 3, 3})};
  const int64_t pixels = machine().l3_bytes / 2 / (64 * sizeof(float));
  for (const Dims& shape :
       {Dims{1, 8, pixels / 61, 61}, Dims{7, 8, pixels / 7 / 61, 61}, Dims{2, 8, pixels / 61, 61}}) {
    // Layers in programs of their own can't form a chain.
    const auto run = [&](const Tensor& input, int first, int end, bool is_banded) {
      Graph graph;
      Value x = graph.input("x", f32, input.shape()), skip = x;
      graph.output(wide_block(x, {graph.constant(weights[0]), graph.constant(weights[1]), graph.constant(weights[2])},
                              first, end, skip));
      const Program program = compile(graph, Device::cpu(), {.direct_arithmetic = true});
      const std::vector<StepInfo> steps = program.explain({input});
      EXPECT_EQ(std::ranges::count(steps, "max_pool", &StepInfo::operators) > 1, is_banded) << to_string(shape);
      return program.run({input})[0];
    };
    Tensor whole = filled(shape);
    const Tensor banded = run(whole, 0, 4, true);
    for (int layer = 0; layer < 4; ++layer) whole = run(whole, layer, layer + 1, false);
    ASSERT_EQ(banded.shape(), whole.shape());
    EXPECT_EQ(std::memcmp(banded.data(), whole.data(), whole.size() * sizeof(float)), 0) << to_string(shape);
  }
}

}  // namespace
}  // namespace kiln::cpu

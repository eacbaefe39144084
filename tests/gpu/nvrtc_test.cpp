// The generated CUDA compiles. This needs NVRTC, but no device.
#include "gpu/cuda/compiler.hpp"
#include "recorder.hpp"
#include "support.hpp"

namespace kiln::test {
namespace {

using Values = std::vector<Value>;

class Nvrtc : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    try {
      gpu::cuda::compiler_identity(GetParam());
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  void TearDown() override {
    if (IsSkipped()) return;
    EXPECT_FALSE(recorder_.sources().empty());
    for (const std::string& source : recorder_.sources()) {
      try {
        std::string remarks;
        EXPECT_FALSE(gpu::cuda::compile(source, GetParam(), &remarks).empty());
        EXPECT_EQ(remarks.find("Performance Loss"), std::string::npos) << remarks;
      } catch (const Error& error) {
        FAIL() << error.what() << "\n" << source;
      }
    }
  }

  /// Plans and "runs" a function of inputs of these shapes; those of rank 4 are channels-last if `channels_last`.
  void add(DType type, const std::vector<Dims>& shapes, const std::function<Value(const Values&)>& function,
           const std::string& strategy = "", bool channels_last = false) const {
    Graph graph;
    Values inputs;
    std::vector<Tensor> tensors;
    std::vector<View> views;
    for (const Dims& shape : shapes) {
      inputs.push_back(graph.input("x" + std::to_string(inputs.size()), type, shape));
      views.push_back(tensors.emplace_back(type, shape, recorder_.device));
      if (channels_last && shape.size() == 4)
        views.back().strides = {shape[1] * shape[2] * shape[3], 1, shape[1] * shape[3], shape[1]};
    }
    graph.output(function(inputs));
    compile(graph, recorder_.device, {.keep_channels_last = true, .strategy = strategy}).run(views);
  }

  static Value weights(const Value& beside, const Dims& shape) {
    return cast(beside.graph().constant(random_tensor(shape)), beside.dtype());
  }

 private:
  const bool is_hopper_ = GetParam() == 90;
  const Recorder recorder_{{.name = is_hopper_ ? "an H100" : "an A100",
                            .architecture = GetParam(),
                            .units = is_hopper_ ? 132 : 108,
                            .max_threads = 1024,
                            .local_bytes = (is_hopper_ ? 227 : 163) << 10,
                            .memory_bytes = int64_t{80} << 30}};
};
INSTANTIATE_TEST_SUITE_P(, Nvrtc, testing::Values(80, 90),
                         [](const auto& info) { return "sm" + std::to_string(info.param); });

TEST_P(Nvrtc, Maps) {
  for (const DType type : {f32, f64, f16, bf16})
    add(type, {{64, 1024}, {1024}}, [](const Values& x) { return pow(gelu(x[0]), sin(x[1])) + log(tanh(x[0])); });
  for (const DType type : {s8, u8, s16, u16, s32, s64})
    add(type, {{33, 77}, {77, 33}}, [](const Values& x) { return maximum(x[0] * x[0], x[0] / transpose(x[1])); });
  add(boolean, {{4096}}, [](const Values& x) { return where(x[0], cast(x[0], f16), 2); });
  for (const DType type : {f8e4m3, f8e5m2, f4e2m1, s4})
    add(f32, {{4096}}, [&](const Values& x) { return cast(cast(x[0], type), bf16); });
  add(u8, {{int64_t{1} << 17, 40001}}, [](const Values& x) { return x[0] + 1; });
  add(s64, {{300, 64}, {50}}, [](const Values& x) { return cumsum(gather(x[0], x[1]), 0); });
  add(f16, {{2, 3, 20, 20}}, [](const Values& x) {
    return resize(x[0], {2, 3, 33, 33}, {.mode = Resampling::Mode::linear});
  });
}

TEST_P(Nvrtc, Reductions) {
  for (const DType type : {f32, f64, f16, bf16, s8, u8})
    add(type, {{512, 768}}, [](const Values& x) { return layer_norm(x[0]); });
  for (const Dims& shape : {Dims{4096, 7}, Dims{64, 131072}, Dims{2, 3000001}})
    add(bf16, {shape}, [](const Values& x) { return softmax(x[0]); });
  for (const DType type : {f64, s8, s64, boolean})
    add(type, {{700, 3000}}, [](const Values& x) { return reduce_max(x[0], {1}); });
  add(f32, {{700, 3000}}, [](const Values& x) { return argmin(x[0], 0); });
  add(f32, {{4096, 768}}, [](const Values& x) { return concat({reduce_sum(x[0], {0}), reduce_sum(x[0], {1})}, 0); });
  for (const bool channels_last : {false, true}) {
    add(
        f16, {{8, 64, 56, 56}}, [](const Values& x) { return batch_norm_training(x[0]).output; }, "", channels_last);
    add(
        f32, {{2, 320, 64, 64}}, [](const Values& x) { return group_norm(x[0], 32); }, "", channels_last);
  }
}

TEST_P(Nvrtc, Windows) {
  const Window same = {.pad_before = {1, 1}, .pad_after = {1, 1}};
  for (const bool channels_last : {false, true}) {
    for (const DType type : {f32, bf16})
      add(
          type, {{2, 96, 28, 28}},
          [&](const Values& x) {
            return conv(x[0], weights(x[0], {96, 1, 3, 3}), {}, same, 96);
          },
          "", channels_last);
    add(
        u8, {{2, 64, 28, 28}},
        [&](const Values& x) {
          return max_pool(x[0], {3, 3}, same);
        },
        "", channels_last);
    add(
        f16, {{2, 64, 28, 28}},
        [&](const Values& x) {
          return average_pool(x[0], {3, 3}, same);
        },
        "", channels_last);
  }
}

TEST_P(Nvrtc, Products) {
  for (const DType type : {f32, f64, f16, bf16})
    add(type, {{1024, 768}}, [](const Values& x) { return gelu(matmul(x[0], weights(x[0], {768, 512}))); });
  for (const DType type : {f32, bf16}) {
    add(type, {{1, 4096}, {4096, 512}}, [](const Values& x) { return matmul(x[0], x[1]); });
    add(type, {{3, 77, 131}, {3, 77, 59}}, [](const Values& x) { return matmul(transpose(x[0], {0, 2, 1}), x[1]); });
  }
  add(s8, {{256, 512}, {512, 256}}, [](const Values& x) { return matmul_integer(x[0], cast(x[1], u8)); });
  for (const DType type : {f32, f16}) {
    add(
        type, {{8, 64, 28, 28}},
        [](const Values& x) {
          return relu(conv(x[0], weights(x[0], {128, 64, 3, 3})));
        },
        "", true);
    add(type, {{1, 3, 64, 64}}, [](const Values& x) {
      return conv(x[0], weights(x[0], {64, 3, 7, 7}), {}, {.strides = {2, 2}});
    });
  }
  add(
      s8, {{2, 32, 14, 14}, {64, 32, 3, 3}}, [](const Values& x) { return conv_integer(x[0], x[1]); }, "", true);
}

TEST_P(Nvrtc, EpiloguesThatTheCopyEngineServes) {
  for (const int64_t columns : {1024, 1023})
    add(
        f16, {{1024, 768}, {columns, 768}}, [](const Values& x) { return relu(matmul(x[0], transpose(x[1]))); },
        "copied tile=128x128 turns");
}

TEST_P(Nvrtc, WideIndicesOnTensorCores) {
  for (const char* strategy : {"mma", "wgmma"}) {
    add(
        bf16, {{46341, 64}}, [](const Values& x) { return matmul(x[0], transpose(x[0])); }, strategy);
    add(
        bf16, {{1 << 16, 600, 64}},
        [](const Values& x) {
          const AttentionOptions options = {.keys_before = 100, .keys_after = 1};
          return attention_gradients(x[0], x[0], x[0], x[0], attention_log_sum_exp(x[0], x[0], x[0], options), x[0],
                                     options)
              .k;
        },
        strategy);
  }
}

TEST_P(Nvrtc, GroupedAndEightBitProducts) {
  for (const char* strategy : {"mma", "wgmma"}) {
    add(
        bf16, {{512, 256}, {4, 256, 128}, {512}},
        [](const Values& x) { return grouped_matmul(x[0], x[1], cast(x[2], s32)); }, strategy);
    add(
        bf16, {{512, 256}, {512, 1}},
        [](const Values& x) {
          const Value numbers = dequantize(cast(x[0], f8e4m3), {x[1]});
          return matmul(numbers, transpose(numbers));
        },
        strategy);
  }
}

TEST_P(Nvrtc, Gradients) {
  for (const auto& [strategy, groups] : {std::pair{"mma", 1}, {"wgmma", 1}, {"", 64}})
    add(
        bf16, {{8, 64, 26, 26}, {8, 64, 28, 28}},
        [groups = groups](const Values& x) {
          return conv_weights_gradient(x[0], x[1], {3, 3}, {}, groups);
        },
        strategy, true);
  add(bf16, {{2, 8, 256, 64}}, [](const Values& x) {
    const AttentionOptions options = {.causal = true, .keys_before = 100};
    return attention_gradients(x[0], x[0], x[0], attention(x[0], x[0], x[0], options),
                               attention_log_sum_exp(x[0], x[0], x[0], options), x[0], options)
        .k;
  });
}

TEST_P(Nvrtc, Attention) {
  for (const DType type : {f32, f16, bf16})
    add(type, {{2, 8, 256, 64}, {2, 2, 256, 64}},
        [](const Values& x) { return attention(x[0], x[1], x[1], {.causal = true}); });
  add(bf16, {{1, 8, 1, 128}, {1, 8, 4001, 128}, {4001}},
      [](const Values& x) { return attention(x[0], x[1], x[1], {.mask = x[2]}); });
}

}  // namespace
}  // namespace kiln::test

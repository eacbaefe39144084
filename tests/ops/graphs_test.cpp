// Operators together: what must fuse, and that fusing changes no result.
#include <cmath>

#include "check.hpp"

namespace kiln::test {
namespace {

/// The first inputs come at run time and the rest are constants.
void expect_one_step(const std::string& nest, const std::vector<Dims>& run_time, const std::vector<Dims>& constants,
                     const Function& function) {
  for_each_seed(6, [&](Random& random) {
    Arrays inputs;
    Options options;
    options.compile.keep_channels_last = run_time[0].size() == 4 && nest != "attention";
    const Role role = random.one_in(2) ? Role::fixed : Role::batched;
    for (const Dims& shape : run_time) inputs.push_back(random.array(f32, shape)), options.roles.push_back(role);
    // Lists are positive, so that they can be variances.
    for (const Dims& shape : constants)
      inputs.push_back(random.array(f32, shape, shape.size() == 1 ? 0.5 : -1, 1)),
          options.roles.push_back(Role::constant);
    Subject subject(random, inputs, function, options);
    subject.check(inputs, chain_bound);
    const std::vector<StepInfo> steps = subject.steps(inputs);
    ASSERT_EQ(steps.size(), 1U);
    EXPECT_EQ(steps[0].nest, nest);
  });
}

TEST(Fusion, ConvBatchNormResidualRelu) {
  for (int64_t taps : {1, 3})
    expect_one_step("contract", {{2, 12, 9, 10}, {2, 20, 9, 10}}, {{20, 12, taps, taps}, {20}, {20}, {20}, {20}, {20}},
                    [&](const auto& x) {
                      const Window window = {.padding = Window::Padding::same_upper};
                      return relu(batch_norm(conv(x[0], x[2], x[3], window), x[4], x[5], x[6], x[7]) + x[1]);
                    });
}

TEST(Fusion, DepthwiseConvBatchNormRelu) {
  expect_one_step("window", {{2, 20, 9, 10}}, {{20, 1, 3, 3}, {20}, {20}, {20}},
                  [](const auto& x) { return relu(batch_norm(conv(x[0], x[1], x[2], {}, 20), x[2], x[3])); });
}

TEST(Fusion, MatmulBiasGelu) {
  expect_one_step("contract", {{3, 11, 40}}, {{40, 50}, {50}},
                  [](const auto& x) { return gelu(matmul(x[0], x[1]) + x[2]); });
}

TEST(Fusion, MatmulAndSpelledOutGelu) {
  expect_one_step("contract", {{33, 40}}, {{40, 50}, {50}}, [](const auto& x) {
    const auto h = matmul(x[0], x[1]) + x[2];
    return h * (erf(h / std::sqrt(2.0)) + 1.0) * 0.5;
  });
  expect_one_step("contract", {{33, 40}}, {{40, 50}}, [](const auto& x) {
    const auto h = matmul(x[0], x[1]);
    return h * 0.5 * (tanh((h + pow(h, 3.0) * 0.044715) * 0.7978845608028654) + 1.0);
  });
}

TEST(Fusion, ElementwiseChainOverViews) {
  expect_one_step("map", {{17, 33}, {33, 17}}, {{33}},
                  [](const auto& x) { return tanh(x[0] * x[2] + transpose(x[1])) - x[0]; });
}

TEST(Fusion, SpelledOutLayerNorm) {
  expect_one_step("reduce", {{3, 7, 50}, {3, 7, 50}}, {{50}, {50}}, [](const auto& x) {
    const auto sum = x[0] + x[1], centred = sum - reduce_mean(sum, {-1}, true);
    return centred / sqrt(reduce_mean(pow(centred, 2.0), {-1}, true) + 1e-5) * x[2] + x[3];
  });
}

TEST(Fusion, GroupNormAsPyTorchExportsIt) {
  for_each_seed(8, [](Random& random) {
    // Only a scale of 1 makes it one.
    const double factor = random.one_in(4) ? 2 : 1;
    const Arrays inputs = {random.array(f32, {2, 12, 5, 7}), Array(f32, {3}, {factor}), Array(f32, {3}, {0})};
    const Function function(
        [](const Values& x) {
          return reshape(instance_norm(reshape(x[0], {0, 3, -1}, true), x[1], x[2]), shape_of(x[0]));
        },
        group_norm(inputs[0], 3, Array(f32, {12}, {factor}), Array(f32, {12}, {0})));
    Subject subject(random, inputs, function,
                    {{random.pick({Role::fixed, Role::batched}), Role::constant, Role::constant}});
    subject.check(inputs, norm_bound);
    const auto is_group_norm = [](const StepInfo& step) {
      return step.operators.find("group_norm") != std::string::npos;
    };
    EXPECT_EQ(std::ranges::any_of(subject.steps(inputs), is_group_norm), factor == 1);
  });
}

TEST(Fusion, SpelledOutRmsNorm) {
  expect_one_step("reduce", {{21, 50}}, {{50}}, [](const auto& x) {
    return x[1] * (x[0] * (1.0 / sqrt(reduce_mean(pow(x[0], 2.0), {-1}, true) + 1e-6)));
  });
}

TEST(Fusion, SpelledOutSoftmax) {
  expect_one_step("reduce", {{21, 50}}, {}, [](const auto& x) {
    const auto e = exp(x[0] - reduce_max(x[0], {-1}, true));
    return e / reduce_sum(e, {-1}, true);
  });
}

TEST(Fusion, SpelledOutAttention) {
  const Dims shape = {2, 19, 3, 16};
  expect_one_step("attention", {shape, shape, shape, {2, 1, 1, 19}}, {}, [](const auto& x) {
    const auto scores = matmul(transpose(x[0], {0, 2, 1, 3}), transpose(x[1], {0, 2, 3, 1})) / 4.0 + x[3];
    return transpose(matmul(softmax(scores), transpose(x[2], {0, 2, 1, 3})), {0, 2, 1, 3});
  });
}

TEST(Fusion, ExportedAttentionOverACache) {
  const Dims cache = {2, 3, 19, 16};
  expect_one_step("attention", {{2, 3, 1, 16}, cache, cache}, {{2, 3, 0, 16}}, [](const auto& x) {
    const auto keys = transpose(concat({x[3], x[1]}, 2), {0, 1, 3, 2}) * 0.25;
    return matmul(softmax(matmul(x[0], keys)), concat({x[3], x[2]}, 2));
  });
}

TEST(Graphs, OneProgramAtManySizes) {
  for_each_seed(3, [](Random& random) {
    Arrays inputs = {random.array(f32, {1, 1, 24}), random.array(f32, {24, 24}), random.array(f32, {24})};
    Subject block(random, inputs,
                  [](const auto& x) {
                    const auto h = gelu(matmul(x[0], x[1]) + x[2]);
                    return layer_norm(attention(h, x[0], h, {.causal = true}) + x[0], x[2], x[2], 0.01);
                  },
                  {{Role::dynamic_shape, Role::constant, Role::constant}});
    for (int run = 0; run < 12; ++run) {
      inputs[0] = random.array(f32, {random.size(3), random.size_or_zero(50), 24});
      block.check(inputs, chain_bound);
    }

    inputs = {random.array(f32, {1, 18, 5, 5}), random.array(f32, {18, 18, 3, 3}, -0.2, 0.2), random.array(f32, {18})};
    Subject network(random, inputs,
                    [](const auto& x) {
                      const auto h = relu(conv(x[0], x[1], x[2], {.padding = Window::Padding::same_upper})) + x[0];
                      return reduce_mean(conv(max_pool(h, {2, 2}), x[1], x[2], {{2, 2}}), {2, 3});
                    },
                    {{Role::dynamic_shape, Role::constant, Role::constant}});
    for (int run = 0; run < 8; ++run) {
      inputs[0] = random.array(f32, {random.size_or_zero(3), 18, random.between(4, 24), random.between(4, 24)});
      network.check(inputs, chain_bound);
    }
  });
}

/// Grows a graph by random operators. Each reads the values so far, mostly the latest, and adds one.
class RandomGraph {
 public:
  RandomGraph(Random& random, int64_t elements) : random_(random), elements_(elements) {
    input(random.shape(random.between(2, 4), elements, false));
    for (int left = random.between(2, 14); left > 0; --left) grow();
    outputs_ = {std::ssize(values_) - 1};
    while (outputs_.size() < 4 && random.one_in(2)) outputs_.push_back(random.between(0, std::ssize(values_) - 1));
    note("outputs", outputs_);
  }

  void check() const {
    Function function = [](const auto& x) { return x; };
    function.build = [this](const Values& x) { return replay(x, &Function::build); };
    function.compute = [this](const Arrays& x) { return replay(x, &Function::compute); };
    test::check(random_, inputs_, function, {.relative = 2e-4, .absolute = 2e-4}, {roles_});
  }

 private:
  template <class List, class Form>
  List replay(const List& inputs, Form form) const {
    List values, outputs;
    auto next_input = inputs.begin();
    for (const std::optional<Function>& step : steps_)
      values.push_back(step ? ((*step).*form)(values)[0] : *next_input++);
    for (int64_t output : outputs_) outputs.push_back(values[output]);
    return outputs;
  }

  int input(const Dims& shape, Role role = Role::any) {
    note("v" + std::to_string(values_.size()) + " = x" + std::to_string(inputs_.size()));
    inputs_.push_back(values_.emplace_back(random_.array(f32, shape)));
    roles_.push_back(role);
    steps_.emplace_back();
    return static_cast<int>(values_.size()) - 1;
  }

  /// Leaves out a step whose result is so large that it would magnify rounding, or slow the test.
  void add(const std::string& name, const Dims& details, const Function& step) {
    Array result = step.compute(values_)[0];
    if (std::ssize(result.values) > 20000 + elements_ * 2 ||
        std::ranges::any_of(result.values, [](double value) { return std::abs(value) > 20; }))
      return;
    note("v" + std::to_string(values_.size()) + " = " + name, details);
    values_.push_back(std::move(result));
    steps_.emplace_back(step);
  }

  /// An earlier value that suits, or else a new input of the given shape.
  int partner(const Dims& shape, const std::function<bool(const Dims&)>& suits) {
    std::vector<int> found;
    for (int i = 0; i < std::ssize(values_); ++i)
      if (values_[i].dtype == f32 && suits(values_[i].shape)) found.push_back(i);
    return found.empty() || random_.one_in(3) ? input(shape) : random_.pick(found);
  }

  void grow() {
    const int last = static_cast<int>(values_.size()) - 1, a = random_.one_in(4) ? random_.between(0, last) : last;
    if (values_[a].dtype != f32) return;
    const Dims shape = values_[a].shape;
    const int kind = random_.between(0, shape.empty() ? 4 : 25);
    if (kind < 2) {
      const std::string name = random_.pick({"relu", "tanh", "sigmoid", "neg", "gelu", "abs", "silu"});
      add(name, {a}, [=](const auto& v) { return elementwise(name, {v[a]}); });
    } else if (kind < 5) {
      const std::string name = random_.pick({"add", "add", "sub", "mul", "maximum"});
      const int b = partner(random_.broadcastable_to(shape), [&](const Dims& other) {
        return broadcast(shape, other) == shape && broadcast(other, shape) == shape;
      });
      const Dims pair = random_.one_in(2) ? Dims{a, b} : Dims{b, a};
      add(name, pair, [=](const auto& v) { return elementwise(name, {v[pair[0]], v[pair[1]]}); });
    } else if (kind < 12) {
      move(a, shape, kind - 5);
    } else if (kind < 20) {
      combine(a, shape, kind - 12);
    } else {
      apply_rarer(a, shape, random_.between(0, 9));
    }
  }

  void apply_rarer(int a, const Dims& shape, int kind) {
    const int rank = shape.size(), axis = random_.between(0, rank - 1);
    if (kind == 0) {
      const int indices = input({random_.size(9)});
      inputs_.back() = values_.back() = random_.array(s64, values_.back().shape, static_cast<double>(-shape[axis]), 0);
      add("gather", {a, indices, axis}, [=](const auto& v) { return gather(v[a], v[indices], axis); });
    } else if (kind == 1) {
      add("through f64", {a}, [=](const auto& v) { return cast(cast(v[a], f64) * 0.5, f32); });
    } else if (kind == 2) {
      add("where", {a}, [=](const auto& v) {
        return elementwise("where", {elementwise("less", {v[a], 0}), tanh(v[a]), v[a]});
      });
    } else if (kind == 3) {
      add("minus mean", {a, axis}, [=](const auto& v) { return v[a] - reduce_mean(v[a], {axis}, true); });
    } else if (kind == 4) {
      const Dims axes = part(random_.permutation(rank), 0, 2);
      add("reduce_variance", join({a}, axes), [=](const auto& v) { return reduce_variance(v[a], axes, true); });
    } else if (kind == 5) {
      Dims target = shape;
      target[axis] = random_.size(2 * shape[axis]);
      add("resize", join({a}, target), [=](const auto& v) { return resize(v[a], target, {Resampling::Mode::linear}); });
    } else if (kind == 6 && shape[axis] < 100) {
      add("cumsum", {a, axis}, [=](const auto& v) { return cumsum(v[a], axis); });
    } else if (kind == 7 && rank >= 2 && shape[rank - 2] < 100) {
      add("attention", {a}, [=](const auto& v) { return attention(tanh(v[a]), tanh(v[a]), v[a]); });
    } else if (kind == 8 && rank >= 3) {
      const int64_t groups = shape[1] % 2 == 0 ? 2 : 1;
      const int b = input({shape[1]});
      add("group_norm", {a, groups, b}, [=](const auto& v) { return group_norm(v[a], groups, v[b], v[b], 0.1); });
    } else if (kind == 9 && (rank == 3 || rank == 4)) {
      const Window window = {Dims::filled(rank - 2, 2)};
      const int w =
          input(join({shape[1], random_.size(9)}, Dims::filled(rank - 2, random_.between(1, 3))), Role::weights);
      const int b = input({values_[w].shape[1]});
      add("conv_transpose", {a, w, b}, [=](const auto& v) { return conv_transpose(v[a], v[w], v[b], window); });
    }
  }

  void move(int a, const Dims& shape, int kind) {
    const int rank = shape.size(), axis = random_.between(0, rank - 1);
    const Dims before = part(shape, 0, axis), after = part(shape, axis + 1);
    if (kind < 2) {
      const Dims order = random_.permutation(rank);
      add("transpose", join({a}, order), [=](const auto& v) { return transpose(v[a], order); });
    } else if (kind == 2) {
      Dims target = join(before, {-1});
      if (rank < 5 && shape[axis] % 2 == 0)
        target = join(join(before, {2, -1}), after);
      else if (!after.empty())
        target = join(target, part(after, 1));
      add("reshape", join({a}, target), [=](const auto& v) { return reshape(v[a], target); });
    } else if (kind == 3) {
      const int start = random_.between(0, shape[axis] - 1), step = random_.pick({1, 1, 2, -1}), end = step * 100000;
      add("slice", {a, axis, start, step}, [=](const auto& v) { return slice(v[a], {axis}, {start}, {end}, {step}); });
    } else if (kind == 4) {
      const int b = partner(join(join(before, {random_.size(9)}), after), [&](const Dims& other) {
        return other.size() == rank && part(other, 0, axis) == before && part(other, axis + 1) == after;
      });
      add("concat", {a, b, axis}, [=](const auto& v) { return concat({v[a], v[b]}, axis); });
    } else if (kind == 5) {
      Dims amounts = Dims::filled(rank, 0);
      amounts[axis] = random_.between(1, 2);
      add("pad", join({a}, amounts), [=](const auto& v) { return pad(v[a], amounts, amounts); });
    } else if (rank < 5) {
      const Dims target = join(join(before, {3}), part(shape, axis));
      add("unsqueeze and expand", {a, axis}, [=](const auto& v) { return expand(unsqueeze(v[a], {axis}), target); });
    }
  }

  void combine(int a, const Dims& shape, int kind) {
    const int axis = random_.one_in(2) ? -1 : random_.axis(shape.size());
    const bool keep = !random_.one_in(3), is_image = shape.size() == 3 || shape.size() == 4;
    if (kind == 0) {
      add("reduce_mean", {a, axis, keep}, [=](const auto& v) { return reduce_mean(v[a], {axis}, keep); });
    } else if (kind == 1) {
      add("reduce_max", {a, axis, keep}, [=](const auto& v) { return reduce_max(v[a], {axis}, keep); });
    } else if (kind == 2) {
      add("softmax", {a, axis}, [=](const auto& v) { return softmax(v[a], axis); });
    } else if (kind == 3) {
      const int b = input({shape.back()});
      add("layer_norm", {a, b}, [=](const auto& v) { return layer_norm(v[a], v[b], v[b], 0.1); });
    } else if (kind < 6 || !is_image) {
      const int b = partner({shape.back(), random_.size(24)},
                            [&](const Dims& other) { return other.size() == 2 && other[0] == shape.back(); });
      add("matmul", {a, b}, [=](const auto& v) { return matmul(v[a], v[b]); });
    } else {
      const Dims kernel = Dims::filled(shape.size() - 2, random_.pick({1, 3}));
      const Window same = {.padding = Window::Padding::same_upper};
      if (random_.one_in(4))
        return add("max_pool", join({a}, kernel), [=](const auto& v) { return max_pool(v[a], kernel, same); });
      const int64_t groups = random_.one_in(3) ? shape[1] : 1,
                    outputs = groups > 1 || random_.one_in(2) ? shape[1] : random_.size(20);
      const int w = input(join({outputs, shape[1] / groups}, kernel), Role::weights), b = input({outputs});
      add("conv", {a, w, b, groups}, [=](const auto& v) { return conv(v[a], v[w], v[b], same, groups); });
    }
  }

  Random& random_;
  int64_t elements_;
  Arrays inputs_, values_;
  std::vector<Role> roles_;
  std::vector<std::optional<Function>> steps_;  // One for each value; an input has none.
  Dims outputs_;
};

TEST(Graphs, Random) {
  for_each_seed(1500, [](Random& random) { RandomGraph(random, 600).check(); });
}

TEST(Graphs, LargeRandom) {
  for_each_seed(40, [](Random& random) { RandomGraph(random, 100000).check(); });
}

}  // namespace
}  // namespace kiln::test

// Trains a small network to tell three spirals apart. The forward pass, its gradients and the update by momentum are
// one program, which writes the new weights over the old ones.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <kiln/kiln.hpp>
#include <numbers>
#include <random>
#include <vector>

namespace {

constexpr int64_t classes = 3, width = 64;

struct Points {
  Points(int64_t count, std::mt19937& random) : places(kiln::f32, {count, 2}), labels(kiln::s32, {count, 1}) {
    std::uniform_real_distribution<float> radii(0.1F, 1);
    std::normal_distribution<float> noise(0, 0.15F);
    for (int64_t i = 0; i < count; ++i) {
      const auto arm = labels.data<int32_t>()[i] = static_cast<int32_t>(i % classes);
      const float radius = radii(random);
      const float angle = 2 * std::numbers::pi_v<float> * (radius + static_cast<float>(arm) / classes) + noise(random);
      places.data<float>()[2 * i] = radius * std::cos(angle);
      places.data<float>()[2 * i + 1] = radius * std::sin(angle);
    }
  }

  kiln::Tensor places, labels;
};

const std::vector<kiln::Dims> weight_shapes = {{2, width}, {width}, {width, width}, {width}, {width, classes}};

/// Its inputs are the weights, the places and the labels.
struct Model {
  Model() {
    for (const kiln::Dims& shape : weight_shapes) weights.push_back(graph.input("weights", kiln::f32, shape));
    const auto places = graph.input("places", kiln::f32, {kiln::dynamic, 2});
    labels = graph.input("labels", kiln::s32, {kiln::dynamic, 1});
    const auto first = kiln::gelu(kiln::matmul(places, weights[0]) + weights[1]);
    const auto second = kiln::relu(kiln::layer_norm(kiln::matmul(first, weights[2]), {}, weights[3]));
    scores = kiln::matmul(second, weights[4]);
  }

  kiln::Graph graph;
  std::vector<kiln::Value> weights;
  kiln::Value labels, scores;
};

/// Also takes each weight's velocity. Gives the loss, and then each new weight and velocity.
kiln::Program training_step() {
  auto [graph, weights, labels, scores] = Model();
  const auto loss = -kiln::reduce_mean(kiln::gather_elements(kiln::log_softmax(scores), labels, 1));
  graph.output(loss);
  const std::vector<kiln::Value> gradients = kiln::grad({loss}, weights);
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto velocity = graph.input("velocity", kiln::f32, weight_shapes[i]) * 0.9 + gradients[i];
    graph.output(weights[i] - velocity * 0.05);
    graph.output(velocity);
  }
  return kiln::compile(graph);
}

kiln::Program accuracy() {
  auto [graph, weights, labels, scores] = Model();
  const auto is_right = kiln::equal(kiln::argmax(scores, 1, true), kiln::cast(labels, kiln::s64));
  graph.output(kiln::reduce_mean(kiln::cast(is_right, kiln::f32)));
  return kiln::compile(graph);
}

}  // namespace

int main() try {
  std::mt19937 random;
  std::vector<kiln::Tensor> weights, velocities;
  for (const kiln::Dims& shape : weight_shapes) {
    std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(shape[0])));
    const int64_t count = kiln::element_count(shape);
    std::generate_n(weights.emplace_back(kiln::f32, shape).data<float>(), count, [&] { return normal(random); });
    std::fill_n(velocities.emplace_back(kiln::f32, shape).data<float>(), count, 0);
  }
  const auto inputs_for = [&](const Points& points) {
    std::vector<kiln::View> inputs(weights.begin(), weights.end());
    inputs.insert(inputs.end(), {points.places, points.labels});
    return inputs;
  };

  float loss = 0;
  std::vector<kiln::View> outputs = {kiln::view(&loss, {})};
  for (size_t i = 0; i < weights.size(); ++i) outputs.insert(outputs.end(), {weights[i], velocities[i]});
  const kiln::Program step = training_step();
  for (int i = 0; i <= 600; ++i) {
    const Points batch(96, random);
    std::vector<kiln::View> inputs = inputs_for(batch);
    inputs.insert(inputs.end(), velocities.begin(), velocities.end());
    step.run(inputs, outputs);
    if (i % 100 == 0) std::cout << "step " << i << ": loss " << loss << '\n';
  }
  const Points unseen(3000, random);
  std::cout << "accuracy on new points: " << *accuracy().run(inputs_for(unseen))[0].data<float>() << '\n';
} catch (const kiln::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// These find indices on the host. Gathers fetch the values, on any device and with a gradient.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <kiln/selection.hpp>
#include <numeric>

#include "expr/scalar.hpp"
#include "ops/bundle.hpp"

namespace kiln {
namespace ops {
namespace {

using Inputs = std::span<const Tensor>;

/// A number with the element's place in the order: both zeros are equal, and NaN is the largest.
int64_t rank_of(const Tensor& x, int64_t index) {
  const DType wide = x.dtype() == f32 ? f32 : expr::compute_type(x.dtype());
  const auto bits = [&] {
    return expr::load_element(x.dtype(), static_cast<const std::byte*>(x.data()) + index * size_of(x.dtype()));
  };
  if (!is_float(wide)) return expr::integer_of(wide, bits());
  const double number = x.dtype() == f32 ? static_cast<const float*>(x.data())[index] : expr::number_of(wide, bits());
  const auto magnitude = std::bit_cast<int64_t>(std::abs(number));
  return std::isnan(number) ? INT64_MAX : number < 0 ? -magnitude : magnitude;
}

Tensor indices_of(const std::vector<int64_t>& numbers, const Dims& shape) {
  Tensor tensor(s64, shape);
  std::ranges::copy(numbers, tensor.data<int64_t>());
  return tensor;
}

/// Of the last axis. Without a second input, which holds k, it takes all the elements.
class Ranking final : public HostOperator {
 public:
  Ranking(std::string_view name, bool descending) : name_(name), descending_(descending) {}
  std::string_view name() const override { return name_; }

  std::vector<TensorType> infer_parts(Arguments arguments) const override {
    if (arguments.size() == 1) return {{s64, arguments[0].shape}};
    const Tensor* k = arguments[1].elements;
    return {{s64, shape_for(arguments[0].shape, k && is_fully_known(*k) ? k : nullptr)}};
  }

  std::vector<Tensor> run(Inputs inputs) const override {
    const Tensor& x = inputs[0];
    const Tensor result(s64, inputs.size() == 1 ? x.shape() : shape_for(x.shape(), &inputs[1]));
    if (result.size() == 0) return {result};
    const int64_t length = x.shape().back(), k = result.shape().back();
    // Candidates gather until there are twice too many. Most elements then lose against the worst that is kept.
    std::vector<std::pair<int64_t, int64_t>> best;
    for (int64_t row = 0; row < result.size() / k; ++row) {
      best.clear();
      std::optional<int64_t> bar;
      const float* numbers = x.dtype() == f32 ? x.data<float>() + row * length : nullptr;  // For a quicker test.
      for (int64_t i = 0; i < length; ++i) {
        if (bar && numbers &&
            (descending_ ? numbers[i] < numbers[best[k - 1].second] : numbers[i] > numbers[best[k - 1].second]))
          continue;
        const int64_t rank = rank_of(x, row * length + i) ^ (descending_ ? -1 : 0);
        if (bar && rank >= *bar) continue;
        best.emplace_back(rank, i);
        if (std::ssize(best) < 2 * k + 16) continue;
        std::ranges::nth_element(best, best.begin() + k - 1);
        best.resize(k);
        bar = best.back().first;
      }
      std::ranges::sort(best);
      for (int64_t i = 0; i < k; ++i) static_cast<int64_t*>(result.data())[row * k + i] = best[i].second;
    }
    return {result};
  }

 private:
  static Dims shape_for(Dims shape, const Tensor* known_k) {
    const int64_t length = shape.back(), k = shape.back() = known_k ? *known_k->data<int64_t>() : dynamic;
    require(!known_k || k >= 0, "k is {}, expected 0 or more", k);
    require(k <= length || length == dynamic, "k is {}, but the axis has {} elements", k, length);
    return shape;
  }

  std::string_view name_;
  bool descending_;
};

class NonZero final : public HostOperator {
 public:
  std::string_view name() const override { return "nonzero"; }
  std::vector<TensorType> infer_parts(Arguments arguments) const override {
    return {{s64, {dynamic, arguments[0].rank()}}};
  }

  std::vector<Tensor> run(Inputs inputs) const override {
    const Dims& shape = inputs[0].shape();
    const std::span flags(static_cast<const uint8_t*>(inputs[0].data()), inputs[0].size());
    const Tensor result(s64, {std::ssize(flags) - std::ranges::count(flags, 0), shape.size()});
    auto* next = result.data<int64_t>();
    Dims index = Dims::filled(shape.size(), 0);
    for (const uint8_t flag : flags) {
      if (flag) next = std::ranges::copy(index, next).out;
      next_index(index, shape);
    }
    return {result};
  }
};

/// Along the first axis. Its parts are the first indices, the inverse and the counts.
class Distinct final : public HostOperator {
 public:
  explicit Distinct(bool sorted) : sorted_(sorted) {}
  std::string_view name() const override { return "unique"; }
  std::vector<TensorType> infer_parts(Arguments arguments) const override {
    return {{s64, {dynamic}}, {s64, {arguments[0].shape[0]}}, {s64, {dynamic}}};
  }

  std::vector<Tensor> run(Inputs inputs) const override {
    const int64_t rows = inputs[0].shape()[0], width = rows ? inputs[0].size() / rows : 0;
    std::vector<int64_t> ranks(inputs[0].size()), order(rows), inverse(rows), firsts, counts;
    for (int64_t i = 0; i < std::ssize(ranks); ++i) ranks[i] = rank_of(inputs[0], i);
    const auto precedes = [&](int64_t a, int64_t b) {
      return std::ranges::lexicographical_compare(std::span(ranks).subspan(a * width, width),
                                                  std::span(ranks).subspan(b * width, width));
    };
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, precedes);
    std::vector<std::span<const int64_t>> groups;
    for (auto first = order.begin(); first != order.end(); first += std::ssize(groups.back()))
      groups.emplace_back(first, std::upper_bound(first, order.end(), *first, precedes));
    if (!sorted_) std::ranges::sort(groups, {}, [](std::span<const int64_t> group) { return group[0]; });
    for (const std::span<const int64_t> group : groups) {
      for (const int64_t row : group) inverse[row] = std::ssize(firsts);
      firsts.push_back(group[0]);
      counts.push_back(std::ssize(group));
    }
    return {indices_of(firsts, {std::ssize(groups)}), indices_of(inverse, {rows}),
            indices_of(counts, {std::ssize(groups)})};
  }

 private:
  bool sorted_;
};

/// Its inputs are the boxes, the scores, the most boxes, the most overlap and any threshold.
class Suppression final : public HostOperator {
 public:
  std::string_view name() const override { return "non_max_suppression"; }
  std::vector<TensorType> infer_parts(Arguments arguments) const override {
    check(arguments[0].shape, arguments[1].shape);
    return {{s64, {dynamic, 3}}};
  }

  std::vector<Tensor> run(Inputs inputs) const override {
    const Dims& shape = inputs[1].shape();
    check(inputs[0].shape(), shape);
    const int64_t most = *inputs[2].data<int64_t>();
    const float most_overlap = *inputs[3].data<float>(),
                *threshold = inputs.size() > 4 ? inputs[4].data<float>() : nullptr;
    std::vector<int64_t> picks;
    for (int64_t row = 0; inputs[1].size() > 0 && row < shape[0] * shape[1]; ++row) {
      const float *scores = inputs[1].data<float>() + row * shape[2],
                  *corners = inputs[0].data<float>() + row / shape[1] * shape[2] * 4;
      std::vector<std::pair<float, int64_t>> candidates;
      for (int64_t i = 0; i < shape[2]; ++i)
        if (threshold ? scores[i] > *threshold : !std::isnan(scores[i])) candidates.emplace_back(-scores[i], i);
      std::ranges::sort(candidates);
      std::vector<Box> taken;
      for (const auto& [score, i] : candidates) {
        if (std::ssize(taken) >= most) break;
        const float* at = corners + 4 * i;
        const Box box = {std::min(at[0], at[2]), std::min(at[1], at[3]), std::max(at[0], at[2]),
                         std::max(at[1], at[3])};
        if (std::ranges::any_of(taken, [&](const Box& other) { return overlap(box, other) > most_overlap; })) continue;
        taken.push_back(box);
        picks.insert(picks.end(), {row / shape[1], row % shape[1], i});
      }
    }
    return {indices_of(picks, {std::ssize(picks) / 3, 3})};
  }

 private:
  using Box = std::array<float, 4>;

  static void check(const Dims& boxes, const Dims& scores) {
    require(scores.size() == 3 && std::ranges::equal(boxes, Dims{scores[0], scores[2], 4}, may_equal),
            "the boxes are {} and the scores {}, expected [batch, boxes, 4] and [batch, classes, boxes]", boxes,
            scores);
  }
  static float area(const Box& box) { return std::max(box[2] - box[0], 0.F) * std::max(box[3] - box[1], 0.F); }
  static float overlap(const Box& a, const Box& b) {
    const float shared = area({std::max(a[0], b[0]), std::max(a[1], b[1]), std::min(a[2], b[2]), std::min(a[3], b[3])});
    return shared > 0 ? shared / (area(a) + area(b) - shared) : 0;
  }
};

Value scalar_of(const Operand& operand, const Value& beside, DType dtype) {
  const Value value = value_of(operand, beside, dtype);
  require(is_float(dtype) || is_integer(value.dtype()), "a count is {}, expected an integer", value.dtype());
  return reshape(cast(value, dtype), Dims());
}

/// The order that exchanges two axes.
Dims exchanging(const Value& x, int axis, int other) {
  Dims order = identity_order(x.rank());
  const int first = resolve_axis(axis, x.rank());
  std::swap(order[first], order[resolve_axis(other, x.rank())]);
  return order;
}

Sorted ranked(std::string_view name, const Value& x, const std::optional<Operand>& k, int axis, bool descending) {
  const Dims order = as_operator(name, [&] { return exchanging(x, axis, -1); });
  std::vector<Value> inputs = {transpose(x, order)};
  if (k) inputs.push_back(as_operator(name, [&] { return scalar_of(*k, x, s64); }));
  const Value indices = transpose(add_bundle(std::make_shared<const Ranking>(name, descending), inputs)[0], order);
  return {gather_elements(x, indices, axis), indices};
}

}  // namespace
}  // namespace ops

Sorted sort(const Value& x, int axis, bool descending) { return ops::ranked("sort", x, {}, axis, descending); }

Sorted top_k(const Value& x, const Operand& k, int axis, bool largest) {
  return ops::ranked("top_k", x, k, axis, largest);
}

Value nonzero(const Value& x) { return ops::add_bundle(std::make_shared<const ops::NonZero>(), {cast(x, boolean)})[0]; }

Unique unique(const Value& x, int axis, bool sorted) {
  Dims order = identity_order(x.rank());
  const int first = ops::as_operator("unique", [&] { return resolve_axis(axis, x.rank()); });
  std::rotate(order.begin(), order.begin() + first, order.begin() + first + 1);
  const std::vector<Value> parts =
      ops::add_bundle(std::make_shared<const ops::Distinct>(sorted), {transpose(x, order)});
  return {gather(x, parts[0], axis), parts[0], parts[1], parts[2]};
}

Value non_max_suppression(const Value& boxes, const Value& scores, const Operand& most_per_class,
                          const Operand& most_overlap, const std::optional<Operand>& score_threshold) {
  std::vector<Value> inputs = {cast(boxes, f32), cast(scores, f32)};
  ops::as_operator("non_max_suppression", [&] {
    inputs.push_back(ops::scalar_of(most_per_class, boxes, s64));
    inputs.push_back(ops::scalar_of(most_overlap, boxes, f32));
    if (score_threshold) inputs.push_back(ops::scalar_of(*score_threshold, boxes, f32));
  });
  return ops::add_bundle(std::make_shared<const ops::Suppression>(), inputs)[0];
}

}  // namespace kiln

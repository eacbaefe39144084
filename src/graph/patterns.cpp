#include "graph/patterns.hpp"

#include <array>
#include <cmath>
#include <map>
#include <numbers>

#include "expr/scalar.hpp"
#include "graph/narrow_sources.hpp"
#include "ops/attention.hpp"
#include "ops/conv.hpp"
#include "ops/elementwise.hpp"
#include "ops/matmul.hpp"
#include "ops/norms.hpp"
#include "ops/quantization.hpp"

namespace kiln::graph {
namespace {

using ops::Node;

/// Coefficients, from the constant to the cube.
using Cubic = std::array<double, 4>;
constexpr int max_pattern_depth = 8;

std::optional<Cubic> multiply(const Cubic& a, const Cubic& b) {
  Cubic product{};
  for (int i = 0; i < 4; ++i)
    for (int j = 0; j < 4; ++j) {
      if (i + j < 4)
        product[i + j] += a[i] * b[j];
      else if (a[i] * b[j] != 0)
        return std::nullopt;
    }
  return product;
}

/// Equal but for the rounding of a few f32 constants.
bool is_near(const std::optional<Cubic>& found, const Cubic& wanted) {
  return found &&
         std::ranges::equal(*found, wanted, [](double a, double b) { return std::abs(a - b) <= 3e-7 * std::abs(b); });
}

class Rewriter {
 public:
  explicit Rewriter(const ops::Network& old) : old_(old), readers_(old.readers()), copies_(old.nodes.size()) {}

  std::shared_ptr<ops::Network> run() {
    for (const auto& [name, id] : old_.inputs) copies_[id] = {new_, new_->add_input(name, node(id).type)};
    const std::vector<bool> needed = old_.needed_nodes();
    for (int id = 0; id < std::ssize(old_.nodes); ++id) {
      if (!needed[id] || copies_[id]) continue;
      new_->label = node(id).label;
      copies_[id] = rewritten(id);
    }
    for (const auto& [name, id] : old_.outputs) new_->outputs.push_back({name, copies_[id].node()});
    return new_;
  }

 private:
  const Node& node(int id) const { return old_.nodes[id]; }
  int input(int id, int which) const { return node(id).inputs[which]; }
  bool is(int id, std::string_view name) const { return node(id).op && node(id).op->name() == name; }
  bool is_read_once(int id) const { return readers_[id].size() == 1; }

  std::optional<double> number(int id) const {
    const Node& candidate = node(id);
    return candidate.constant && candidate.constant->size() == 1 ? std::optional(candidate.argument().number())
                                                                 : std::nullopt;
  }

  bool is_all(int id, double value) const {
    const Node& candidate = node(id);
    if (!candidate.constant || !candidate.argument().elements) return false;
    for (int64_t i = 0; i < candidate.constant->size(); ++i)
      if (candidate.argument().number(i) != value) return false;
    return true;
  }

  Value rewritten(int id) {
    if (node(id).constant) return {new_, new_->add_constant(*node(id).constant)};
    require(node(id).op != nullptr, "compile: a value from inside a loop's body is used outside it");
    for (const auto pattern : {&Rewriter::gelu_at, &Rewriter::attention_at, &Rewriter::folded_batch_norm_at,
                               &Rewriter::group_norm_at, &Rewriter::extended_concat_at, &Rewriter::gated_half_at})
      if (Value value = (this->*pattern)(id)) return value;
    std::vector<Value> inputs;
    for (int input : node(id).inputs) inputs.push_back(copies_[input]);
    return applied(id, inputs);
  }

  /// A node's operator on other inputs.
  Value applied(int id, const std::vector<Value>& inputs) const {
    const Value narrow = on_narrow_sources(*node(id).op, inputs);
    return narrow ? narrow : ops::add_node(node(id).op, inputs);
  }

  std::optional<Cubic> as_cubic(int id, int x, int depth = 0) const {
    if (id == x) return Cubic{0, 1};
    if (const auto constant = number(id)) return Cubic{*constant};
    if (depth == max_pattern_depth || !node(id).as<ops::Elementwise>()) return std::nullopt;
    const auto a = as_cubic(input(id, 0), x, depth + 1);
    if (!a || is(id, "square")) return a ? multiply(*a, *a) : a;
    if (node(id).inputs.size() != 2) return std::nullopt;
    const auto b = as_cubic(input(id, 1), x, depth + 1);
    const auto constant = number(input(id, 1));
    if (b && is(id, "mul")) return multiply(*a, *b);
    if (b && is(id, "add")) return Cubic{(*a)[0] + (*b)[0], (*a)[1] + (*b)[1], (*a)[2] + (*b)[2], (*a)[3] + (*b)[3]};
    if (constant && is(id, "div")) return multiply(*a, {1 / *constant});
    if (constant == 3 && is(id, "pow") && input(id, 0) == x) return Cubic{0, 0, 0, 1};
    return std::nullopt;
  }

  /// Lists the factors of a product, and multiplies those that are numbers into `scale`.
  void factorize(int id, double& scale, std::vector<int>& factors, int depth = 0) const {
    const bool opens = depth == 0 || (depth < max_pattern_depth && is_read_once(id));
    if (const auto constant = number(id)) {
      scale *= *constant;
    } else if (opens && is(id, "mul")) {
      for (int factor : node(id).inputs) factorize(factor, scale, factors, depth + 1);
    } else if (opens && is(id, "div") && number(input(id, 1))) {
      scale /= *number(input(id, 1));
      factorize(input(id, 0), scale, factors, depth + 1);
    } else {
      factors.push_back(id);
    }
  }

  /// x * (1 + erf(x / sqrt(2))) / 2, or its tanh form, with the factors in any order.
  Value gelu_at(int id) {
    if (node(id).type.dtype != f32 || !(is(id, "mul") || is(id, "div"))) return {};
    double scale = 1;
    std::vector<int> factors;
    factorize(id, scale, factors);
    if (scale != 0.5 || factors.size() != 2) return {};
    const double slope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    for (int choice = 0; choice < 4; ++choice) {
      const int x = factors[choice / 2], sum = factors[1 - choice / 2];
      if (!is(sum, "add") || number(input(sum, choice % 2)) != 1 ||
          node(x).type.shape.size() != node(id).type.shape.size())
        continue;
      const int curve = input(sum, 1 - choice % 2);
      if (is(curve, "erf") && is_near(as_cubic(input(curve, 0), x), {0, 1 / std::numbers::sqrt2}))
        return gelu(copies_[x]);
      if (is(curve, "tanh") && is_near(as_cubic(input(curve, 0), x), {0, slope, 0, slope * 0.044715}))
        return gelu_tanh(copies_[x]);
    }
    return {};
  }

  /// The elementwise nodes that lead from a product of run-time matrices to `id`, last first, and then that product.
  std::vector<int> path_to_product(int id, int depth = 0) const {
    if (!is_read_once(id) || node(id).type.dtype != f32 || depth == max_pattern_depth) return {};
    if (node(id).as<ops::MatrixProduct>()) return node(input(id, 1)).constant ? std::vector<int>{} : std::vector{id};
    if (!node(id).as<ops::Elementwise>()) return {};
    for (int operand : node(id).inputs)
      if (std::vector<int> path = path_to_product(operand, depth + 1); !path.empty()) {
        path.insert(path.begin(), id);
        return path;
      }
    return {};
  }

  /// Whether a node is a view of an input or of a concat, so that no step could scale it in passing.
  bool is_only_moved(int id) const {
    while (node(id).op && node(id).op->copies(0) && !node(id).op->joined_axis()) id = input(id, 0);
    return !node(id).op || node(id).op->joined_axis();
  }

  /// matmul(softmax(f(matmul(q, k'))), v), for any elementwise f.
  Value attention_at(int id) {
    if (!node(id).as<ops::MatrixProduct>() || !is_read_once(input(id, 0))) return {};
    ops::Attention nest;
    int weights = input(id, 0);
    if (is(weights, "where") && is(input(weights, 0), "is_nan") && input(input(weights, 0), 0) == input(weights, 2) &&
        number(input(weights, 1)) == 0 && readers_[input(weights, 2)].size() == 2) {
      nest.zeros = ops::Attention::Zeros::every_nan;
      weights = input(weights, 2);
    }
    const auto* softmax = node(weights).as<ops::Softmax>();
    const int rank = node(weights).type.shape.size();
    if (!softmax || softmax->logarithm || rank != node(input(id, 0)).type.shape.size() ||
        resolve_axis(softmax->axis, rank) != rank - 1)
      return {};
    const std::vector<int> path = path_to_product(input(weights, 0));
    if (path.empty()) return {};

    // Exporters scale the keys, which for cached ones would take a pass over the cache. The scores are scaled instead.
    const int keys = input(path.back(), 1);
    const bool is_scaled =
        is(keys, "mul") && is_only_moved(input(keys, 0)) && node(input(keys, 1)).type.shape.size() < 2;
    const std::optional<double> key_scale = is_scaled ? number(input(keys, 1)) : std::nullopt;
    const Value transposed_keys = copies_[key_scale ? input(keys, 0) : keys];
    Dims swap = identity_order(transposed_keys.rank());
    std::swap(swap[swap.size() - 2], swap.back());
    std::vector<Value> inputs = {copies_[input(path.back(), 0)], transpose(transposed_keys, swap),
                                 copies_[input(id, 1)]};
    expr::Expr score = nest.score.load(0, f32);
    if (key_scale) score = score * *key_scale;
    for (int i = static_cast<int>(path.size()) - 2; i >= 0; --i) {
      std::vector<expr::Expr> operands;
      for (int operand : node(path[i]).inputs) {
        const DType type = node(operand).type.dtype;
        if (operand == path[i + 1]) {
          operands.push_back(score);
        } else if (number(operand) && node(operand).type.shape.size() <= node(path.back()).type.shape.size()) {
          operands.push_back(nest.score.constant(type, *number(operand)));
        } else {
          operands.push_back(nest.score.load(static_cast<int>(inputs.size()) - 2, type));
          inputs.push_back(copies_[operand]);
        }
      }
      score = node(path[i]).as<ops::Elementwise>()->rule.formula(operands);
    }
    if (nest.score.width() != 4) return {};
    nest.score.results = {score.id};
    return ops::add_node<ops::ScaledAttention>(inputs, std::move(nest), false);
  }

  Value folded_batch_norm_at(int id) {
    if (!node(id).as<ops::BatchNorm>() || node(id).type.dtype != f32) return {};
    const int conv = input(id, 0);
    if (!node(conv).as<ops::Conv>() || !is_read_once(conv) || !node(input(conv, 1)).constant) return {};
    if (!follows_from_constants(input(id, 2)) || node(input(id, 2)).type.shape[0] != node(conv).type.shape[1])
      return {};
    const Value mean = copies_[input(id, 1)], factor = copies_[input(id, 2)], shift = copies_[input(id, 3)];
    const Value centred = node(conv).inputs.size() > 2 ? copies_[input(conv, 2)] - mean : -mean;
    new_->label = node(conv).label;
    return ops::add_node(node(conv).op, {copies_[input(conv, 0)], copies_[input(conv, 1)] * unsqueeze(factor, {-1}),
                                         centred * factor + shift});
  }

  /// PyTorch exports a group norm as an instance norm of [N, groups, the rest], which no channels-last image can be.
  Value group_norm_at(int id) {
    if (!is(id, "reshape") || !is(input(id, 0), "instance_norm")) return {};
    const int norm = input(id, 0), grouped = input(norm, 0);
    const std::optional<double> epsilon = ops::epsilon_of_instance_norm(*node(norm).op);
    if (!epsilon || !is(grouped, "reshape") || !is_all(input(norm, 1), 1) || !is_all(input(norm, 2), 0)) return {};
    const int x = input(grouped, 0);
    const Dims &shape = node(x).type.shape, &groups = node(grouped).type.shape;
    if (shape.size() < 3 || groups.size() != 3 || groups[0] != shape[0]) return {};
    const Node& asked = node(input(grouped, 1));
    const bool keeps_batch = shape[0] != dynamic || (asked.constant && asked.argument().number() == 0);
    const bool comes_back =
        is_static(shape) ? node(id).type.shape == shape : is(input(id, 1), "shape_of") && input(input(id, 1), 0) == x;
    if (!keeps_batch || !comes_back || groups[1] <= 0 || shape[1] <= 0 || shape[1] % groups[1]) return {};
    new_->label = node(norm).label;
    return group_norm(copies_[x], groups[1], {}, {}, *epsilon);
  }

  /// A concat that begins with all the parts of an earlier one extends that one, so both can share their memory.
  Value extended_concat_at(int id) {
    const std::optional<int> axis = node(id).op->joined_axis();
    if (!axis) return {};
    const int earlier = std::exchange(last_concats_.try_emplace(input(id, 0), id).first->second, id);
    const std::vector<int>&parts = node(id).inputs, &prefix = node(earlier).inputs;
    if (prefix.size() >= parts.size() || node(earlier).op->joined_axis() != axis ||
        !std::equal(prefix.begin(), prefix.end(), parts.begin()))
      return {};
    std::vector<Value> inputs = {copies_[earlier]};
    for (int part : std::span(parts).subspan(prefix.size())) inputs.push_back(copies_[part]);
    return ops::add_node(node(id).op, inputs);
  }

  /// Half the columns of a product, where one half gates the other, come from a product with half the weights. The gate
  /// can then be an epilogue.
  Value gated_half_at(int id) {
    if (!is(id, "slice") || readers_[id].empty()) return {};
    const int whole = input(id, 0);
    const auto is_half = [&](int part) {
      return part >= 0 && is(part, "slice") && node(input(part, 1)).type.shape == Dims{1} &&
             node(part).type.shape.back() > 0 && 2 * node(part).type.shape.back() == node(whole).type.shape.back();
    };
    const auto is_factor = [&](int half) {
      return is_read_once(half) && readers_[half][0] >= 0 && is(readers_[half][0], "mul");
    };
    const std::vector<int>& halves = readers_[whole];
    if (halves.size() != 2 || !std::ranges::all_of(halves, is_half) || std::ranges::none_of(halves, is_factor))
      return {};
    int product = whole;
    if (is(whole, "add")) {
      const int bias = follows_from_constants(input(whole, 1));
      product = input(whole, 1 - bias);
      if (!follows_from_constants(input(whole, bias)) || !is_read_once(product)) return {};
    }
    if (!node(product).as<ops::MatrixProduct>() || !follows_from_constants(input(product, 1))) return {};
    return is_static(node(input(product, 1)).type.shape) ? cut_like(id, whole, -1) : Value();
  }

  /// A node cut along an axis, counted from the end, as a slice cuts its own. Weights are cut before they are widened.
  Value cut_like(int cut, int id, int axis, int depth = 0) const {
    const Dims& shape = node(id).type.shape;
    if (shape.size() < -axis || shape[shape.size() + axis] == 1) return copies_[id];
    const auto* dequantize = node(id).as<ops::Dequantize>();
    const bool is_product = node(id).as<ops::MatrixProduct>() && depth < 2 && axis == -1;
    const bool opens = is_product || is(id, "transpose") || is(id, "cast") || (is(id, "add") && depth == 0) ||
                       (dequantize && (dequantize->group == 0 || dequantize->axis != shape.size() + axis));
    if (!opens || depth == max_pattern_depth)
      return slice(copies_[id], {axis}, copies_[input(cut, 1)], copies_[input(cut, 2)], copies_[input(cut, 3)]);
    if (is(id, "transpose")) {
      const ops::Argument numbered{{u8, identity_order(shape.size())}};
      axis = static_cast<int>(node(id).op->infer({&numbered, 1}).shape[shape.size() + axis]) - shape.size();
    }
    std::vector<Value> inputs;
    for (int operand : node(id).inputs)
      inputs.push_back(is_product && inputs.empty() ? copies_[operand] : cut_like(cut, operand, axis, depth + 1));
    return applied(id, inputs);
  }

  bool follows_from_constants(int id, int depth = 0) const {
    if (!node(id).op || depth == max_pattern_depth) return node(id).constant.has_value();
    return std::ranges::all_of(node(id).inputs, [&](int input) { return follows_from_constants(input, depth + 1); });
  }

  const ops::Network& old_;
  std::vector<std::vector<int>> readers_;
  std::vector<Value> copies_;
  std::map<int, int> last_concats_;  ///< By their first part.
  std::shared_ptr<ops::Network> new_ = std::make_shared<ops::Network>();
};

}  // namespace

std::shared_ptr<ops::Network> rewrite_patterns(const ops::Network& network) { return Rewriter(network).run(); }

}  // namespace kiln::graph

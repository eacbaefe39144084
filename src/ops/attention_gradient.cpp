// A node has one result, and these steps have several. So the node of each result describes the whole step, and only
// the first to be lowered adds it.
#include <cmath>
#include <kiln/backward.hpp>

#include "ops/attention.hpp"
#include "ops/gradient.hpp"
#include "ops/rows.hpp"

namespace kiln {
namespace ops {
namespace {

using Forward = std::shared_ptr<const ScaledAttention>;

/// Inputs: the attention's.
class LogSumExp final : public Operator {
 public:
  explicit LogSumExp(Forward forward) : forward_(std::move(forward)) {}
  std::string_view name() const override { return "attention_log_sum_exp"; }
  Role role(int) const override { return Role::stored; }

  TensorType infer(Arguments arguments) const override {
    const Dims shape = forward_->infer(arguments).shape;
    return {f32, subrange(shape, 0, shape.size() - 1)};
  }

  Field lower(const Lowering& lowering) const override {
    Schedule& schedule = lowering.schedule;
    if (positions_of(lowering.arguments[2].shape) == 0) return lowering.filled(-INFINITY);
    Step& step = forward_->scheduled_step(lowering);
    const int last = step.extents.size() - 1;
    const Dims per_query = replaced(step.extents, 1U << last, 1);
    if (step.outputs.size() == 1)
      step.outputs.emplace_back(schedule.temporary(f32, per_query, identity_order(last + 1))).strides.back() = 0;
    Field field = Field::load(step.outputs[1], per_query);
    return schedule.reshaped(field, lowering.result.shape);
  }

 private:
  Forward forward_;
};

/// The gradient by q, k or v. Inputs: the attention's, then dy, and then two of [..., queries, 1]: the log-sum-exp, and
/// the rows' sums of dy * output.
class AttentionGradientBy final : public Operator {
 public:
  AttentionGradientBy(int input, Forward forward, std::optional<double> scale)
      : input_(input), forward_(std::move(forward)), scale_(scale) {}
  std::string_view name() const override { return "attention_gradients"; }
  Role role(int) const override { return Role::stored; }

  TensorType infer(Arguments arguments) const override {
    const auto [dtype, shape] = forward_->infer(arguments.first(arguments.size() - added));
    const Arguments own = arguments.last(added);
    require_same_type(dtype, own[0].dtype, "dy");
    require(own[1].dtype == f32, "the log-sum-exp is {}, expected f32", own[1].dtype);
    require(std::ranges::equal(own[0].shape, shape, may_equal), "dy is {}, expected {}", own[0].shape, shape);
    const Dims per_query = replaced(shape, 1U << (shape.size() - 1), 1);
    for (const auto& [argument, name] : {std::pair{own[1], "log-sum-exp"}, {own[2], "output"}})
      require(std::ranges::equal(argument.shape, per_query, may_equal), "the {} has the rows {}, expected {}", name,
              subrange(argument.shape, 0, argument.rank() - 1), subrange(shape, 0, shape.size() - 1));
    return arguments[input_];
  }

  Field lower(const Lowering& lowering) const override {
    Schedule& schedule = lowering.schedule;
    const auto& [dtype, shape] = lowering.result;
    const int first_added = static_cast<int>(lowering.fields.size()) - added;
    const Dims& dy = lowering.arguments[first_added].shape;
    if (positions_of(lowering.arguments[2].shape) == 0 || element_count(dy) == 0) return lowering.filled(0);

    Step wanted = forward_->step(
        {schedule, lowering.arguments.first(first_added), lowering.fields.first(first_added), lowering.result});
    const int rank = wanted.extents.size();
    wanted.nest = AttentionGradient{*wanted.as<Attention>(), scale_.value_or(default_scale(wanted.sources[0].shape))};
    for (int i = 0; i < added; ++i) {
      Field field =
          Field::load(schedule.source(lowering.field(first_added + i)), lowering.field(first_added + i).shape);
      field.reshape(i == 0 ? wanted.extents : replaced(wanted.extents, 1U << (rank - 1), 1));
      wanted.sources.insert(wanted.sources.begin() + AttentionGradient::dy + i, {field.operands[0], field.shape});
    }
    // The axes along which the step's gradient is to be summed, because the argument is broadcast.
    const auto summed_axes = [&](int input) {
      const Dims& given = lowering.arguments[input].shape;
      Dims own = joined(Dims::filled(dy.size() - given.size(), 1), given);
      if (rank > dy.size()) own.insert(rank - 3, input == 0 ? wanted.extents[rank - 3] : 1);
      AxisSet axes = 0;
      for (int axis = 0; axis < rank - 1; ++axis)
        if (own[axis] == 1 && wanted.sources[input].shape[axis] > 1) axes |= 1U << axis;
      return axes;
    };
    if (!find_same(schedule, wanted)) {
      for (int i = 0; i < 3; ++i)
        wanted.outputs.push_back(
            schedule.temporary(summed_axes(i) ? f32 : dtype, wanted.sources[i].shape, order_like(wanted.sources[i])));
      schedule.add(wanted);
    }
    Field field = Field::load(find_same(schedule, wanted)->outputs[input_], wanted.sources[input_].shape);
    if (!summed_axes(input_)) return schedule.reshaped(field, shape);
    Rows rows(schedule, field, summed_axes(input_));
    return rows.each_row(reduce(expr::Reducer::sum, rows.x), dtype, shape);
  }

 private:
  static constexpr int added = 3;

  int input_;
  Forward forward_;
  std::optional<double> scale_;
};

/// a b', in f32, where each of b's heads may serve a group of a's.
Value times_transposed(const Value& a, Value b) {
  const int rank = b.rank();
  if (a.rank() > 2 && rank > 2) {
    const Value heads = squeeze(size_along(a, a.rank() - 3), {0}), own = squeeze(size_along(b, rank - 3), {0});
    if (a.shape()[a.rank() - 3] != 1) b = gather(b, arange(0, heads) * own / heads, rank - 3);
  }
  return matmul(widened(a), transpose(widened(b), joined(identity_order(rank - 2), {rank - 1, rank - 2})));
}

/// Queries by keys: whether causality or the window hides the one from the other.
Value is_out_of_sight(const Value& dy, const Value& k, const AttentionOptions& options) {
  const auto positions = [](const Value& x) { return arange(0, squeeze(size_along(x, x.rank() - 2), {0})); };
  const Value ahead = positions(k) - unsqueeze(positions(dy), {1});
  return bitwise_or(greater(ahead, options.causal ? 0 : options.keys_after.value_or(Attention::unbounded)),
                    less(ahead, -options.keys_before.value_or(Attention::unbounded)));
}

/// Where a finite mask such as -1e9 hides all of a row's keys, their scores are equal, and the log-sum-exp has no
/// digits left for how many there are. This divides such a row of dy by that count.
Value shared_among_ties(const Value& dy, const Value& k, const AttentionOptions& options) {
  if (!options.mask || !is_float(options.mask.dtype()) || options.mask.dtype() == f16) return dy;
  constexpr double swamps_scores = -0x1p27;
  const Value seen = where(is_out_of_sight(dy, k, options), -INFINITY, widened(options.mask));
  const Value top = reduce_max(seen, {-1}, true), ties = reduce_sum(cast(equal(seen, top), f32), {-1}, true);
  return cast(widened(dy) / where(less(top, swamps_scores), maximum(ties, 1), 1), dy.dtype());
}

/// This one is spelled out, since a mask may be as large as the scores.
Value mask_gradient(const Backward& backward, const Value& log_sum_exp, const AttentionOptions& options) {
  const Value &q = backward.inputs[0], &k = backward.inputs[1], &v = backward.inputs[2];
  const Value dy = shared_among_ties(backward.seed(), k, options);
  const Value products = times_transposed(q, k);
  const Value scores = (options.scale ? products * *options.scale
                                      : products * rsqrt(cast(squeeze(size_along(q, q.rank() - 1), {0}), f32))) +
                       widened(options.mask);
  const Value is_hidden = bitwise_or(is_out_of_sight(dy, k, options), equal(scores, -INFINITY));
  const Value weights = where(is_hidden, 0, exp(scores - unsqueeze(log_sum_exp, {-1})));
  const Value row_sums = reduce_sum(widened(dy) * widened(backward.result()), {-1}, true);
  return cast(sum_to(weights * (times_transposed(dy, v) - row_sums), options.mask), options.mask.dtype());
}

}  // namespace

std::vector<Value> attention_backward(const Backward& backward, AttentionOptions options) {
  const Value &q = backward.inputs[0], &k = backward.inputs[1], &v = backward.inputs[2];
  options.mask = backward.inputs[3];
  const Value log_sum_exp = attention_log_sum_exp(q, k, v, options);
  const AttentionGradients by = attention_gradients(q, k, v, backward.result(), log_sum_exp, backward.seed(), options);
  return {by.q, by.k, by.v, backward.wanted[3] ? mask_gradient(backward, log_sum_exp, options) : Value()};
}

}  // namespace ops

Value attention_log_sum_exp(const Value& q, const Value& k, const Value& v, const AttentionOptions& options) {
  std::vector<Value> inputs = {q, k, v};
  const ops::Forward forward = ops::make_attention(inputs, options, {});
  return ops::add_node<ops::LogSumExp>(inputs, forward);
}

AttentionGradients attention_gradients(const Value& q, const Value& k, const Value& v, const Value& output,
                                       const Value& log_sum_exp, const Value& dy, const AttentionOptions& options) {
  std::vector<Value> inputs = {q, k, v};
  const ops::Forward forward = ops::make_attention(inputs, options, {});
  ops::as_operator("attention_gradients", [&] {
    require(std::ranges::equal(output.shape(), dy.shape(), may_equal),
            "the output is {} and dy is {}, expected one shape", output.shape(), dy.shape());
    const Value shared = ops::shared_among_ties(dy, k, options);
    inputs.insert(inputs.end(), {shared, unsqueeze(log_sum_exp, {-1}),
                                 reduce_sum(cast(shared, f32) * cast(output, f32), {-1}, true)});
  });
  const auto by = [&](int input) {
    return ops::add_node<ops::AttentionGradientBy>(inputs, input, forward, options.scale);
  };
  return {by(0), by(1), by(2)};
}

}  // namespace kiln

#include "gpu/tensor_cores/softmax.hpp"

#include <numbers>

#include "expr/scalar.hpp"
#include "gpu/kernels/exchange.hpp"
#include "gpu/tensor_cores/warp.hpp"

namespace kiln::gpu {
namespace {

using expr::Op;
using expr::Reducer;

constexpr Team quad{4, true};

/// The constant by which a node multiplies operand 0, or 0 if it does anything else.
double factor_of(const expr::Formula& formula, int id) {
  const expr::Node& node = formula.nodes[id];
  if (node.op == Op::load) return node.bits == 0;
  for (int i = 0; i < 2 && node.op == Op::mul; ++i)
    if (const expr::Node& other = formula.nodes[node.args[1 - i]]; other.op == Op::constant)
      return factor_of(formula, node.args[i]) * expr::number_of(f32, other.bits);
  return 0;
}

Code number(double value) { return literal(f32, expr::bits_of(f32, value)); }
Code lowest() { return Reduction{Reducer::max, f32}.identity(); }

}  // namespace

FragmentSoftmax::FragmentSoftmax(Writer& writer, const AttentionProblem& problem, Code head, Code first_row, int keys,
                                 int columns)
    : scores(writer.array("float", keys / 2, "0")),
      weights(writer.array("uint", keys / 4, "0")),
      sums(writer.array("float", columns / 2, "0")),
      w_(writer),
      problem_(problem),
      head_(std::move(head)),
      first_row_(std::move(first_row)),
      keys_(keys),
      columns_(columns) {
  const double factor = factor_of(problem.nest.score, problem.nest.score.results[0]);
  if (factor > 1e-10 && factor < 1e10) scale_ = factor;
  for (int half = 0; half < 2; ++half) {
    rows_.push_back(w_.index("{} + THREAD % 32 / 4 + {}", first_row_, 8 * half));
    tops_.push_back(w_.variable("float", lowest()));
    totals_.push_back(w_.variable("float", "0"));
    decays_.push_back(w_.variable("float", "0"));
  }
}

void FragmentSoftmax::weigh(const Code& first_key, const Code& end) {
  const Writer::Scope own = w_.when({});
  const auto apply = [&](const Code& limit) {
    for (int i = 0; i < keys_ / 2; ++i) {
      const Code key = w_.sum(w_.index("{} + THREAD % 4 * 2", first_key), i / 4 * 8 + i % 2);
      const Code value = problem_.score(w_, score(i), head_, rows_[i / 2 % 2], key, limit);
      w_.line(scale_ > 0 ? "if ({1} == {2}) {0} = {2};" : "{0} = {1};", score(i), value, lowest());
    }
  };
  {
    // Most tiles hide no key.
    const Writer::Scope at_edge = w_.when(problem_.may_hide(w_, head_, first_row_, 16, first_key, keys_, end));
    apply(end);
  }
  if (scale_ == 0) {
    const Writer::Scope inside = w_.block("else");
    apply({});
  }

  // A plain scale is left to the exponent's own multiplication.
  const Code rate = number((scale_ > 0 ? scale_ : 1) * std::numbers::log2e);
  Codes tops = tops_;
  for (int i = 0; i < keys_ / 2; ++i)
    tops[i / 2 % 2] = w_.variable("float", text("fmax({}, {})", tops[i / 2 % 2], score(i)));
  tops = exchange(w_, quad, {Reducer::fast_max, f32}, tops);
  for (int half = 0; half < 2; ++half) {
    const Code shift = w_.let("float", "{0} == {1} ? 0 : {0}", tops[half], lowest());
    w_.line("{0} = power_of_two(({1} - {2}) * {3}), {1} = {4}, {5} *= {0};", decays_[half], tops_[half], shift, rate,
            tops[half], totals_[half]);
    const Code scaled = w_.let("float", "-{} * {}", shift, rate);
    for (int i = 0; i < keys_ / 2; ++i)
      if (i / 2 % 2 == half)
        w_.line(scale_ > 0 ? "{0} += {1} = power_of_two(fma({1}, {3}, {4}));"
                           : "{0} += {1} = power_of_two(({1} - {2}) * {3});",
                totals_[half], score(i), shift, rate, scaled);
  }
}

void FragmentSoftmax::prepare_product() {
  {
    const Writer::Scope each = w_.unrolled("i", columns_ / 2);
    w_.line("{}[i] *= i & 2 ? {} : {};", sums, decays_[1], decays_[0]);
  }
  const Writer::Scope each = w_.unrolled("i", keys_ / 4);
  w_.line("{0}[i] = to_{1}_pair({2}[2 * i], {2}[2 * i + 1]);", weights, problem_.step.sources[2].dtype, scores);
}

void FragmentSoftmax::write(int64_t parts, const Code& part) {
  const Codes totals = exchange(w_, quad, {Reducer::sum, f32}, totals_);
  for (int half = 0; half < 2; ++half) {
    const AttentionProblem::Row row{rows_[half],
                                    w_.variable("float", text("{} * {}", tops_[half], number(scale_ > 0 ? scale_ : 1))),
                                    totals[half], runs_of_row(w_, sums, columns_, half)};
    problem_.write(w_, head_, std::span(&row, 1), parts, part);
  }
}

}  // namespace kiln::gpu

#include "expr/formula.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/errors.hpp"
#include "expr/codes.hpp"
#include "expr/scalar.hpp"

namespace kiln::expr {
namespace {

Expr make(Op op, DType type, std::initializer_list<Expr> args, uint64_t bits = 0) {
  Node node{op, type, {-1, -1, -1}, bits};
  std::ranges::transform(args, node.args.begin(), [](Expr arg) { return static_cast<int16_t>(arg.id); });
  return args.begin()->formula->add(node);
}

Expr unary(Op op, Expr x, uint64_t bits = 0) { return make(op, x.type(), {x}, bits); }

std::pair<Expr, Expr> same_type(Term a, Term b) {
  const Expr first = a.beside(b.expr), second = b.beside(first);
  require(first.type() == second.type(), "a formula mixes {} and {}", first.type(), second.type());
  return {first, second};
}

Expr binary(Op op, Term a, Term b) {
  const auto [first, second] = same_type(a, b);
  return make(op, first.type(), {first, second});
}

Expr compare(Op op, Term a, Term b) {
  auto [first, second] = same_type(a, b);
  if (first.type() == boolean) first = convert(first, s32), second = convert(second, s32);
  return make(op, boolean, {first, second});
}

Expr rounded(Op op, Expr x) { return is_float(x.type()) ? unary(op, x) : x; }
bool is_never_nan(Expr x) { return !is_float(x.type()) || (x.is_constant() && !std::isnan(x.number())); }
uint64_t sign_bit(DType type) { return uint64_t{1} << (8 * size_of(type) - 1); }

Expr extreme(Op op, Term a, Term b) {
  const auto [first, second] = same_type(a, b);
  if (first.type() == boolean) return op == Op::max ? first | second : first & second;
  if (is_never_nan(first)) return binary(op, first, second);
  if (is_never_nan(second)) return binary(op, second, first);
  return select(is_nan(first), first, binary(op, first, second));
}

/// Bounds on a node's value, from its clamps by constants. If both are finite, it is no NaN.
Limits bounds_of(const std::vector<Node>& nodes, int id) {
  constexpr Limits unknown = {-INFINITY, INFINITY};
  const Node& node = nodes[id];
  if (node.op == Op::narrow && is_integer(static_cast<DType>(node.bits)))
    return limits_of(static_cast<DType>(node.bits));
  const bool by_constant = node.arity() == 2 && nodes[node.args[1]].op == Op::constant;
  const double number = by_constant ? number_of(node.type, nodes[node.args[1]].bits) : 0;
  if (!(std::abs(number) < 0x1p20)) return unknown;
  if (by_constant && node.op == Op::max) return {number, INFINITY};
  if (node.op != Op::round && node.op != Op::convert && !(by_constant && (node.op == Op::min || node.op == Op::add)))
    return unknown;
  const auto [low, high] = bounds_of(nodes, node.args[0]);
  if (node.op == Op::min) return {std::min(low, number), number};
  return low > -0x1p20 && high < 0x1p20 ? Limits{std::floor(low + number), std::ceil(high + number)} : unknown;
}

/// An earlier node that has the same value, or -1. These arise where a `quantize` meets its store or a `dequantize`.
int same_value(const std::vector<Node>& nodes, const Node& node) {
  if (node.op == Op::convert && nodes[node.args[0]].op == Op::convert && nodes[node.args[0]].type == s32) {
    const int whole = nodes[node.args[0]].args[0];
    if (nodes[whole].op == Op::round && nodes[whole].type == node.type && std::isfinite(bounds_of(nodes, whole).lowest))
      return whole;
  }
  if (node.type != s32) return -1;
  if (node.op == Op::sub && nodes[node.args[0]].op == Op::add && nodes[node.args[0]].args[1] == node.args[1])
    return nodes[node.args[0]].args[0];
  if (node.op != Op::narrow) return -1;
  const Limits bounds = bounds_of(nodes, node.args[0]), limits = limits_of(static_cast<DType>(node.bits));
  return bounds.lowest >= limits.lowest && bounds.highest <= limits.highest ? node.args[0] : -1;
}

}  // namespace

double Expr::number() const { return number_of(type(), node().bits); }
Expr Expr::like(double value) const { return formula->constant(type(), value); }
Expr Expr::like_bits(uint64_t bits) const {
  return formula->add({.type = type(), .bits = bits & (sign_bit(type()) * 2 - 1)});
}

Expr Formula::add(const Node& node) {
  const auto is_constant = [&](int id) { return id < 0 || nodes[id].op == Op::constant; };
  if (node.op >= Op::add && node.op <= Op::narrow && std::ranges::all_of(node.args, is_constant)) {
    const auto value = [&](int i) { return node.args[i] < 0 ? 0 : nodes[node.args[i]].bits; };
    return add({.type = node.type, .bits = evaluate(node, nodes[node.args[0]].type, value(0), value(1), value(2))});
  }
  if (node.op == Op::select && is_constant(node.args[0])) return at(node.args[nodes[node.args[0]].bits ? 1 : 2]);

  if (const int same = same_value(nodes, node); same >= 0) return at(same);

  // An equal node can only come after its arguments.
  const auto found = std::find(nodes.begin() + (std::ranges::max(node.args) + 1), nodes.end(), node);
  if (found != nodes.end()) return at(static_cast<int>(found - nodes.begin()));
  if (nodes.size() >= std::numeric_limits<int16_t>::max()) unsupported("a formula has too many operations");
  nodes.push_back(node);
  return at(static_cast<int>(nodes.size()) - 1);
}

Expr Formula::constant(DType type, double value) { return add({.type = type, .bits = bits_of(type, value)}); }
Expr Formula::integer(DType type, int64_t value) { return add({.type = type, .bits = bits_of_integer(type, value)}); }
Expr Formula::load(int operand, DType storage) {
  return add({.op = Op::load, .type = compute_type(storage), .bits = static_cast<uint64_t>(operand)});
}
Expr Formula::load_at(int operand, DType storage, Expr offset, Expr run) {
  return add({Op::load_at,
              compute_type(storage),
              {static_cast<int16_t>(offset.id), static_cast<int16_t>(run.id), -1},
              static_cast<uint64_t>(operand)});
}
Expr Formula::position(int operand, DType type) {
  return add({.op = Op::position, .type = type, .bits = static_cast<uint64_t>(operand)});
}

std::vector<bool> Formula::needed_nodes() const {
  std::vector<bool> needed(nodes.size());
  for (int id : results) needed[id] = true;
  for (size_t id = nodes.size(); id-- > 0;)
    for (int arg : nodes[id].args)
      if (arg >= 0 && needed[id]) needed[arg] = true;
  return needed;
}

std::vector<int> Formula::reduction_depths() const {
  std::vector<int> depths;
  for (const Node& node : nodes) {
    int depth = 0;
    for (int i = 0; i < node.arity(); ++i) depth = std::max(depth, depths[node.args[i]]);
    depths.push_back(depth + (node.op == Op::reduce));
  }
  return depths;
}

bool Formula::has(Op op) const { return std::ranges::find(nodes, op, &Node::op) != nodes.end(); }

int Formula::cost() const {
  return static_cast<int>(std::ranges::count_if(nodes, [](const Node& node) { return node.op >= Op::add; }));
}

int Formula::width() const {
  return std::ranges::any_of(nodes, [](const Node& node) { return size_of(node.type) == 8; }) ? 8 : 4;
}

Expr operator+(Term a, Term b) { return binary(Op::add, a, b); }
Expr operator-(Term a, Term b) { return binary(Op::sub, a, b); }
Expr operator*(Term a, Term b) { return binary(Op::mul, a, b); }
Expr operator/(Term a, Term b) { return binary(Op::div, a, b); }
Expr operator%(Term a, Term b) { return binary(Op::rem, a, b); }
Expr operator&(Term a, Term b) { return binary(Op::bit_and, a, b); }
Expr operator|(Term a, Term b) { return binary(Op::bit_or, a, b); }
Expr operator^(Term a, Term b) { return binary(Op::bit_xor, a, b); }
Expr operator<(Term a, Term b) { return compare(Op::less, a, b); }
Expr operator<=(Term a, Term b) { return compare(Op::less_equal, a, b); }
Expr operator>(Term a, Term b) { return b < a; }
Expr operator>=(Term a, Term b) { return b <= a; }
Expr operator-(Expr x) { return is_float(x.type()) ? x ^ x.like_bits(sign_bit(x.type())) : 0.0 - x; }
Expr operator~(Expr x) { return x ^ x.like_bits(x.type() == boolean ? 1 : ~uint64_t{0}); }
Expr operator<<(Expr x, int places) { return unary(Op::shift_left, x, places); }
Expr operator>>(Expr x, int places) { return unary(Op::shift_right, x, places); }
Expr shift_right_signed(Expr x, int places) { return unary(Op::shift_right_signed, x, places); }
Expr equal(Term a, Term b) { return compare(Op::equal, a, b); }
Expr not_equal(Term a, Term b) { return compare(Op::not_equal, a, b); }

Expr fma(Term a, Term b, Term c) {
  const Expr first = a.beside(b.expr.formula ? b.expr : c.expr);
  return make(Op::fma, first.type(), {first, same_type(first, b).second, same_type(first, c).second});
}

Expr exact_fma(Term a, Term b, Term c) {
  const Expr plain = fma(a, b, c);
  Node node = plain.node();
  if (node.op == Op::fma) node.bits = 1;
  return plain.formula->add(node);
}

Expr min_or_second(Term a, Term b) { return binary(Op::min, a, b); }
Expr max_or_second(Term a, Term b) { return binary(Op::max, a, b); }
Expr minimum(Term a, Term b) { return extreme(Op::min, a, b); }
Expr maximum(Term a, Term b) { return extreme(Op::max, a, b); }
Expr abs(Expr x) { return is_float(x.type()) ? x & x.like_bits(sign_bit(x.type()) - 1) : max_or_second(x, -x); }
Expr sqrt(Expr x) { return unary(Op::sqrt, x); }
Expr floor(Expr x) { return rounded(Op::floor, x); }
Expr ceil(Expr x) { return rounded(Op::ceil, x); }
Expr round(Expr x) { return rounded(Op::round, x); }
Expr trunc(Expr x) { return rounded(Op::trunc, x); }
Expr is_nan(Expr x) { return is_never_nan(x) ? x.formula->constant(boolean, 0) : not_equal(x, x); }

Expr select(Expr condition, Term if_true, Term if_false) {
  const auto [first, second] = same_type(if_true, if_false);
  return make(Op::select, first.type(), {condition, first, second});
}

Expr convert(Expr x, DType type) {
  const DType wide = compute_type(type);
  if (x.type() == boolean && wide != boolean) return select(x, x.formula->constant(wide, 1), 0.0);
  if (x.type() != wide) x = wide == boolean ? not_equal(x, 0.0) : make(Op::convert, wide, {x});
  return type == wide ? x : unary(Op::narrow, x, static_cast<uint64_t>(type));
}

Expr bitcast(Expr x, DType type) { return x.type() == type ? x : make(Op::bitcast, type, {x}); }

Expr reduce(Reducer reducer, Expr x) { return unary(Op::reduce, x, static_cast<uint64_t>(reducer)); }

Expr identity(Reducer reducer, Formula& formula, DType type) {
  if (reducer == Reducer::sum || reducer == Reducer::product)
    return formula.constant(type, reducer == Reducer::product);
  const bool highest = reducer == Reducer::min;
  if (type == boolean) return formula.constant(type, highest);
  if (is_float(type)) return formula.constant(type, highest ? INFINITY : -INFINITY);
  return formula.add({.type = type, .bits = sign_bit(type) - highest});
}

Expr combine(Reducer reducer, Expr state, Expr x) {
  switch (reducer) {
    case Reducer::product: return state * x;
    case Reducer::max: return maximum(x, state);
    case Reducer::min: return minimum(x, state);
    case Reducer::fast_max: return max_or_second(x, state);
    default:
      const Node term = x.node();
      return term.op == Op::mul ? fma(x.formula->at(term.args[0]), x.formula->at(term.args[1]), state) : state + x;
  }
}

}  // namespace kiln::expr

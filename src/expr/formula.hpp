// A formula is a typed, pure DAG about one element. It knows its operands only by number.
#pragma once

#include <array>
#include <cstdint>
#include <kiln/dtype.hpp>
#include <span>
#include <vector>

namespace kiln::expr {

/// The type that is loaded and stored. To a formula a code is a byte, whose meaning is in expr/codes.hpp.
constexpr DType storage_type(DType type) { return is_code(type) ? u8 : type; }

/// Arithmetic is done in f32, f64, s32, s64 and boolean. Narrower types widen when loaded and narrow when stored.
constexpr DType compute_type(DType storage) {
  if (storage == f16 || storage == bf16) return f32;
  return is_integer(storage_type(storage)) && size_of(storage) < 4 ? s32 : storage;
}

enum class Op : uint8_t {
  constant,  // `bits` holds the value, in the low bits.
  load,      // This element of operand `bits`.
  load_at,   // The same, moved by an integer number of elements. See Formula::load_at for a second argument.
  position,  // The offset that a load of operand `bits` would use: an index, for an operand with no memory.

  // Integers wrap. Integer div and rem truncate, and give 0 for a divisor of 0.
  add,
  sub,
  mul,
  div,
  rem,
  fma,  // a * b + c; floats round once where the target can. If `bits` is 1, others make up for it.
  min,
  max,  // a < b ? a : b and a > b ? a : b, so b if either is NaN.
  sqrt,
  floor,
  ceil,
  round,
  trunc,  // `round` takes halves to even.
  bit_and,
  bit_or,
  bit_xor,  // On any type, floats too.
  shift_left,
  shift_right,
  shift_right_signed,  // By `bits` places.
  equal,
  not_equal,
  less,
  less_equal,  // With a NaN, only not_equal is true.
  select,
  convert,  // Floats truncate to integers; NaN and values out of range give the lowest integer.
  bitcast,
  narrow,  // Rounds or wraps to what the storage type `bits` holds, and stays in the compute type.

  reduce,  // Combines its argument over the step's reduced axes, by Reducer `bits`.
};

enum class Reducer : uint8_t {
  sum,
  product,
  max,       // NaN if any element is.
  min,       // Likewise.
  fast_max,  // May skip NaNs, for formulas in which they spread anyway.
  spread,    // The sum of squared distances from the mean.
};

struct Node {
  Op op = Op::constant;
  DType type = f32;
  std::array<int16_t, 3> args = {-1, -1, -1};  // Earlier nodes.
  uint64_t bits = 0;

  int arity() const { return (args[0] >= 0) + (args[1] >= 0) + (args[2] >= 0); }
  bool has_operand() const { return op == Op::load || op == Op::load_at || op == Op::position; }
  friend bool operator==(const Node&, const Node&) = default;
};

class Formula;

/// A node of a formula under construction.
struct Expr {
  Formula* formula = nullptr;
  int id = -1;

  const Node& node() const;
  DType type() const { return node().type; }
  bool is_constant() const { return node().op == Op::constant; }
  /// A constant's value.
  double number() const;
  /// A constant of this expression's type.
  Expr like(double value) const;
  /// A constant of this expression's type, from its bits.
  Expr like_bits(uint64_t bits) const;
};

class Formula {
 public:
  std::vector<Node> nodes;  // Arguments come before their users.
  std::vector<int> results;

  /// Adds a node, unless an equal one exists. Operations on constants are folded.
  Expr add(const Node& node);
  Expr at(int id) { return {this, id}; }
  Expr constant(DType type, double value);
  Expr integer(DType type, int64_t value);
  Expr load(int operand, DType storage);
  /// With `run`, the offset is a load from a table that rises by 0 or 1 at each step, and all `run` elements from
  /// offset 0 on may be read. `run` is 16 at least, so one vector of them holds what a vector of offsets asks for.
  Expr load_at(int operand, DType storage, Expr offset, Expr run = {});
  Expr position(int operand, DType type);

  /// Copies what `other` needs for its results, and returns those. `replace(id, node)` sees each node, with its
  /// arguments already copied, and gives what stands for it here.
  template <class Replace>
  std::vector<Expr> import(const Formula& other, Replace replace) {
    const std::vector<bool> needed = other.needed_nodes();
    std::vector<int16_t> copies(other.nodes.size(), -1);
    for (size_t id = 0; id < other.nodes.size(); ++id) {
      if (!needed[id]) continue;
      Node node = other.nodes[id];
      for (int i = 0, arity = node.arity(); i < arity; ++i) node.args[i] = copies[node.args[i]];
      copies[id] = static_cast<int16_t>(replace(static_cast<int>(id), node).id);
    }
    std::vector<Expr> copied;
    copied.reserve(other.results.size());
    for (int id : other.results) copied.push_back(at(copies[id]));
    return copied;
  }

  /// Which nodes the results depend on.
  std::vector<bool> needed_nodes() const;
  bool has(Op op) const;
  /// For each node, how many reductions, one after the other, it waits for. A reduction counts itself.
  std::vector<int> reduction_depths() const;
  /// How many nodes do arithmetic.
  int cost() const;
  /// The size in bytes of the widest type that it computes in, 4 or 8.
  int width() const;

  friend bool operator==(const Formula&, const Formula&) = default;
};

inline const Node& Expr::node() const { return formula->nodes[id]; }

/// An expression, or a number that takes the type of the expression beside it.
struct Term {
  Term(Expr expr) : expr(expr) {}
  Term(double number) : number(number) {}
  Expr beside(Expr other) const { return expr.formula ? expr : other.like(number); }

  Expr expr;
  double number = 0;
};

Expr operator+(Term a, Term b);
Expr operator-(Term a, Term b);
Expr operator*(Term a, Term b);
Expr operator/(Term a, Term b);
Expr operator%(Term a, Term b);  // Integers only.
Expr operator&(Term a, Term b);
Expr operator|(Term a, Term b);
Expr operator^(Term a, Term b);
Expr operator<(Term a, Term b);
Expr operator<=(Term a, Term b);
Expr operator>(Term a, Term b);
Expr operator>=(Term a, Term b);
Expr operator-(Expr x);
Expr operator~(Expr x);
Expr operator<<(Expr x, int places);
Expr operator>>(Expr x, int places);  // Shifts zeros in.
Expr shift_right_signed(Expr x, int places);
Expr equal(Term a, Term b);
Expr not_equal(Term a, Term b);
Expr fma(Term a, Term b, Term c);
/// For where the sum cancels, so that the product must not be rounded. It is slow on a CPU with no such instruction.
Expr exact_fma(Term a, Term b, Term c);
/// One instruction each; they give b if either is NaN.
Expr min_or_second(Term a, Term b);
Expr max_or_second(Term a, Term b);
/// These give NaN if either is.
Expr minimum(Term a, Term b);
Expr maximum(Term a, Term b);
Expr abs(Expr x);
Expr sqrt(Expr x);
Expr floor(Expr x);
Expr ceil(Expr x);
Expr round(Expr x);
Expr trunc(Expr x);
Expr is_nan(Expr x);
/// One of the choices at least is an expression.
Expr select(Expr condition, Term if_true, Term if_false);
/// To any type. The result has compute_type(type) and a value that `type` can store.
Expr convert(Expr x, DType type);
Expr bitcast(Expr x, DType type);

Expr reduce(Reducer reducer, Expr x);
/// What a reduction starts from, and how it takes in one more element. Not for `spread`.
Expr identity(Reducer reducer, Formula& formula, DType type);
Expr combine(Reducer reducer, Expr state, Expr x);

}  // namespace kiln::expr

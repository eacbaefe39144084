// Matrix products and Einstein sums.
#include <algorithm>

#include "../node.hpp"
#include "../shapes.hpp"

namespace kiln::onnx {
namespace {

Results convert_gemm(const Node& node) {
  const auto operand = [&](int input, std::string_view flag) {
    return node.flag(flag) ? transpose(node.input(input, 2)) : node.input(input, 2);
  };
  const auto scaled = [](const Value& x, double factor) { return factor == 1 ? x : x * factor; };
  const Value y = scaled(matmul(operand(0, "transA"), operand(1, "transB")), node.number("alpha", 1));
  const double beta = node.number("beta", 1);
  return node.optional(2) && beta != 0 ? y + scaled(node[2], beta) : y;
}

/// An operand of an Einstein sum, with one letter for each axis.
struct Term {
  Value value;
  std::string letters;
};

/// The axes that an ellipsis covers take the last of these as their letters. All sort before the equation's own.
constexpr std::string_view ellipsis_letters = "0123456789:;";
static_assert(ellipsis_letters.size() == max_rank);

bool has(std::string_view letters, char letter) { return letters.find(letter) != std::string_view::npos; }

/// Those of `letters` that are, or are not, among `others`.
std::string among(std::string letters, std::string_view others, bool wanted = true) {
  std::erase_if(letters, [&](char letter) { return has(others, letter) != wanted; });
  return letters;
}

std::string expand_ellipsis(std::string letters, int64_t count) {
  const size_t at = letters.find("...");
  if (at != std::string::npos && count >= 0) letters.replace(at, 3, ellipsis_letters.substr(max_rank - count));
  return letters;
}

Value arrange(const Term& term, std::string_view letters) {
  Dims order;
  for (const char letter : letters) order.push_back(static_cast<int64_t>(term.letters.find(letter)));
  return transpose(term.value, order);
}

/// Takes the diagonal of each repeated letter, and sums over the letters that are not needed.
Term simplify(Term term, std::string_view needed) {
  for (int axis = static_cast<int>(term.letters.size()) - 1; axis >= 0; --axis) {
    const int first = static_cast<int>(term.letters.find(term.letters[axis]));
    if (first != axis)
      term.value = where(equal(positions(term.value, first), positions(term.value, axis)), term.value, 0);
    else if (has(needed, term.letters[axis]))
      continue;
    term.value = reduce_sum(term.value, {axis});
    term.letters.erase(axis, 1);
  }
  return term;
}

Term contract(Term a, Term b, const std::string& needed) {
  a = simplify(a, needed + b.letters);
  b = simplify(b, needed + a.letters);
  const std::string shared = among(a.letters, b.letters);
  const std::string batch = among(shared, needed);
  const std::string inner = among(shared, needed, false);
  const std::string rows = among(a.letters, shared, false);
  const std::string columns = among(b.letters, shared, false);
  const auto sizes = [](const Term& term, std::string_view letters) {
    std::vector<Value> list;
    for (const char letter : letters) list.push_back(size_at(term.value, static_cast<int>(term.letters.find(letter))));
    return list;
  };
  const auto matrices = [&](const Term& term, const std::string& first, const std::string& second) {
    std::vector<Value> shape = sizes(term, batch);
    for (const std::string& group : {first, second}) shape.push_back(product(term.value.graph(), sizes(term, group)));
    return reshape_to(arrange(term, batch + first + second), shape);
  };
  const Value left = matrices(a, rows, inner);
  const Value right = matrices(b, inner, columns);
  const Value result = inner.empty() ? left * right : matmul(left, right);
  std::vector<Value> shape = sizes_of(result);
  shape.resize(batch.size());
  for (const auto& part : {sizes(a, rows), sizes(b, columns)}) shape.insert(shape.end(), part.begin(), part.end());
  return {reshape_to(result, shape), batch + rows + columns};
}

Results convert_einsum(const Node& node) {
  const std::string equation = among(node.text("equation"), " ", false);
  const size_t arrow = equation.find("->");
  const auto require = [&](bool condition) {
    if (!condition) invalid("equation {:?} is malformed, or does not fit the inputs", equation);
  };
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  require(std::ranges::all_of(equation, [&](char c) { return is_letter(c) || has(".,->", c); }));

  std::vector<Term> terms;
  std::string all;
  std::string rest = equation.substr(0, arrow) + ",";
  for (const Value& input : node.inputs()) {
    const size_t comma = rest.find(',');
    require(comma <= max_rank + 3);  // Also fails if there is none.
    const int64_t covered = std::min<int64_t>(input.rank() + 3 - static_cast<int64_t>(comma), max_rank);
    terms.push_back({input, expand_ellipsis(rest.substr(0, comma), covered)});
    require(std::ssize(terms.back().letters) == input.rank() && among(terms.back().letters, ".->").empty());
    all += terms.back().letters;
    rest.erase(0, comma + 1);
  }
  require(rest.empty());

  std::string output = among(std::string(ellipsis_letters), all);
  if (arrow != std::string::npos) {
    output = expand_ellipsis(equation.substr(arrow + 2), std::ssize(output));
  } else {
    for (char letter = 'A'; letter <= 'z'; ++letter)
      if (std::ranges::count(all, letter) == 1) output += letter;
  }
  for (const char letter : output) require(has(all, letter) && std::ranges::count(output, letter) == 1);

  Term result = terms[0];
  all.erase(0, result.letters.size());
  for (const Term& term : std::span(terms).subspan(1)) {
    all.erase(0, term.letters.size());
    result = contract(result, term, output + all);
  }
  return arrange(simplify(result, output), output);
}

}  // namespace

Converters product_converters() {
  return {
      {"Einsum", convert_einsum},
      {"Gemm", convert_gemm},
      {"MatMul", [](const Node& node) -> Results { return matmul(node[0], node[1]); }},
  };
}

}  // namespace kiln::onnx

#include "gpu/source/printer.hpp"

#include <cmath>
#include <numeric>
#include <utility>

#include "expr/scalar.hpp"

namespace kiln::gpu {
namespace {

using expr::Node;
using expr::Op;

std::string_view unsigned_name(DType type) { return size_of(type) == 8 ? "ulong" : "uint"; }

Code to_bits(DType type, const Code& value) {
  return text(is_float(type) ? "as_{}({})" : "({}){}", unsigned_name(type), value);
}

Code from_bits(DType type, const Code& bits) {
  return text(is_float(type) ? "as_{}({})" : "({})({})", type_name(type), bits);
}

std::string_view symbol_of(Op op) {
  switch (op) {
    case Op::add: return "+";
    case Op::sub: return "-";
    case Op::mul: return "*";
    case Op::bit_and: return "&";
    case Op::bit_or: return "|";
    case Op::bit_xor: return "^";
    case Op::shift_left: return "<<";
    case Op::shift_right: return ">>";
    case Op::equal: return "==";
    case Op::not_equal: return "!=";
    case Op::min:
    case Op::less: return "<";
    case Op::max: return ">";
    case Op::less_equal: return "<=";
    case Op::sqrt: return "sqrt";
    case Op::floor: return "floor";
    case Op::ceil: return "ceil";
    case Op::round: return "rint";
    case Op::trunc: return "trunc";
    default: unsupported("operation {} has no form on a GPU", static_cast<int>(op));
  }
}

Code converted(DType from, DType to, const Code& x) {
  if (!is_float(from) || is_float(to)) return text("({}){}", type_name(to), x);
  const int bits = 8 * size_of(to) - 1;
  return text("fabs({0}) < {1} ? ({2}){0} : {3}", x, literal(from, expr::bits_of(from, std::ldexp(1, bits))),
              type_name(to), literal(to, uint64_t{1} << bits));
}

Code narrowed(DType storage, const Code& x) {
  if (storage == f16) return text("from_f16(to_f16({}))", x);
  if (storage == bf16) return text("as_float(to_bf16({}) << 16)", x);
  const int bits = 8 * size_of(storage);
  if (storage == s8 || storage == s16) return text("(int)((uint){0} << {1}) >> {1}", x, 32 - bits);
  return text("{} & {}", x, (1 << bits) - 1);
}

/// expr::normal_cdf, or its form by tanh, as a power of two: the lower tail is 2^p(|x|), within 3.6e-7.
Code quick_distribution(Writer& w, const Code& x, bool by_tanh) {
  static const std::vector<float> fits[] = {
      {-0.000515707128F, 0.00737501215F, -0.0525265113F, -0.45927453F, -1.15108812F, -1},
      {-2.11794195e-05F, 0.00036980107F, -0.00207181997F, 0.0028187281F, 0.00511172088F, -0.0502907448F, -0.45947513F,
       -1.15108669F, -1}};
  Code power;
  for (const float term : fits[by_tanh]) {
    const Code number = literal(f32, expr::bits_of(f32, term));
    power = power.empty() ? number : text("fma({}, fabs({}), {})", power, x, number);
  }
  return w.let("float", "fabs(({} > 0 ? 1.0f : 0.0f) - power_of_two({}))", x, power);
}

}  // namespace

Place lane_of(Place place, int at) {
  place.back().at = at;
  return place;
}

Code offset_of(Writer& writer, const Dims& extents, const Operand& operand, const Place& place) {
  Code total = "0";
  for (const Coordinate& part : place)
    total = writer.sum(total,
                       writer.offset(part.first, permuted(extents, part.axes), permuted(operand.strides, part.axes)));
  for (const Coordinate& part : place)
    if (const int64_t stride = part.at ? operand.strides[part.axes.back()] : 0)
      total = writer.sum(total, stride == 1 ? std::to_string(part.at) : writer.product(writer.size(stride), part.at));
  return total;
}

Printer::Printer(Writer& writer, const expr::Formula& formula, Dims extents, std::vector<Operand> inputs, bool is_rough)
    : writer_(writer),
      formula_(formula),
      extents_(extents),
      inputs_(std::move(inputs)),
      may_be_rough_(formula.nodes.size(), is_rough) {
  for (int id = static_cast<int>(formula.nodes.size()) - 1; id >= 0; --id) {
    const Node& node = formula.nodes[id];
    const bool is_smooth = node.op == Op::add || node.op == Op::mul || node.op == Op::fma || node.op == Op::min ||
                           node.op == Op::max || node.op == Op::narrow;
    for (int i = 0; i < node.arity() && !(is_smooth && may_be_rough_[id]); ++i) may_be_rough_[node.args[i]] = false;
  }
}

Code Printer::value(int node, const Place& place, const Given& given) {
  Codes values(formula_.nodes.size());
  for (const auto& [id, code] : given) values[id] = code;
  return print(node, place, values);
}

Printer::Given Printer::given(const Code& value, int64_t operand) const {
  Given given;
  for (int id = 0; id < std::ssize(formula_.nodes); ++id)
    if (formula_.nodes[id].op == Op::load && std::cmp_equal(formula_.nodes[id].bits, operand)) given[id] = value;
  return given;
}

Code Printer::load(const Operand& operand, const Place& place) {
  const auto [packet, which] = packet_at(operand, place);
  return packet.element(writer_, which);
}

void Printer::fetch(const Operand& operand, const Place& place) {
  for (int lane = 0; lane < place.back().run; ++lane) packet_at(operand, lane_of(place, lane));
}

std::pair<Packet, int> Printer::packet_at(const Operand& operand, const Place& place) {
  Place start = place;
  int width = 1, which = 0;
  for (Coordinate& part : start) {
    if (part.run == 1 || width > 1) continue;
    width = operand.width(static_cast<int>(part.axes.back()), part.run);
    which = part.at % width;
    part.at -= which;
  }
  return {gpu::load(writer_, operand, offset_of(writer_, extents_, operand, start), width), which};
}

void Printer::store(const Operand& operand, const Place& place, std::span<const Code> values) {
  const Coordinate& lanes = place.back();
  const int axis = lanes.run > 1 ? static_cast<int>(lanes.axes.back()) : -1;
  const int width = axis < 0 ? 1 : operand.width(axis, lanes.run),
            count = axis >= 0 && operand.strides[axis] ? lanes.run : 1;
  for (int at = 0; at < count; at += width)
    gpu::store(writer_, operand, offset_of(writer_, extents_, operand, lane_of(place, at)), values.subspan(at, width));
}

Code Printer::print(int id, const Place& place, Codes& values) {
  if (!values[id].empty()) return values[id];
  const Node& node = formula_.nodes[id];
  if (node.op == Op::constant) return values[id] = literal(node.type, node.bits);
  if (node.op == Op::min && node.bits && may_be_rough_[id] && writer_.device.is_cuda()) {
    const Node& line = formula_.nodes[formula_.nodes[node.args[1]].args[1]];
    return values[id] = quick_distribution(writer_, print(line.args[0], place, values), node.bits == 2);
  }
  Code arguments[3];
  for (int i = 0; i < node.arity(); ++i) arguments[i] = print(node.args[i], place, values);
  if (!node.has_operand())
    return values[id] =
               writer_.let(type_name(node.type), "{}", operation(id, arguments[0], arguments[1], arguments[2]));

  const Operand& operand = inputs_[node.bits];
  if (node.op == Op::load) return values[id] = load(operand, place);
  const Code offset = offset_of(writer_, extents_, operand, place);
  if (node.op == Op::load_at)
    return values[id] = gpu::load(writer_, operand, text("({} + {})", offset, arguments[0]), 1).element(writer_, 0);
  return values[id] = writer_.let(type_name(node.type), "({})({} + {})", type_name(node.type),
                                  writer_.position(operand.number), offset);
}

Code Printer::operation(int id, const Code& a, const Code& b, const Code& c) {
  const Node& node = formula_.nodes[id];
  const Node& first = formula_.nodes[node.args[0]];
  const DType type = node.type;
  // Integers wrap, which C promises only for unsigned ones.
  const auto on_bits = [&](const Code& second) {
    return from_bits(type, text("{} {} {}", to_bits(type, a), symbol_of(node.op), second));
  };
  switch (node.op) {
    case Op::add:
    case Op::sub:
    case Op::mul: return is_float(type) ? text("{} {} {}", a, symbol_of(node.op), b) : on_bits(to_bits(type, b));
    case Op::div:
      if (is_integer(type))
        return text("{1} == 0 ? 0 : {1} == -1 ? {2} : {0} / {1}", a, b, from_bits(type, "0 - " + to_bits(type, a)));
      // Math functions mark a divisor that is far from 0 and infinity.
      if (type == f32 && may_be_rough_[id] && node.bits == 1) return text("{} * quick_reciprocal({})", a, b);
      // A plain quotient of two tensors is still rounded correctly.
      return text(type == f32 && may_be_rough_[id] && formula_.nodes[node.args[1]].op >= Op::add
                      ? "quick_divide({}, {})"
                      : "{} / {}",
                  a, b);
    case Op::rem: return text("{1} == 0 || {1} == -1 ? 0 : {0} % {1}", a, b);
    case Op::fma:
      return is_float(type)
                 ? text("fma({}, {}, {})", a, b, c)
                 : from_bits(type, text("{} * {} + {}", to_bits(type, a), to_bits(type, b), to_bits(type, c)));
    case Op::min:
    case Op::max:
      // Against a number that is one instruction, which only differs in the sign of a zero.
      if (type == f32 && first.op == Op::constant &&
          (std::abs(expr::number_of(f32, first.bits)) > 0 || (first.bits == 0 && may_be_rough_[id])))
        return text("{}_or_nan({}, {})", node.op == Op::min ? "min" : "max", a, b);
      return text("{0} {2} {1} ? {0} : {1}", a, b, symbol_of(node.op));
    case Op::bit_and:
    case Op::bit_or:
    case Op::bit_xor: return type == boolean ? text("{} {} {}", a, symbol_of(node.op), b) : on_bits(to_bits(type, b));
    case Op::shift_left:
    case Op::shift_right: return on_bits(std::to_string(node.bits));
    case Op::shift_right_signed: return text("{} >> {}", a, node.bits);
    case Op::select: return text("{} ? {} : {}", a, b, c);
    case Op::convert: return converted(first.type, type, a);
    case Op::bitcast: return from_bits(type, to_bits(first.type, a));
    case Op::narrow: return narrowed(static_cast<DType>(node.bits), a);
    default: return text(node.arity() == 2 ? "{1} {0} {2}" : "{0}({1})", symbol_of(node.op), a, b);
  }
}

bool has_rough_outputs(const ops::Step& step) {
  return std::ranges::all_of(step.outputs, [](const ops::Access& x) { return x.dtype == f16 || x.dtype == bf16; });
}

int stored_result(const ops::Step& step, size_t output) {
  const int id = step.formula.results[output];
  const Node& node = step.formula.nodes[id];
  return node.op == Op::narrow && static_cast<DType>(node.bits) == step.outputs[output].dtype ? node.args[0] : id;
}

void add_runs(Writer& w, std::vector<Results>& results, const Dims& extents, const std::array<Dims, 3>& axes,
              const Code& which, const Code& row, const Code& column, std::span<const Code> sums) {
  const int64_t rows = element_count(permuted(extents, axes[1])), columns = extents[axes[2][0]];
  const auto run = static_cast<int>(std::gcd(std::ssize(sums), columns));
  for (int first = 0; first < std::ssize(sums); first += run) {
    const Code here = w.sum(column, first);
    results.push_back({{{axes[0], which}, {axes[1], w.or_zero(row, rows)}, {axes[2], w.or_zero(here, columns), run}},
                       w.both(w.is_below(row, w.size(rows)), w.is_below(here, w.size(columns))),
                       {sums.begin() + first, sums.begin() + first + run}});
  }
}

void write_part(Writer& writer, const ops::Step& step, const Operand& array, const Code& start,
                std::span<const Results> runs) {
  for (const Results& run : runs) {
    const Writer::Scope inside = writer.when(run.valid);
    const Code offset = writer.sum(start, offset_of(writer, step.extents, array, run.place));
    const size_t width = std::min<size_t>(run.sums.size(), widest_access / size_of(array.dtype));
    for (size_t at = 0; at < run.sums.size(); at += width)
      store(writer, array, writer.sum(offset, static_cast<int64_t>(at)), std::span(run.sums).subspan(at, width));
  }
}

void write_epilogue(Writer& writer, const ops::Step& step, const Operands& operands, std::span<const Results> runs) {
  Printer printer(writer, step.formula, step.extents, operands.inputs, has_rough_outputs(step));
  std::vector<Codes> values;
  for (const Results& run : runs) {
    Codes sums;
    for (const Code& sum : run.sums) sums.push_back(writer.variable(type_name(step.sum_type()), sum));
    for (size_t output = 0; output < operands.outputs.size(); ++output) {
      const int result = stored_result(step, output);
      values.emplace_back();
      for (int lane = 0; lane < std::ssize(sums); ++lane)
        values.back().push_back(printer.value(result, lane_of(run.place, lane), printer.given(sums[lane])));
    }
  }
  auto next = values.begin();
  for (const Results& run : runs) {
    const Writer::Scope inside = writer.when(run.valid);
    for (const Operand& output : operands.outputs) printer.store(output, run.place, *next++);
  }
}

}  // namespace kiln::gpu

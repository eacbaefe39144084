#include "gpu/source/writer.hpp"

#include <bit>
#include <cmath>

#include "expr/scalar.hpp"
#include "gpu/source/dialect.hpp"

namespace kiln::gpu {
namespace {

using Kind = Parameter::Kind;

/// With `min` and `max`, a literal beside a wide index would be ambiguous.
constexpr std::string_view index_functions = R"(FUNCTION Index lesser(Index a, Index b) { return min(a, b); }
FUNCTION Index greater(Index a, Index b) { return max(a, b); }
)";

bool needs_wide_index(const ops::Step& step) {
  constexpr int64_t most = INT32_MAX - (1 << 26);  // Tiles overhang a tensor.
  const auto is_far = [](const Dims& shape, const Dims& strides) {
    return element_count(shape) > most || reach_of(shape, strides).size() > most;
  };
  bool wide = false;
  for (const ops::Source& source : step.sources) wide |= is_far(source.shape, source.strides);
  for (const ops::Access& input : step.inputs) wide |= is_far(step.extents, input.strides);
  for (size_t i = 0; i < step.outputs.size(); ++i) wide |= is_far(step.output_shape(i), step.outputs[i].strides);
  if (const ops::Geometry* geometry = step.geometry())
    for (int axis = 0; axis < geometry->kernel.size(); ++axis)
      wide |= std::abs(geometry->pad_before[axis]) > most ||
              geometry->source_index(axis, step.extents[axis + 2] + 16, geometry->kernel[axis]) > most;
  return wide;
}

}  // namespace

std::string_view type_name(DType type) {
  switch (expr::compute_type(type)) {
    case f32: return "float";
    case f64: return "double";
    case s32: return "int";
    case s64: return "long";
    default: return "bool";
  }
}

Code literal(DType type, uint64_t bits) {
  if (type == boolean) return bits ? "true" : "false";
  if (!is_float(type)) {
    const int64_t value = expr::integer_of(type, bits);
    if (value < 0) return text("(({})0x{:x}{})", type_name(type), bits, type == s64 ? "UL" : "U");
    return text("{}{}", value, type == s64 ? "L" : "");
  }
  const double value = expr::number_of(type, bits);
  if (bits != 0 && !(type == f32 ? std::isnormal(static_cast<float>(value)) : std::isnormal(value)))
    return type == f32 ? text("as_float(0x{:x}U)", bits) : text("as_double(0x{:x}UL)", bits);
  Code digits = type == f32 ? text("{}", static_cast<float>(value)) : text("{}", value);
  if (digits.find_first_of(".e") == Code::npos) digits += ".0";
  return text(value < 0 ? "({}{})" : "{}{}", digits, type == f32 ? "f" : "");
}

Writer::Writer(const Driver& driver, const ops::Step& step, std::string name, int threads)
    : device(driver.capabilities),
      threads(threads),
      driver_(driver),
      name_("kiln_" + std::move(name)),
      is_wide_(needs_wide_index(step)) {}

void Writer::add_line(const std::string& statement) { body_.append(2 * scopes_.size(), ' ').append(statement) += '\n'; }

void Writer::open(const std::string& head) {
  add_line(head.empty() ? "{" : head + " {");
  scopes_.emplace_back();
}

void Writer::close() {
  scopes_.pop_back();
  add_line("}");
}

Writer::Scope Writer::unrolled(std::string_view counter, int64_t count) {
  line("#pragma unroll");
  return block("for (int {0} = 0; {0} < {1}; ++{0})", counter, count);
}

Writer::Scope Writer::when(const Code& condition) { return block(condition.empty() ? "" : "if ({})", condition); }

void Writer::define(std::string_view functions) {
  if (definitions_.find(functions) == std::string::npos) definitions_ += functions;
}

Code Writer::named(std::string_view type, Code value) {
  for (const auto& scope : scopes_)
    if (const auto found = scope.find(value); found != scope.end()) return found->second;
  const Code name = "v" + std::to_string(next_name_++);
  line("const {} {} = {};", type, name, value);
  return scopes_.back()[std::move(value)] = name;
}

Code Writer::variable(std::string_view type, const Code& value) {
  Code name = "m" + std::to_string(next_name_++);
  line("{} {} = {};", type, name, value);
  return name;
}

Code Writer::array(std::string_view type, int64_t count, const Code& value) {
  Code name = "r" + std::to_string(next_name_++);
  line("{} {}[{}];", type, name, count);
  const Scope each = unrolled("each", count);
  line("{}[each] = {};", name, value);
  return name;
}

Code Writer::local_array(std::string_view type, int64_t count, std::string name) {
  if (name.empty()) name = "shared" + std::to_string(next_name_++);
  auto& [kept_type, most] = local_arrays_[name];
  kept_type = type;
  most = std::max(most, count);
  return name;
}

Code Writer::parameter(const Code& name, std::string declaration, Parameter parameter) {
  if (std::ranges::find(parameter_names_, name) != parameter_names_.end()) return name;
  declarations_ += (declarations_.empty() ? "" : ",\n    ") + std::move(declaration);
  parameter_names_.push_back(name);
  launch_.parameters.push_back(parameter);
  return name;
}

Code Writer::size(int64_t value) {
  if (value == 0 || value == 1) return std::to_string(value);
  const Code& name = sizes_.try_emplace(value, text("n{}", sizes_.size())).first->second;
  return parameter(name, "Index " + name, {is_wide_ ? Kind::int64 : Kind::int32, 0, value});
}

Code Writer::wide_size(int64_t value) {
  const Code name = text("wide{}", launch_.parameters.size());
  return parameter(name, "long " + name, {Kind::int64, 0, value});
}

Code Writer::pointer(int operand) {
  const Code name = text("p{}", operand);
  if (device.is_cuda()) return parameter(name, "char* " + name, {Kind::memory, operand});
  if (std::ranges::find(parameter_names_, name) == parameter_names_.end())
    setup_ += text("  GLOBAL char* const {0} = {0}_buffer + {0}_start;\n", name);
  return parameter(name, text("GLOBAL char* {0}_buffer, long {0}_start", name), {Kind::memory, operand});
}

Code Writer::image(int operand) {
  const Code name = text("image{}", operand);
  return parameter(name, "__read_only image1d_buffer_t " + name, {Kind::image, operand});
}

Code Writer::position(int operand) {
  const Code name = text("start{}", operand);
  return parameter(name, "long " + name, {Kind::position, operand});
}

Code Writer::tensor_map(int operand, TensorMap map) {
  define("struct __align__(64) TensorMap { ulong words[16]; };\n");
  const int64_t number = std::ssize(launch_.tensor_maps);
  const Code name = text("map{}", operand);
  if (std::ranges::find(parameter_names_, name) == parameter_names_.end()) {
    launch_.tensor_maps.push_back(map);
    setup_ += text(R"(  if (THREAD == 0) asm volatile("prefetch.tensormap [%0];" :: "l"(&{}));)"
                   "\n",
                   name);
  }
  return parameter(name, "const __grid_constant__ TensorMap " + name, {Kind::tensor_map, operand, number});
}

Code Writer::sum(const Code& a, const Code& b) { return a == "0" ? b : b == "0" ? a : index("{} + {}", a, b); }

Code Writer::product(const Code& a, const Code& b) {
  return a == "0" || b == "1" ? a : b == "0" || a == "1" ? b : index("{} * {}", a, b);
}

Code Writer::both(const Code& a, const Code& b) {
  return a.empty() || a == b ? b : b.empty() ? a : let("bool", "{} && {}", a, b);
}

Code Writer::is_below(const Code& number, const Code& end) {
  return let("bool", "({0}){1} < ({0}){2}", is_wide_ ? "ulong" : "uint", number, end);
}

Code Writer::or_zero(const Code& number, int64_t end) {
  return index("{} ? {} : 0", is_below(number, size(end)), number);
}

std::pair<Code, Code> Writer::divide(const Code& number, int64_t divisor) {
  if (divisor == 1 || number == "0") return {number, "0"};
  const Code count = size(divisor);
  Code quotient;
  if (is_wide_) {
    quotient = index("{} / {}", number, count);
  } else {
    // Granlund and Montgomery's division by multiplying. The sum can't overflow, as the index has 31 bits.
    const int shift = std::bit_width(static_cast<uint64_t>(divisor - 1));
    const int64_t factor = (((int64_t{1} << shift) - divisor) << 32) / divisor + 1;
    quotient = index("(mul_hi((uint){0}, {1}) + (uint){0}) >> {2}", number,
                     parameter(count + "_factor", text("uint {}_factor", count), {Kind::int32, 0, factor}),
                     parameter(count + "_shift", text("int {}_shift", count), {Kind::int32, 0, shift}));
  }
  return {quotient, index("{} - {} * {}", number, quotient, count)};
}

Codes Writer::unravel(Code position, const Dims& extents) {
  Codes indices(extents.size(), "0");
  int outermost = 0;
  while (outermost < extents.size() && extents[outermost] == 1) ++outermost;
  for (int axis = extents.size() - 1; axis > outermost; --axis)
    std::tie(position, indices[axis]) = divide(position, extents[axis]);
  if (outermost < extents.size()) indices[outermost] = position;
  return indices;
}

Code Writer::offset(const Code& position, const Dims& extents, const Dims& strides) {
  Dims sizes, steps;
  for (int axis = 0; axis < extents.size(); ++axis) {
    if (extents[axis] == 1) continue;
    if (sizes.empty() || steps.back() != strides[axis] * extents[axis]) sizes.push_back(1), steps.push_back(0);
    sizes.back() *= extents[axis];
    steps.back() = strides[axis];
  }
  const Codes indices = unravel(position, sizes);
  Code total = "0";
  for (int axis = 0; axis < sizes.size(); ++axis) total = sum(total, product(indices[axis], size(steps[axis])));
  return total;
}

void Writer::begin() {
  has_begun_ = true;
  line("BEGIN();");
}

Launch Writer::finish(int64_t blocks) {
  if (blocks > INT32_MAX) unsupported("a step needs {} blocks of threads, but a GPU takes {}", blocks, INT32_MAX);
  if (!device.has_f64 && body_.find("double") != std::string::npos)
    unsupported("'{}' has no f64, which a step needs", driver_.device.name());
  std::string locals;
  for (const auto& [name, array] : local_arrays_)
    locals += text("  SHARED {} {}[{}];\n", array.first, name, array.second);
  const std::string source =
      text("{}typedef {} Index;\n{}{}\nKERNEL({}, {}) {}(\n    {}) {{\n{}{}{}{}}}\n", prelude(device),
           is_wide_ ? "long" : "int", index_functions, definitions_, threads, resident_blocks, name_, declarations_,
           locals, setup_, has_begun_ ? "" : "  BEGIN();\n", body_);
  launch_.kernel = driver_.kernel(name_, source, dynamic_bytes);
  launch_.blocks = blocks;
  launch_.threads = threads;
  launch_.cluster = cluster;
  return std::move(launch_);
}

}  // namespace kiln::gpu

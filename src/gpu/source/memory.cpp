#include "gpu/source/memory.hpp"

#include <bit>
#include <numeric>

namespace kiln::gpu {
namespace {

std::string_view type_of_bytes(int bytes) {
  constexpr std::string_view names[] = {"uchar", "ushort", "uint", "uint2", "uint4"};
  return names[std::countr_zero<unsigned>(bytes)];
}

Code from_words(const Codes& words) {
  Code list = words[0];
  for (const Code& word : std::span(words).subspan(1)) list += ", " + word;
  return words.size() == 1 ? list : text("make_uint{}({})", words.size(), list);
}

Code in_memory(Writer& writer, const Operand& operand, const Code& offset, std::string_view type) {
  return text("*(GLOBAL {}*)((GLOBAL {}*){} + {})", type,
              size_of(operand.dtype) == 8 ? "ulong" : type_of_bytes(size_of(operand.dtype)),
              writer.pointer(operand.number), offset);
}

}  // namespace

int Operand::width(int axis, int64_t run) const {
  if (strides[axis] != 1) return 1;
  int64_t count = std::gcd<int64_t>(run, alignment / size_of(dtype));
  for (int other = 0; other < strides.size() && !has_shifted_runs; ++other)
    if (other != axis) count = std::gcd(count, strides[other]);
  return static_cast<int>(count);
}

Operands::Operands(const ops::Step& step) {
  int number = 0;
  const auto next = [&](const ops::Access& access, const Dims& shape) {
    const int alignment = step.alignments[number];
    return Operand{number++, access.dtype, broadcast_strides(shape, access.strides, shape), alignment};
  };
  for (const ops::Source& source : step.sources) sources.push_back(next(source, source.shape));
  for (const ops::Access& input : step.inputs) inputs.push_back(next(input, step.extents));
  for (const ops::Access& output : step.outputs) outputs.push_back(next(output, step.output_shape(outputs.size())));
}

std::string_view Packet::type() const { return type_of_bytes(count * size_of(dtype)); }

Code Packet::element(Writer& writer, int which) const {
  const int bytes = size_of(dtype), shift = which * bytes % 4 * 8;
  const auto word = [&](int i) { return count * bytes > 4 ? text("{}.{}", name, "xyzw"[i]) : "(uint)" + name; };
  const Code bits = word(which * bytes / 4);
  const std::string_view result = type_name(dtype);
  switch (dtype) {
    case f32: return writer.let(result, "as_float({})", bits);
    case f64: return writer.let(result, "as_double((ulong){} << 32 | {})", word(2 * which + 1), bits);
    case s64: return writer.let(result, "(long)((ulong){} << 32 | {})", word(2 * which + 1), bits);
    case f16: return writer.let(result, "from_f16({} >> {})", bits, shift);
    case bf16: return writer.let(result, shift ? "as_float({} & 0xffff0000U)" : "as_float({} << 16)", bits);
    case s32: return writer.let(result, "(int){}", bits);
    case s8:
    case s16: return writer.let(result, "(int)({} << {}) >> {}", bits, 32 - 8 * bytes - shift, 32 - 8 * bytes);
    case boolean: return writer.let(result, "({} >> {} & 255) != 0", bits, shift);
    default: return writer.let(result, "{} >> {} & {}", bits, shift, (1 << 8 * bytes) - 1);
  }
}

Packet load(Writer& writer, const Operand& operand, const Code& offset, int count, const Code& valid) {
  Packet packet{{}, operand.dtype, count};
  const int bytes = count * size_of(operand.dtype);
  const Code read = operand.through_image && bytes == widest_access
                        ? text("read_imageui({}, (int)({} / {}))", writer.image(operand.number), offset, count)
                        : in_memory(writer, operand, offset, packet.type());
  const Code zeros = from_words(Codes(ceil_div(bytes, 4), "0U"));
  packet.name = writer.let(packet.type(), valid.empty() ? "{1}" : "{0} ? {1} : {2}", valid, read, zeros);
  return packet;
}

void prefetch(Writer& writer, const Operand& operand, const Code& offset, int level) {
  writer.line(R"(asm volatile("prefetch.global.L{} [%0];" :: "l"({} + (long){} * {}));)", level,
              writer.pointer(operand.number), offset, size_of(operand.dtype));
}

Packet pack(Writer& writer, DType dtype, std::span<const Code> values) {
  const int bytes = size_of(dtype), count = static_cast<int>(values.size());
  Codes words;
  for (int i = 0; i < count; i += std::max(4 / bytes, 1)) {
    const Code& value = values[i];
    if (bytes == 8) {
      const Code bits = writer.let("ulong", dtype == f64 ? "as_ulong({})" : "(ulong){}", value);
      words.insert(words.end(), {"(uint)" + bits, text("(uint)({} >> 32)", bits)});
    } else if (bytes == 4) {
      words.push_back(text(dtype == f32 ? "as_uint({})" : "(uint){}", value));
    } else if (is_float(dtype)) {
      words.push_back(count == 1 ? text("to_{}({})", dtype, value)
                                 : text("to_{}_pair({}, {})", dtype, value, values[i + 1]));
    } else {
      Code word;
      for (int j = 0; j < std::min(count, 4 / bytes); ++j)
        word += text("{}((uint){} & {}) << {}", j ? " | " : "", values[i + j], (1 << 8 * bytes) - 1, 8 * bytes * j);
      words.push_back(word);
    }
  }
  Packet packet{{}, dtype, count};
  packet.name = writer.variable(packet.type(), from_words(words));
  return packet;
}

void store(Writer& writer, const Operand& operand, const Code& offset, std::span<const Code> values) {
  const Packet packet = pack(writer, operand.dtype, values);
  writer.line("{} = {};", in_memory(writer, operand, offset, packet.type()), packet.name);
}

Packet load_local(Writer& writer, const Code& array, DType dtype, const Code& offset, int count) {
  Packet packet{{}, dtype, count};
  packet.name = writer.variable(packet.type(), text("*(LOCAL {}*)({} + {})", packet.type(), array, offset));
  return packet;
}

void store_local(Writer& writer, const Code& array, const Code& offset, const Packet& packet) {
  writer.line("*(LOCAL {}*)({} + {}) = {};", packet.type(), array, offset, packet.name);
}

}  // namespace kiln::gpu

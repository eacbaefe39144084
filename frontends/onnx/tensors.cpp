#include "tensors.hpp"

#include <bit>
#include <charconv>
#include <kiln/onnx.hpp>
#include <optional>

#include "errors.hpp"
#include "wire.hpp"

namespace kiln::onnx {
namespace {

static_assert(std::endian::native == std::endian::little, "ONNX stores elements little-endian");

/// A TensorProto, less the elements that it holds in a typed list.
struct Header {
  Dims shape;
  int64_t type_code = 0;
  std::optional<std::string_view> raw_data;
  bool is_external = false;
  std::map<std::string, std::string> external;
};

Header parse_header(std::string_view message) {
  Header header;
  for (auto reader = fields_of(message); reader.next();) {
    switch (reader.tag_and_type()) {
      case varint_field(1):
      case bytes_field(1): for_each_integer(reader, [&](int64_t size) { header.shape.push_back(size); }); break;
      case varint_field(2): header.type_code = reader.get_int64(); break;
      case bytes_field(3): unsupported("tensors in segments are not supported");
      case bytes_field(9): header.raw_data = get_bytes(reader); break;
      case bytes_field(13): header.external.insert(parse_entry(get_bytes(reader))); break;
      case varint_field(14): header.is_external = reader.get_int64() == 1; break;
      default: reader.skip();
    }
  }
  return header;
}

/// Visits the bytes of the elements in float_data, double_data, int64_data or int32_data, in runs. The flag says
/// whether a run lies in the message itself.
template <class Visit>
void for_each_listed(std::string_view message, DType dtype, Visit&& visit) {
  using enum protozero::pbf_wire_type;
  const bool is_fixed = dtype == f32 || dtype == f64;
  const uint32_t field = dtype == f32 ? 4 : dtype == f64 ? 10 : dtype == s64 ? 7 : 5;
  // Narrower types, the bits of 16-bit floats among them, are the low bytes of an integer.
  const auto visit_one = [&](uint64_t bits) {
    visit(std::string_view(reinterpret_cast<const char*>(&bits), size_of(dtype)), false);
  };
  for (auto reader = fields_of(message); reader.next(field);) {
    const auto wire = reader.wire_type();
    if (is_fixed && wire == length_delimited)
      visit(get_bytes(reader), true);
    else if (dtype == f32 && wire == fixed32)
      visit_one(reader.get_fixed32());
    else if (dtype == f64 && wire == fixed64)
      visit_one(reader.get_fixed64());
    else if (!is_fixed && (wire == varint || wire == length_delimited))
      for_each_integer(reader, visit_one);
    else
      reader.skip();
  }
}

uint64_t external_number(const Header& header, const std::string& key, uint64_t fallback) {
  const auto entry = header.external.find(key);
  if (entry == header.external.end()) return fallback;
  const std::string& text = entry->second;
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size())
    invalid("the {} of its external data is {:?}; expected a number of bytes", key, text);
  return number;
}

Tensor decode(std::string_view message, ModelFiles* files) {
  Header header = parse_header(message);
  const DType dtype = dtype_from_code(header.type_code);
  const bool is_packed = dtype == u4 || dtype == s4 || dtype == f4e2m1;
  const int64_t count = element_count(header.shape), needed = is_packed ? count - count / 2 : count * size_of(dtype);

  const MappedFile* file = files ? &files->model() : nullptr;
  if (header.is_external) {
    const std::string& location = header.external["location"];
    if (!files) invalid("its data is in the file {:?}: load the model from a path, not from bytes", location);
    file = &files->external(location);
    const uint64_t offset = external_number(header, "offset", 0);
    const uint64_t length = external_number(header, "length", needed);
    const uint64_t size = file->bytes().size();
    if (offset > size || length > size - offset)
      invalid("its data is {} bytes at offset {} of {:?}, which is truncated at {} bytes", length, offset, location,
              size);
    header.raw_data = file->bytes().substr(offset, length);
  }
  const auto for_each_run = [&](auto&& visit) {
    header.raw_data ? visit(*header.raw_data, true) : for_each_listed(message, dtype, visit);
  };

  // Count first, so that a small file can't ask for a large allocation.
  int64_t stored = 0;
  for_each_run([&](std::string_view run, bool) { stored += std::ssize(run); });
  if (stored != needed)
    invalid("it holds {} bytes, but {} {} takes {}", stored, name_of(dtype), to_string(header.shape), needed);

  Tensor tensor(dtype, header.shape);
  char* next = static_cast<char*>(tensor.data());
  for_each_run([&](std::string_view run, bool in_message) {
    if (file && in_message)
      file->move_out(run, next);
    else
      run.copy(next, run.size());
    next += run.size();
  });
  // Backwards, so that no byte is overwritten before both of its codes have moved out.
  auto* codes = static_cast<uint8_t*>(tensor.data());
  for (int64_t i = is_packed ? count : 0; i-- > 0;) codes[i] = codes[i / 2] >> (i % 2 * 4) & 15;
  return tensor;
}

}  // namespace

DType dtype_from_code(int64_t code) {
  static constexpr std::pair<std::string_view, std::optional<DType>> types[] = {
      {"undefined", {}},      {"float", f32},         {"uint8", u8},
      {"int8", s8},           {"uint16", u16},        {"int16", s16},
      {"int32", s32},         {"int64", s64},         {"string", {}},
      {"bool", boolean},      {"float16", f16},       {"double", f64},
      {"uint32", {}},         {"uint64", {}},         {"complex64", {}},
      {"complex128", {}},     {"bfloat16", bf16},     {"float8e4m3fn", f8e4m3},
      {"float8e4m3fnuz", {}}, {"float8e5m2", f8e5m2}, {"float8e5m2fnuz", {}},
      {"uint4", u4},          {"int4", s4},           {"float4e2m1", f4e2m1},
      {"float8e8m0", {}},     {"uint2", {}},          {"int2", {}}};
  if (code <= 0) invalid("it has no element type");
  if (code >= std::ssize(types)) unsupported("element type {} is not supported", code);
  const auto& [name, dtype] = types[code];
  if (!dtype) unsupported("element type {} is not supported", name);
  return *dtype;
}

Tensor decode_tensor(std::string_view message, ModelFiles* files) {
  try {
    return within(fmt::format("tensor {:?}", find_bytes(message, 8)), [&] { return decode(message, files); });
  } catch (const protozero::exception& error) {
    invalid("a tensor is truncated, damaged or not a TensorProto ({})", error.what());
  }
}

Tensor parse_tensor(std::span<const std::byte> bytes) {
  return decode_tensor({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, nullptr);
}

}  // namespace kiln::onnx

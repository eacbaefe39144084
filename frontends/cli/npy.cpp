#include "npy.hpp"

#include <algorithm>

#include "tensors.hpp"
#include "text.hpp"

namespace kiln::cli {
namespace {

constexpr std::string_view magic = "\x93NUMPY";

/// In the order of DType. NumPy saves ml_dtypes' bfloat16 as two opaque bytes.
constexpr std::string_view type_codes[] = {"f4", "f8", "f2", "V2", "i1", "u1", "i2", "u2", "i4", "i8", "b1"};

/// The header is a Python dictionary. This finds the text from a key's value to the end.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  if (colon == std::string_view::npos) fail("its header has no {}", key);
  return trim(header.substr(colon + 1));
}

Dims shape_in(std::string_view header) {
  const std::string_view tuple = value_of(header, "shape");
  const size_t end = tuple.find(')');
  if (!tuple.starts_with('(') || end == std::string_view::npos) fail("its header's shape is not a tuple");
  Dims shape;
  for (std::string_view size : split(tuple.substr(1, end - 1), ",")) {
    size = trim(size);
    if (size.ends_with('L')) size.remove_suffix(1);  // Python 2's long integers.
    if (!size.empty()) shape.push_back(parse_size(size));
  }
  return shape;
}

/// Takes the header off the front of `bytes`.
std::string_view take_header(std::string_view& bytes) {
  const auto take = [&](size_t count) {
    if (bytes.size() < count) fail("it is truncated inside its header");
    const std::string_view taken = bytes.substr(0, count);
    bytes.remove_prefix(count);
    return taken;
  };
  if (bytes.starts_with("PK")) fail("it is an .npz archive; save each array with numpy.save");
  if (!bytes.starts_with(magic)) fail("it is not a .npy file, and its name does not end in .pb");
  const int version = static_cast<uint8_t>(take(magic.size() + 2)[magic.size()]);
  if (version < 1 || version > 3) fail("it has version {} of the .npy format; expected 1 to 3", version);
  uint32_t length = 0;
  take(version == 1 ? 2 : 4).copy(reinterpret_cast<char*>(&length), sizeof length);
  return take(length);
}

}  // namespace

Tensor parse_npy(std::string_view bytes) {
  const std::string_view header = take_header(bytes);
  const std::vector<std::string_view> quoted = split(value_of(header, "descr"), "'\"");
  if (quoted.size() < 3 || !quoted[0].empty() || quoted[1].empty()) fail("its elements are records, not numbers");
  const std::string_view code = quoted[1];
  // ml_dtypes' codes are saved as one opaque byte, which tells nothing of their type.
  const auto* found =
      std::ranges::find(type_codes, code.ends_with("V1") || code.ends_with("f1") ? "u1" : code.substr(1));
  if (found == std::end(type_codes)) fail("its element type, {:?}, is not one of Kiln's", code);
  const auto dtype = static_cast<DType>(found - type_codes);
  const Dims shape = shape_in(header);
  const int64_t count = element_count(shape);
  const int width = size_of(dtype);
  if (std::ssize(bytes) / width < count)
    fail("it is truncated: {} has {} elements, but it holds {}", describe(dtype, shape), count, bytes.size() / width);

  Tensor tensor(dtype, shape);
  char* data = static_cast<char*>(tensor.data());
  bytes.copy(data, count * width);
  if (code[0] == '>')
    for (int64_t i = 0; i < count; ++i) std::reverse(data + i * width, data + (i + 1) * width);
  if (!value_of(header, "fortran_order").starts_with("True")) return tensor;
  View columns = tensor;
  columns.strides = row_major_strides(Dims(std::reverse_iterator(shape.end()), std::reverse_iterator(shape.begin())));
  std::ranges::reverse(columns.strides);
  return Tensor::copy_of(columns);
}

void write_npy(const std::filesystem::path& path, const View& elements) {
  const Tensor tensor = elements.dtype == bf16 ? convert(elements, f32) : Tensor::copy_of(elements);
  const int width = size_of(tensor.dtype());
  std::string sizes;
  for (const int64_t size : tensor.shape()) sizes += fmt::format("{}, ", size);
  std::string header =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}), }}", width == 1 ? '|' : '<',
                  type_codes[static_cast<int>(is_code(tensor.dtype()) ? u8 : tensor.dtype())], sizes);
  // Spaces and a line end bring the data to a multiple of 64 bytes.
  const size_t unpadded = magic.size() + 4 + header.size() + 1;
  header += std::string(-unpadded % 64, ' ') + "\n";
  const char version_and_length[] = {1, 0, static_cast<char>(header.size()), static_cast<char>(header.size() >> 8)};
  write_file(path, {magic,
                    {version_and_length, 4},
                    header,
                    {static_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.size() * width)}});
}

}  // namespace kiln::cli

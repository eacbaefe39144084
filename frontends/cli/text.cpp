#include "text.hpp"

#include <cctype>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <fstream>
#include <system_error>

namespace kiln::cli {

std::string printable(std::string_view text) {
  const std::string quoted = fmt::format("{:?}", text);
  return quoted.substr(1, quoted.size() - 2);
}

std::string describe(DType dtype, const Dims& shape) { return fmt::format("{} {}", name_of(dtype), to_string(shape)); }

std::string duration(double seconds) {
  if (seconds >= 1) return fmt::format("{:.2f} s", seconds);
  if (seconds >= 1e-3) return fmt::format("{:.2f} ms", seconds * 1e3);
  return fmt::format("{:.2f} us", seconds * 1e6);
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  for (size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    end = text.find_first_of(separators);
    parts.push_back(text.substr(0, end));
  }
  return parts;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view space = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
  return text.substr(0, text.find_last_not_of(space) + 1);
}

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

int64_t parse_size(std::string_view text) {
  int64_t size = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), size);
  if (error != std::errc() || end != text.data() + text.size() || size < 0)
    fail("{:?} is not a size; expected a whole number below 2^63", text);
  return size;
}

double parse_number(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(number))
    fail("{:?} is not a number", text);
  return number;
}

Dims parse_shape(std::string_view text) {
  Dims shape;
  if (text.empty()) return shape;
  for (const std::string_view size : split(text, "x,")) shape.push_back(parse_size(trim(size)));
  return shape;
}

std::string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  for (char buffer[1 << 16]; file; bytes.append(buffer, file.gcount())) file.read(buffer, sizeof buffer);
  if (!file.eof()) fail("cannot read {:?}: {}", path.string(), std::generic_category().message(errno));
  return bytes;
}

std::vector<std::string> read_lines(const std::filesystem::path& path) {
  const std::string bytes = read_file(path);
  const size_t is_big_endian = bytes.starts_with("\xFE\xFF"), is_wide = is_big_endian || bytes.starts_with("\xFF\xFE");
  std::vector<std::string> lines(1);
  char before = 0;
  for (size_t i = is_wide                             ? 2
                  : bytes.starts_with("\xEF\xBB\xBF") ? 3
                                                      : 0;
       i + is_wide < bytes.size(); i += 1 + is_wide) {
    const char letter = is_wide && bytes[i + 1 - is_big_endian] ? '?' : bytes[i + is_big_endian];
    if (letter != '\r' && letter != '\n')
      lines.back() += letter;
    else if (letter == '\r' || before != '\r')
      lines.emplace_back();
    before = letter;
  }
  return lines;
}

void write_file(const std::filesystem::path& path, std::initializer_list<std::string_view> parts) {
  std::ofstream file(path, std::ios::binary);
  for (const std::string_view part : parts) file << part;
  file.close();
  if (!file) fail("cannot write {:?}: {}", path.string(), std::generic_category().message(errno));
}

}  // namespace kiln::cli

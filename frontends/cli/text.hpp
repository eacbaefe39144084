// Messages, and the small pieces of text that the command reads and writes.
#pragma once

#include <fmt/core.h>

#include <filesystem>
#include <kiln/tensor.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::cli {

template <class... Args>
[[noreturn]] void fail(std::string_view format, const Args&... args) {
  throw Error(Error::Kind::invalid, fmt::vformat(format, fmt::make_format_args(args...)));
}

/// Escapes whatever a terminal would act on, and bytes that are not UTF-8.
std::string printable(std::string_view text);
/// Such as "f32 [1, 768]".
std::string describe(DType dtype, const Dims& shape);
/// Such as "12.3 ms".
std::string duration(double seconds);

std::vector<std::string_view> split(std::string_view text, std::string_view separators);
std::string_view trim(std::string_view text);
std::string lower_case(std::string text);
/// A whole number that is not negative.
int64_t parse_size(std::string_view text);
/// A finite number.
double parse_number(std::string_view text);
/// Reads "1x3x224x224" or "1,3,224,224". An empty text is a scalar's shape.
Dims parse_shape(std::string_view text);

std::string read_file(const std::filesystem::path& path);
/// The lines of a text in UTF-8 or, with a byte order mark, UTF-16. Of the latter, only ASCII is kept.
std::vector<std::string> read_lines(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::initializer_list<std::string_view> parts);

}  // namespace kiln::cli

#pragma once

#include <fmt/core.h>

#include <kiln/dims.hpp>
#include <kiln/dtype.hpp>
#include <kiln/error.hpp>
#include <string_view>

namespace kiln {

[[noreturn]] void throw_error(Error::Kind kind, fmt::string_view format, fmt::format_args args);

/// Messages know how to print Dims and DType.
inline std::string printable(const Dims& dims) { return to_string(dims); }
inline std::string_view printable(DType type) { return name_of(type); }
template <class T>
const T& printable(const T& value) {
  return value;
}

template <class... Args>
[[noreturn]] void fail(Error::Kind kind, std::string_view format, const Args&... args) {
  [&](const auto&... texts) { throw_error(kind, format, fmt::make_format_args(texts...)); }(printable(args)...);
  __builtin_unreachable();
}

template <class... Args>
[[noreturn]] void invalid(std::string_view format, const Args&... args) {
  fail(Error::Kind::invalid, format, args...);
}

template <class... Args>
[[noreturn]] void unsupported(std::string_view format, const Args&... args) {
  fail(Error::Kind::unsupported, format, args...);
}

template <class... Args>
void require(bool condition, std::string_view format, const Args&... args) {
  if (!condition) [[unlikely]]
    invalid(format, args...);
}

template <class... Args>
std::string text(std::string_view format, const Args&... args) {
  return
      [&](const auto&... texts) { return fmt::vformat(format, fmt::make_format_args(texts...)); }(printable(args)...);
}

}  // namespace kiln

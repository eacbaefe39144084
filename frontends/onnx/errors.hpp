#pragma once

#include <fmt/core.h>

#include <kiln/error.hpp>
#include <string_view>

// Messages print text from a model with "{:?}", which quotes it and escapes what is not printable.
namespace kiln::onnx {

template <class... Args>
[[noreturn]] void invalid(std::string_view format, const Args&... args) {
  throw Error(Error::Kind::invalid, fmt::vformat(format, fmt::make_format_args(args...)));
}

template <class... Args>
[[noreturn]] void unsupported(std::string_view format, const Args&... args) {
  throw Error(Error::Kind::unsupported, fmt::vformat(format, fmt::make_format_args(args...)));
}

/// Calls `action`, and says where its errors arose.
template <class Action>
auto within(std::string_view place, Action&& action) {
  try {
    return action();
  } catch (const Error& error) {
    throw Error(error.kind(), fmt::format("{}: {}", place, error.what()));
  }
}

}  // namespace kiln::onnx

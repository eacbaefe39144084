// Errors are kiln::Error inside, and statuses at the C interface.
#pragma once

#include <fmt/core.h>
#include <oneapi/dnnl/dnnl.h>
#include <oneapi/dnnl/dnnl_debug.h>

#include <kiln/dims.hpp>
#include <string_view>

namespace kiln::dnnl {

/// A refusal whose status has no Error::Kind.
struct Refusal : std::runtime_error {
  Refusal(dnnl_status_t status, const std::string& message) : std::runtime_error(message), status(status) {}
  dnnl_status_t status;
};

inline std::string printable(const Dims& dims) { return to_string(dims); }
inline const char* printable(dnnl_data_type_t type) { return dnnl_dt2str(type); }
inline const char* printable(dnnl_alg_kind_t algorithm) { return dnnl_alg_kind2str(algorithm); }
template <class T>
const T& printable(const T& value) {
  return value;
}

template <class... Args>
std::string text(std::string_view format, const Args&... args) {
  return
      [&](const auto&... texts) { return fmt::vformat(format, fmt::make_format_args(texts...)); }(printable(args)...);
}

template <class... Args>
void require(bool condition, std::string_view format, const Args&... args) {
  if (!condition) [[unlikely]]
    throw Error(Error::Kind::invalid, text(format, args...));
}

template <class... Args>
void support(bool condition, std::string_view format, const Args&... args) {
  if (!condition) [[unlikely]]
    throw Error(Error::Kind::unsupported, text(format, args...));
}

template <class T>
T& at(T* pointer) {
  require(pointer != nullptr, "an argument is null");
  return *pointer;
}

/// For a result that the caller need not want.
template <class T, class U>
void give(T* place, const U& value) {
  if (place) *place = value;
}

template <class T, class... Options>
constexpr bool is_one_of(T value, Options... options) {
  return ((value == options) || ...);
}

/// The status of the exception being handled. ONEDNN_VERBOSE may ask for its message.
dnnl_status_t report_exception(const char* subject) noexcept;

template <class Work>
dnnl_status_t guarded(const Work& work, const char* subject = __builtin_FUNCTION()) noexcept {
  try {
    work();
    return dnnl_success;
  } catch (...) {
    return report_exception(subject);
  }
}

/// Gives the caller a new object, which `make` returns.
template <class T, class Make>
dnnl_status_t hand_out(T** place, const Make& make, const char* subject = __builtin_FUNCTION()) noexcept {
  return guarded(
      [&] {
        T*& result = at(place);
        result = new T(make());
      },
      subject);
}

template <class T>
dnnl_status_t destroy(T* object) {
  delete object;
  return dnnl_success;
}

}  // namespace kiln::dnnl

// libFuzzer's entry point. Each fuzzer defines `consume`, which may throw kiln::Error and must do nothing else wrong.
#pragma once

#include <cstdint>
#include <kiln/error.hpp>
#include <string_view>

void consume(std::string_view bytes);

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    consume({reinterpret_cast<const char*>(data), size});
  } catch (const kiln::Error&) {
  }
  return 0;
}

#include "gpu/cuda/api.hpp"

namespace kiln::gpu::cuda {

const Api& api() {
  static const Api functions;
  return functions;
}

void check(int status, const char* call) {
  if (status == 0) [[likely]]
    return;
  const char* reason = nullptr;
  api().error_text.unchecked(status, &reason);
  constexpr int no_memory = 2;
  fail(status == no_memory ? Error::Kind::out_of_memory : Error::Kind::invalid, "CUDA: {} failed: {} (error {})", call,
       reason ? reason : "unknown error", status);
}

}  // namespace kiln::gpu::cuda

#include "gpu/cuda/compiler.hpp"

#include <memory>

#include "gpu/library.hpp"

namespace kiln::gpu::cuda {
namespace {

void check(int status, const char* call) {
  constexpr int no_memory = 1;
  if (status != 0)
    fail(status == no_memory ? Error::Kind::out_of_memory : Error::Kind::unsupported, "NVRTC: {} failed (error {})",
         call, status);
}

struct Nvrtc {
  template <class... Parameters>
  using Call = Checked<int(Parameters...), check>;

  Library library{"NVRTC, CUDA's compiler library,",
                  {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so", "/usr/local/cuda/lib64/libnvrtc.so"}};
  Call<int*, int*> version{library, "nvrtcVersion"};
  Call<void**, const char*, const char*, int, void*, void*> create{library, "nvrtcCreateProgram"};
  Call<void**> destroy{library, "nvrtcDestroyProgram"};
  Call<void*, int, const char* const*> compile{library, "nvrtcCompileProgram"};
  Call<void*, size_t*> log_size{library, "nvrtcGetProgramLogSize"}, binary_size{library, "nvrtcGetCUBINSize"};
  Call<void*, char*> log{library, "nvrtcGetProgramLog"}, binary{library, "nvrtcGetCUBIN"};
};

const Nvrtc& nvrtc() {
  static const Nvrtc functions;
  return functions;
}

// A formula says where it fuses a multiply and an add, so that every target rounds alike.
constexpr const char* rounding_option = "--fmad=false";

std::string target_option(int architecture) {
  return text("--gpu-architecture=sm_{}{}", architecture, architecture == 90 ? "a" : "");
}

}  // namespace

std::string compiler_identity(int architecture) {
  int major = 0, minor = 0;
  nvrtc().version(&major, &minor);
  return text("NVRTC {}.{} {} {}", major, minor, target_option(architecture), rounding_option);
}

std::string compile(const std::string& source, int architecture, std::string* remarks) {
  void* program = nullptr;
  nvrtc().create(&program, source.c_str(), "kiln.cu", 0, nullptr, nullptr);
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, nvrtc().destroy.unchecked);
  const auto fetch = [&](const auto& size_of, const auto& read) {
    size_t size = 0;
    size_of(program, &size);
    std::string bytes(size, '\0');
    read(program, bytes.data());
    return bytes;
  };
  const std::string target = target_option(architecture);
  const char* const options[] = {target.c_str(), rounding_option};
  if (nvrtc().compile.unchecked(program, std::size(options), options) != 0)
    unsupported("NVRTC could not compile a kernel: {}", fetch(nvrtc().log_size, nvrtc().log).c_str());
  if (remarks) *remarks = fetch(nvrtc().log_size, nvrtc().log);
  return fetch(nvrtc().binary_size, nvrtc().binary);
}

}  // namespace kiln::gpu::cuda

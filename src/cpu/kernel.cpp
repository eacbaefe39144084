#include "cpu/kernel.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <optional>
#include <system_error>

#include "base/errors.hpp"
#include "base/settings.hpp"
#include "cpu/machine.hpp"
#include "cpu/vir/code_pages.hpp"
#include "cpu/vir/interpreter.hpp"

namespace kiln::cpu {
namespace {

/// A name that is safe in a path and in a line of perf's map.
std::string plain(std::string_view name) {
  std::string result(name.substr(0, 100));
  for (char& c : result)
    if (!(c >= 'a' && c <= 'z') && !(c >= 'A' && c <= 'Z') && !(c >= '0' && c <= '9')) c = '_';
  return result;
}

/// One write, so that lines from several threads don't mix. Others can write in /tmp, so links are not followed.
void write_file(std::string_view setting, const std::string& path, int mode, std::string_view contents) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | mode, 0644);
  const bool is_written = file >= 0 && write(file, contents.data(), contents.size()) == std::ssize(contents);
  const int error = errno;
  if (file >= 0) close(file);
  if (!is_written) invalid("{}: could not write {}: {}", setting, path, std::generic_category().message(error));
}

/// Where a kernel's dumps go, but for their extensions.
std::string dump_path(const std::string& folder, std::string_view name) {
  static constinit std::atomic<int> count = 0;
  std::error_code ignored;  // The first write reports it.
  std::filesystem::create_directories(folder, ignored);
  return text("{}/{}-{:04}-{}", folder, getpid(), count++, plain(name));
}

}  // namespace

struct Kernel::State {
  vir::Function function;  // Empty if there is code.
  std::optional<vir::CodePages> pages;
  HotLoop hot_loop;
};

Kernel::Kernel(vir::Function function, std::string_view name, bool interpret) : state_(std::make_unique<State>()) {
  const std::string dump = settings().dump_folder.empty() ? "" : dump_path(settings().dump_folder, name);
  if (!dump.empty()) write_file("KILN_DUMP", dump + ".vir", O_TRUNC, to_string(function));

  const vir::Target* target = machine().target;
  if (interpret || !target) {
    function.instructions.shrink_to_fit();
    function.values.shrink_to_fit();
    state_->function = std::move(function);
    entry_ = [](const int64_t* arguments, const State* state) { vir::interpret(state->function, arguments); };
    return;
  }

  const vir::MachineCode code = target->compile(std::move(function));
  uint8_t* start = state_->pages.emplace(code.bytes).code();
  state_->hot_loop = code.hot_loop;
  entry_ = reinterpret_cast<decltype(entry_)>(start);

  if (!dump.empty())
    write_file("KILN_DUMP", dump + ".bin", O_TRUNC, {reinterpret_cast<char*>(start), code.instruction_bytes});
  if (settings().perf_map) {
    const std::string line =
        text("{:x} {:x} kiln_{}\n", reinterpret_cast<uintptr_t>(start), code.instruction_bytes, plain(name));
    write_file("KILN_PERF", text("/tmp/perf-{}.map", getpid()), O_APPEND, line);
  }
}

Kernel::~Kernel() = default;

size_t Kernel::bytes() const {
  const vir::Function& function = state_->function;
  return sizeof(State) + (state_->pages ? state_->pages->bytes() : 0) + std::span(function.instructions).size_bytes() +
         std::span(function.values).size_bytes() + std::span(function.tables).size_bytes();
}

Kernel::HotLoop Kernel::hot_loop() const { return state_->hot_loop; }

}  // namespace kiln::cpu

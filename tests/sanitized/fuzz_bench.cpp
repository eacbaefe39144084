// Gives `kiln bench` a batch file or a log, whose problems it runs if they fit in memory.
#include <unistd.h>

#include <algorithm>

#include "cli/commands.hpp"
#include "cli/text.hpp"
#include "fuzzer.hpp"

namespace {

/// An empty working folder, so that a batch file can include nothing but itself.
struct Folder {
  Folder() { create_directory(path), current_path(path); }
  ~Folder() { remove_all(path); }
  std::filesystem::path path = std::filesystem::temp_directory_path() / fmt::format("kiln-fuzz-{}", getpid());
};

}  // namespace

void consume(std::string_view bytes) {
  static const Folder folder;
  const bool is_log = bytes.find("_verbose,") != std::string_view::npos;
  // No paths; and each list in a batch file multiplies its problems.
  if (!is_log && (std::ranges::count(bytes, '/') > 0 || std::ranges::count(bytes, ',') > 4)) return;
  kiln::cli::write_file("input", {bytes});
  kiln::cli::BenchCommand command{.target = {.options = {.threads = 1}}, .repetition = {.runs = 1}};
  (is_log ? command.log : command.problems.emplace_back()) = "input";
  kiln::cli::bench(command);
}

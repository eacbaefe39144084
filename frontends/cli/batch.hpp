// benchdnn's batch files.
#pragma once

#include <functional>
#include <set>

#include "problem.hpp"

namespace kiln::cli {

/// Options hold until they are set again or reset, also in and after a file that is included. A list of values, with
/// commas between them, gives a problem for each.
class BatchReader {
 public:
  /// `place` is the file and the line, as the start of a message.
  std::function<void(const Problem&, std::string_view place)> on_problem;
  std::function<void(std::string_view word, std::string_view place, std::string_view cause)> on_error;
  std::string driver;
  std::set<std::string> ignored = {};  ///< The options that were met and have no effect.

  /// Returns how many descriptors it held.
  int read(const std::filesystem::path& path);

 private:
  int take(std::string_view word, const std::filesystem::path& file, const std::string& place);
  void combine(Problem& problem, std::map<std::string, std::string>::const_iterator next,
               const std::string& place) const;

  std::map<std::string, std::string> options_;
  std::string match_;
  std::vector<std::filesystem::path> open_;
};

}  // namespace kiln::cli

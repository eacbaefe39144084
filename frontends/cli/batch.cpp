#include "batch.hpp"

#include <regex.h>

#include <algorithm>

#include "text.hpp"

namespace kiln::cli {
namespace {

bool matches(const std::string& pattern, std::string_view descriptor) {
  regex_t compiled;
  // Nested counts can make the automaton huge.
  if (pattern.size() > 200 || pattern.find('{') != std::string::npos ||
      regcomp(&compiled, pattern.c_str(), REG_EXTENDED | REG_NOSUB) != 0)
    fail("--match has {:?}; expected a short regular expression without counts", pattern);
  const bool found = regexec(&compiled, std::string(descriptor).c_str(), 0, nullptr, 0) == 0;
  regfree(&compiled);
  return found;
}

/// benchdnn keeps its files in a folder for each driver, and names many after it.
std::string driver_of(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::string folder = std::filesystem::absolute(path, ignored).parent_path().filename(), name = path.filename();
  const std::string words = name + "_" + folder;
  for (const std::string_view word : split(words, "_"))
    if (std::ranges::count(drivers, word)) return std::string(word);
  return {};
}

}  // namespace

int BatchReader::read(const std::filesystem::path& path) {
  std::error_code ignored_error;
  if (std::ranges::any_of(open_,
                          [&](const auto& other) { return std::filesystem::equivalent(path, other, ignored_error); }))
    fail("{:?} includes itself", path.string());
  const std::vector<std::string> lines = read_lines(path);
  if (driver.empty()) driver = driver_of(path);
  open_.push_back(path);
  int count = 0;
  std::string joined;
  for (size_t index = 0; index < lines.size(); ++index) {
    // A backslash joins a line to the next one's first word.
    joined += trim(std::string_view(lines[index]).substr(0, lines[index].find('#')));
    const bool goes_on = joined.ends_with('\\') && index + 1 < lines.size();
    if (goes_on) joined.pop_back();
    if (goes_on) continue;
    const std::string place = fmt::format("{}:{}: ", printable(path.string()), index + 1),
                      line = std::exchange(joined, {});
    for (const std::string_view word : split(line, " \t")) {
      try {
        if (!word.empty()) count += take(word, path, place);
      } catch (const Error& error) {
        on_error(word, place, error.what());
        ++count;
      }
    }
  }
  open_.pop_back();
  return count;
}

int BatchReader::take(std::string_view word, const std::filesystem::path& file, const std::string& place) {
  if (!word.starts_with('-')) {
    Problem problem{driver, std::string(word)};
    if (match_.empty() || matches(match_, word)) combine(problem, options_.begin(), place);
    return 1;
  }
  word.remove_prefix(std::min(word.find_first_not_of('-'), word.size()));
  const size_t equals = std::min(word.find('='), word.size());
  const std::string name(word.substr(0, equals)), value(word.substr(std::min(equals + 1, word.size())));
  if (name == "batch") {
    std::error_code ignored_error;
    const std::filesystem::path beside = file.parent_path() / value;
    const std::filesystem::path found =
        std::filesystem::exists(beside, ignored_error) ? beside : std::filesystem::path(value);
    if (!std::filesystem::is_regular_file(found, ignored_error)) fail("there is no file {:?}", value);
    return read(found);
  }
  if (name == "reset")
    options_.clear(), match_.clear();
  else if (name == "match")
    match_ = value;
  else if (std::ranges::count(drivers, name) && value.empty())
    driver = name, options_.clear(), match_.clear();
  else if (std::ranges::count(problem_options, name))
    options_[name] = value;
  else
    ignored.insert(name);
  return 0;
}

void BatchReader::combine(Problem& problem, std::map<std::string, std::string>::const_iterator next,
                          const std::string& place) const {
  if (next == options_.end()) return on_problem(problem, place);
  for (const std::string_view value : split(next->second, ",")) {
    problem.options[next->first] = value;
    combine(problem, std::next(next), place);
  }
}

}  // namespace kiln::cli

// kiln bench --replay: the primitives in a log that ONEDNN_VERBOSE printed, timed again in Kiln.
#include <algorithm>

#include "problem.hpp"
#include "text.hpp"

namespace kiln::cli {
namespace {

using Fields = std::vector<std::string_view>;

/// The fields of a line, counted from the word "exec".
enum Field : uint8_t {
  engine = 1,
  kind,
  implementation,
  propagation,
  tensors,
  attributes,
  auxiliary,
  descriptor,
  time,
  count
};

const std::map<std::string_view, std::string_view> driver_names = {{"convolution", "conv"},
                                                                   {"deconvolution", "deconv"},
                                                                   {"inner_product", "ip"},
                                                                   {"gemm_api", "matmul"},
                                                                   {"pooling", "pool"},
                                                                   {"pooling_v2", "pool"},
                                                                   {"batch_normalization", "bnorm"},
                                                                   {"group_normalization", "gnorm"},
                                                                   {"layer_normalization", "lnorm"},
                                                                   {"softmax_v2", "softmax"}};

/// Tensors are written as src:f32:a:blocked:acdb::f0 or, before oneDNN 3.6, as src_f32:a:blocked:acdb::f0.
void add_tensors(Problem& problem, std::string_view list) {
  std::map<std::string, std::string> types, tags;
  for (const std::string_view tensor : split(list, " ")) {
    Fields parts = split(tensor, ":");
    if (parts.size() > 4 && parts[1].find_first_of("123468") == std::string_view::npos && parts[1] != "undef") {
      const size_t cut = std::min(parts[0].find("_f8_"), parts[0].rfind('_'));
      parts.insert(parts.begin() + 1, parts[0].substr(std::min(cut, parts[0].size() - 1) + 1));
      parts[0] = parts[0].substr(0, cut);
    }
    if (parts.size() < 5 || parts[1] == "undef") continue;
    const std::string_view name = parts[0].starts_with("diff_") ? parts[0].substr(5) : parts[0];
    const std::string role(name == "data" ? "src" : name.substr(0, 3));
    const bool is_another_source = name == "src" && parts[0] == name && problem.driver != "softmax";
    if (types.contains(role) && !is_another_source) continue;
    const auto add = [](std::string& to, std::string_view word) {
      to += fmt::format("{}{}", to.empty() ? "" : ":", word);
    };
    add(types[role], parts[1]);
    add(tags[role], parts[4].empty() || (role == "wei" && parts[2].starts_with('a')) ? "any" : parts[4]);
  }
  if (!types.contains("src")) types["src"] = types["dst"], tags["src"] = tags["dst"];
  if (types["src"].empty()) fail("it names no source");
  problem.options = {{"sdt", types["src"] + (types.contains("wei") ? ":" + types["wei"] : "")},
                     {"ddt", types["dst"]},
                     {"bia-dt", types["bia"]},
                     {"stag", tags["src"]},
                     {"wtag", tags["wei"]},
                     {"dtag", tags["dst"]}};
}

Problem problem_of(const Fields& fields) {
  if (fields[engine] != "cpu") fail("it ran on the {}", printable(fields[engine]));
  const std::string_view driver = driver_names.contains(fields[kind]) ? driver_names.at(fields[kind]) : fields[kind];
  if (std::ranges::count(drivers, driver) == 0) fail("Kiln has no such primitive");
  Problem problem{std::string(driver), std::string(fields[descriptor])};
  add_tensors(problem, fields[tensors]);
  const std::string_view pass = fields[propagation];
  problem.options["dir"] = pass == "backward_data"      ? "bwd_d"
                           : pass == "backward_weights" ? "bwd_w"
                           : pass == "backward"         ? "bwd_dw"
                                                        : "fwd";
  for (const Field field : {attributes, auxiliary})
    for (const std::string_view word : split(fields[field], " "))
      if (const size_t colon = word.find(':'); colon != std::string_view::npos)
        problem.options.try_emplace(std::string(word.substr(0, colon)), word.substr(colon + 1));
  return problem;
}

struct Entry {
  std::string name;
  Fields fields;
  std::vector<double> seconds;
  double total() const { return median(seconds) * static_cast<double>(seconds.size()); }
};

struct Log {
  std::vector<Entry> entries;
  std::map<std::string, size_t> left_out;  ///< How many lines, for each cause.
  std::string threads;
};

Log read_log(const std::vector<std::string>& lines) {
  Log log;
  std::map<std::string, size_t> places;
  for (const std::string_view line : lines) {
    const size_t start = std::min(line.find("onednn_verbose,"), line.find("dnnl_verbose,"));
    if (start == std::string_view::npos) continue;
    Fields fields = split(trim(line.substr(start)), ",");
    if (fields.back().starts_with("nthr:")) log.threads = fields.back().substr(5);
    const auto first = std::ranges::find_if(
        fields, [](std::string_view field) { return field == "exec" || field == "exec:external"; });
    if (first == fields.end()) continue;
    const bool is_graph = first[-1] == "graph";
    fields.erase(fields.begin(), first);
    try {
      if (is_graph) fail("a partition of the graph interface; oneDNN logs its primitives too");
      if (fields.size() != count) fail("a line that is cut short, or mixed with other output");
      const double seconds = parse_number(fields[time]) / 1e3;
      std::string name;
      for (const Field field : {kind, propagation, descriptor, auxiliary, attributes, tensors})
        if (!trim(fields[field]).empty() && fields[field] != "undef")
          name += (name.empty() ? "" : " ") + printable(trim(fields[field]));
      const auto [place, is_new] = places.try_emplace(name + std::string(fields[engine]), log.entries.size());
      if (is_new) log.entries.push_back({name, fields, {}});
      log.entries[place->second].seconds.push_back(seconds);
    } catch (const Error& error) {
      ++log.left_out[error.what()];
    }
  }
  std::ranges::stable_sort(log.entries, std::greater(), &Entry::total);
  return log;
}

}  // namespace

bool replay(const BenchCommand& command) {
  const std::vector<std::string> lines = read_lines(command.log);
  auto [entries, left_out, threads] = read_log(lines);
  if (entries.empty() && left_out.empty())
    fail("{:?} holds no executions; expected the output of a program run with ONEDNN_VERBOSE=1", command.log);
  const auto row = [](size_t calls, double logged, double own, std::string_view name) {
    fmt::print("{:>7} {:>11} {:>11} {:>7.2f}x  {}\n", calls, duration(logged), duration(own), logged / own, name);
    std::fflush(stdout);
  };
  if (!threads.empty()) fmt::print("oneDNN had {} thread(s); --threads sets Kiln's.\n", printable(threads));
  fmt::print("{:>7} {:>11} {:>11} {:>8}  {}\n", "calls", "logged", "Kiln", "ratio",
             "problem (median times of one call)");
  size_t calls = 0, missed = 0;
  double logged = 0, own = 0;
  for (const Entry& entry : entries) {
    try {
      const double seconds = measure(problem_of(entry.fields), command).seconds;
      row(entry.seconds.size(), median(entry.seconds), seconds, entry.name);
      calls += entry.seconds.size(), logged += entry.total(),
          own += seconds * static_cast<double>(entry.seconds.size());
    } catch (const Error& error) {
      left_out[fmt::format("{} ({} in all): {}", entry.name, duration(entry.total()), error.what())] +=
          entry.seconds.size();
    }
  }
  if (calls > 0) row(calls, logged, own, "in total, for all calls");
  for (const auto& [cause, lines_of_it] : left_out) missed += lines_of_it;
  if (missed > 0) fmt::print("{} line(s) were not replayed:\n", missed);
  for (const auto& [cause, lines_of_it] : left_out) fmt::print("{:>7} {}\n", lines_of_it, cause);
  return calls > 0;
}

}  // namespace kiln::cli

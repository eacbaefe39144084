#include "verbose.hpp"

#include <omp.h>
#include <regex.h>

#include <atomic>
#include <cstdio>
#include <sstream>

#include "description.hpp"
#include "settings.hpp"

namespace kiln::dnnl {
namespace {

constexpr int executions = static_cast<int>(Verbose::execute), creations = static_cast<int>(Verbose::create);

struct Choices {
  Choices() {
    std::istringstream words(variable("VERBOSE"));
    for (std::string word; std::getline(words, word, ',');) {
      if (is_one_of(word, "0", "none")) wanted = 0;
      if (is_one_of(word, "1", "2", "error", "all")) wanted |= static_cast<int>(Verbose::error);
      if (is_one_of(word, "check", "dispatch", "all")) wanted |= static_cast<int>(Verbose::check);
      if (is_one_of(word, "2", "profile_create", "profile", "all")) wanted |= creations;
      if (is_one_of(word, "1", "2", "profile_exec", "profile", "all")) wanted |= executions;
      if (word.starts_with("filter="))
        has_filter = regcomp(&filter, word.c_str() + word.find('=') + 1, REG_EXTENDED | REG_NOSUB) == 0;
    }
  }

  bool passes(std::string_view name) const {
    return !has_filter || regexec(&filter, std::string(name).c_str(), 0, nullptr, 0) == 0;
  }

  std::atomic<int> wanted = 0;
  const bool has_timestamps = number_variable("VERBOSE_TIMESTAMP", 0) != 0;
  bool has_filter = false;
  regex_t filter{};
};

Choices& choices() {
  static Choices instance;
  return instance;
}

void print(const std::string& line, double milliseconds_ago = 0) {
  static std::atomic<bool> has_begun = false;
  const bool stamps = choices().has_timestamps;
  std::string lines;
  if (!has_begun.exchange(true)) {
    apply_isa_limit();
    for (const std::string& info : {text("info,oneDNN v{}.{}.{} (commit Kiln {})", DNNL_VERSION_MAJOR,
                                         DNNL_VERSION_MINOR, DNNL_VERSION_PATCH, version()),
                                    text("info,cpu,runtime:OpenMP,nthr:{}", omp_get_max_threads()),
                                    text("info,cpu,isa:{}", cpu_isa()), text("info,gpu,runtime:none"),
                                    text("primitive,info,template:{}operation,engine,primitive,implementation,prop_"
                                         "kind,memory_descriptors,attributes,auxiliary,problem_desc,exec_time",
                                         stamps ? "timestamp," : "")})
      lines += "onednn_verbose,v1," + info + "\n";
  }
  const std::chrono::duration<double, std::milli> now = std::chrono::system_clock::now().time_since_epoch();
  lines += text("onednn_verbose,v1,{}{}\n", stamps ? text("{:.6f},", now.count() - milliseconds_ago) : "", line);
  std::fputs(lines.c_str(), stdout);
  std::fflush(stdout);
}

}  // namespace

bool is_verbose(Verbose what) { return choices().wanted.load(std::memory_order_relaxed) & static_cast<int>(what); }

void log_line(std::string_view component, std::string_view subject, const std::string& line, double milliseconds) {
  if (choices().passes(component) || choices().passes(subject))
    print(text("{},{},{:g}", component, line, milliseconds), milliseconds);
}

void log_primitive(std::string_view operation, const Primitive& primitive, double milliseconds) {
  log_line("primitive", dnnl_prim_kind2str(primitive.kind), text("{},cpu,{}", operation, description_of(primitive)),
           milliseconds);
}

void log_product(const View& a, const View& b, const View& c, double milliseconds) {
  const auto tensor = [](const View& matrix) {
    return text("{}::blocked:{}:f0", name_of(matrix.dtype), matrix.strides[1] == 1 ? "ab" : "ba");
  };
  log_line("primitive", "gemm_api",
           text("exec,cpu,gemm_api,,undef,src_{} wei_{} dst_{},,,{}x{}:{}x{}", tensor(a), tensor(b), tensor(c),
                a.shape[0], a.shape[1], b.shape[0], b.shape[1]),
           milliseconds);
}

dnnl_status_t report_exception(const char* subject) noexcept {
  const auto reported = [&](dnnl_status_t status, const std::exception& error) {
    const bool is_refusal = is_one_of(status, dnnl_invalid_arguments, dnnl_unimplemented) &&
                            std::string_view(subject).find("execute") == std::string_view::npos;
    if (is_verbose(is_refusal ? Verbose::check : Verbose::error))
      print(text("{},{},{}: {}", is_refusal ? "primitive,create:check" : "common,error", subject,
                 dnnl_status2str(status), error.what()));
    return status;
  };
  try {
    throw;
  } catch (const Error& error) {
    const Error::Kind kind = error.kind();
    return reported(kind == Error::Kind::invalid       ? dnnl_invalid_arguments
                    : kind == Error::Kind::unsupported ? dnnl_unimplemented
                                                       : dnnl_out_of_memory,
                    error);
  } catch (const Refusal& error) {
    return reported(error.status, error);
  } catch (const std::bad_alloc&) {
    return dnnl_out_of_memory;
  } catch (const std::exception& error) {
    return reported(dnnl_runtime_error, error);
  } catch (...) {
    return dnnl_runtime_error;
  }
}

}  // namespace kiln::dnnl

using namespace kiln::dnnl;

dnnl_status_t dnnl_set_verbose(int level) {
  if (level < 0 || level > 2) return dnnl_invalid_arguments;
  choices().wanted = level == 0 ? 0 : static_cast<int>(Verbose::error) | executions | (level == 2 ? creations : 0);
  return dnnl_success;
}

dnnl_status_t dnnl_verbose_profiling_enabled(int* enabled) {
  return guarded([&] { at(enabled) = is_verbose(Verbose::execute); });
}

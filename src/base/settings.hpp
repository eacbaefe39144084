#pragma once

#include <cstdint>
#include <string>

namespace kiln {

/// The environment variables, read once.
struct Settings {
  std::string isa;                ///< KILN_ISA: a cap on the instruction set, or empty.
  bool verbose = false;           ///< KILN_VERBOSE: log each step to stderr.
  std::string dump_folder;        ///< KILN_DUMP: where to write each kernel's IR and machine code, or empty.
  bool perf_map = false;          ///< KILN_PERF: name generated code for Linux perf.
  std::string cache_folder;       ///< KILN_CACHE_DIR: where GPU kernels are kept, or empty for nowhere.
  int64_t cache_bytes = 0;        ///< KILN_CACHE_MB: the most that they take there.
  int64_t memory_bytes = 0;       ///< KILN_MEMORY_MB: the most host memory for tensors, or 0 for all that there is.
  bool has_thread_count = false;  ///< Whether OMP_NUM_THREADS is set.
};

const Settings& settings();

}  // namespace kiln

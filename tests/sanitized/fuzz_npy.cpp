#include "cli/npy.hpp"
#include "fuzzer.hpp"

void consume(std::string_view bytes) { kiln::cli::parse_npy(bytes); }

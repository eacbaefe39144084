#include "cli/descriptor.hpp"
#include "fuzzer.hpp"

void consume(std::string_view bytes) { kiln::cli::parse_descriptor(bytes, bytes.size() % 2 == 0); }

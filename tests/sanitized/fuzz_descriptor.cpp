#include "cli/descriptor.hpp"
#include "fuzzer.hpp"

void consume(std::string_view bytes) {
  using namespace kiln::cli;
  if (bytes.find(':') < bytes.find('n'))
    parse_matmul(without_name(bytes));
  else
    parse_window(without_name(bytes), bytes.size() % 2 == 0);
}

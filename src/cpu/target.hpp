#pragma once

#include <kiln/program.hpp>

#include "graph/target.hpp"

namespace kiln::cpu {

std::unique_ptr<const graph::Target> make_target(const CompileOptions& options);

}  // namespace kiln::cpu

#pragma once

#include "cpu/vir/function.hpp"

namespace kiln::cpu::vir {

/// Drops the dead code of an expanded function, computes values straight into the variables that they are assigned
/// to, and folds loads into their only users.
void simplify(Function& function);

}  // namespace kiln::cpu::vir

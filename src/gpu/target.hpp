#pragma once

#include "gpu/driver.hpp"

namespace kiln::gpu {

/// `host` computes the constants.
std::unique_ptr<const graph::Target> make_target(const Driver& driver, const CompileOptions& options,
                                                 std::unique_ptr<const graph::Target> host);

}  // namespace kiln::gpu

#pragma once

#include "ops/conv.hpp"

namespace kiln::ops {

/// `conv_integer`, with the window and groups of `like`.
Value integer_conv(const Conv& like, const Value& x, Value weights, const Value& x_zero, Value weights_zero);

}  // namespace kiln::ops

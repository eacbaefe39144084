#pragma once

#include "primitive.hpp"

namespace kiln::dnnl {

/// The fields of a verbose line from the primitive's kind to its problem, as oneDNN writes them.
std::string description_of(const Primitive& primitive);

}  // namespace kiln::dnnl

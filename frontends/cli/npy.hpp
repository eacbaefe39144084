// NumPy's .npy format.
#pragma once

#include <filesystem>
#include <kiln/tensor.hpp>
#include <string_view>

namespace kiln::cli {

/// The result is row-major, whatever the file's order.
Tensor parse_npy(std::string_view bytes);
/// bf16, which NumPy lacks, is written as f32.
void write_npy(const std::filesystem::path& path, const View& elements);

}  // namespace kiln::cli

// Finds a tensor for each of a model's inputs.
#pragma once

#include <kiln/onnx.hpp>
#include <optional>

namespace kiln::cli {

using Ports = std::vector<onnx::ModelPort>;

struct InputOptions {
  std::vector<std::string> files;   ///< Each is FILE or NAME=FILE.
  std::vector<std::string> shapes;  ///< Each is SHAPE or NAME=SHAPE.
  std::vector<std::string> sizes;   ///< Each is NAME=SIZE, for one of the model's named sizes.
  uint32_t seed = 0;
};

/// Gives each port the argument that names it or else, in order, one that names none. `role` is for errors.
std::vector<std::optional<std::string>> assign(const std::vector<std::string>& arguments, const Ports& ports,
                                               std::string_view role);

/// Reads a .npy file, or a TensorProto if the name ends in .pb.
Tensor read_tensor(const std::filesystem::path& path);

/// Reads the inputs that have files, makes up the others, and prints what each is.
std::vector<Tensor> prepare_inputs(const Ports& ports, const InputOptions& options);

}  // namespace kiln::cli

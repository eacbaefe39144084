// Runs ONNX models.
#pragma once

#include <cstddef>
#include <filesystem>
#include <kiln/program.hpp>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace kiln::onnx {

/// A model's input or output, as its file declares it.
struct ModelPort {
  std::string name;
  DType dtype;
  Dims shape;                           ///< `dynamic` where the file gives a name or nothing.
  std::vector<std::string> size_names;  ///< One for each axis, such as "batch"; empty where there is none.
  bool has_shape = true;                ///< False if not even the rank is known.
};

/// A compiled model. Any number of threads may run it at once. It never reads its files again.
class KILN_API Model {
 public:
  /// External data is read from the model's folder, and from nowhere else.
  static Model load(const std::filesystem::path& path, Device device = Device::cpu(),
                    const CompileOptions& options = {});
  static Model parse(std::span<const std::byte> bytes, Device device = Device::cpu(),
                     const CompileOptions& options = {});

  /// The inputs that have no initializer, in the order that `run` takes them.
  const std::vector<ModelPort>& inputs() const;
  const std::vector<ModelPort>& outputs() const;
  const std::map<std::string, std::string>& metadata() const;

  /// The program that serves these inputs. It is always the same one, unless the inputs choose axes or a branch.
  /// Such an input is read on the host, after the work on `queue` if it is on a GPU.
  Program program(Views inputs, void* queue = nullptr) const;
  std::vector<Tensor> run(Views inputs, const RunOptions& options = {}) const {
    return program(inputs, options.queue).run_with(inputs, options);
  }

 private:
  class Impl;
  explicit Model(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}
  std::shared_ptr<const Impl> impl_;
};

/// Reads a serialized TensorProto, as ONNX's test data holds.
KILN_API Tensor parse_tensor(std::span<const std::byte> bytes);

/// The names of the ONNX operators that Kiln imports, sorted.
KILN_API std::vector<std::string> operators();

}  // namespace kiln::onnx

// The files that a model is read from.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

namespace kiln::onnx {

class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }
  /// Copies a part of this file and lets go of its pages, so that no weight is resident twice.
  void move_out(std::string_view part, char* destination) const;

 private:
  std::string_view bytes_;
};

/// A model's own file and those that hold its external data.
class ModelFiles {
 public:
  explicit ModelFiles(const std::filesystem::path& path);

  const MappedFile& model() const { return model_; }
  /// Throws unless `location` leads to a file in the model's folder.
  const MappedFile& external(const std::string& location);

 private:
  MappedFile model_;
  std::filesystem::path path_;
  std::map<std::filesystem::path, MappedFile> external_;
  std::mutex mutex_;  ///< Several threads decode tensors.
};

}  // namespace kiln::onnx

#pragma once

#include <list>
#include <mutex>

#include "import.hpp"

namespace kiln::onnx {

/// Compiles a model whose graph depends on its inputs, and keeps the programs that were used last.
class Specializer {
 public:
  Specializer(ModelProto model, std::vector<ModelPort> ports, Pins pins, Device device, const CompileOptions& options);

  Program program(Views inputs, void* queue);

 private:
  struct Entry {
    Pins pins;
    std::string key;  ///< What the pins cover of the inputs that it was compiled for.
    Program program;
  };

  void check(Views inputs) const;
  std::string key_of(const Pins& pins, Views inputs, void* queue) const;

  const ModelProto model_;
  const std::vector<ModelPort> ports_;
  const Pins first_pins_;
  const Device device_;
  const CompileOptions options_;
  const size_t capacity_;
  std::mutex mutex_;
  std::list<Entry> entries_;  ///< The most recent first.
};

}  // namespace kiln::onnx

#include <nanobind/stl/filesystem.h>

#include <kiln/onnx.hpp>

#include "arrays.hpp"

namespace kiln::python {
namespace {

using onnx::Model;

nb::list describe(const std::vector<onnx::ModelPort>& ports) {
  nb::list list;
  for (const onnx::ModelPort& port : ports) {
    nb::list size_names;
    for (const std::string& name : port.size_names) size_names.append(to_text(name));
    list.append(nb::make_tuple(to_text(port.name), port.dtype, port.shape, size_names));
  }
  return list;
}

}  // namespace

void bind_onnx(nb::module_& module) {
  module.def("onnx_operators", onnx::operators);

  nb::class_<Model>(module, "Model")
      .def_static("load",
                  [](const std::filesystem::path& path, const std::string& device, const CompileOptions& options) {
                    return without_gil([&] { return Model::load(path, Device::parse(device), options); });
                  })
      .def_static("parse",
                  [](const nb::bytes& file, const std::string& device, const CompileOptions& options) {
                    const std::span bytes(static_cast<const std::byte*>(file.data()), file.size());
                    return without_gil([&] { return Model::parse(bytes, Device::parse(device), options); });
                  })
      .def("inputs", [](const Model& model) { return describe(model.inputs()); })
      .def("outputs", [](const Model& model) { return describe(model.outputs()); })
      .def("metadata",
           [](const Model& model) {
             nb::dict entries;
             for (const auto& [key, value] : model.metadata()) entries[to_text(key)] = to_text(value);
             return entries;
           })
      .def("program",
           [](const Model& model, nb::handle objects) {
             const Arrays inputs(objects, Arrays::Access::read);
             return without_gil([&] { return model.program(inputs.views(), inputs.queue()); });
           })
      .def("run", [](const Model& model, nb::handle objects) {
        const Arrays inputs(objects, Arrays::Access::read);
        const Program program = without_gil([&] { return model.program(inputs.views(), inputs.queue()); });
        return run(program, inputs, nb::none(), run_options(program, inputs, true));
      });
}

}  // namespace kiln::python

#include <nanobind/stl/pair.h>

#include <exception>
#include <kiln/device.hpp>

#include "bindings.hpp"

namespace kiln::python {
namespace {

void translate(const std::exception_ptr& thrown, void* error_class) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    constexpr const char* kinds[] = {"invalid", "unsupported", "out_of_memory"};
    const nb::handle type = static_cast<PyObject*>(error_class);
    PyErr_SetObject(type.ptr(), type(to_text(error.what()), kinds[static_cast<int>(error.kind())]).ptr());
  }
}

}  // namespace
}  // namespace kiln::python

NB_MODULE(_core, module) {
  using namespace kiln::python;
  nb::set_leak_warnings(false);  // The library never prints unasked.
  nb::object error_class = nb::module_::import_("kiln._errors").attr("Error");
  nb::register_exception_translator(translate, error_class.release().ptr());

  module.attr("version") = to_text(kiln::version());
  module.def("system_info", kiln::system_info);
  module.def("devices", [] {
    std::vector<std::string> names;
    for (const kiln::Device device : without_gil(kiln::devices)) names.push_back(device.name());
    return names;
  });
  module.def("synchronize",
             [](const std::string& device) { without_gil([&] { kiln::synchronize(kiln::Device::parse(device)); }); });
  bind_arrays(module);
  bind_graph(module);
  bind_operators(module);
  bind_control(module);
  bind_program(module);
  bind_dispatcher(module);
  bind_onnx(module);
}

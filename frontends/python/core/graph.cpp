#include <cstring>
#include <kiln/graph.hpp>
#include <map>

#include "arrays.hpp"

namespace kiln::python {
namespace {

bool same_elements(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         (a.size() == 0 || std::memcmp(a.data(), b.data(), a.size() * size_of(a.dtype())) == 0);
}

/// A graph in which an array that is used many times, as in an unrolled loop, is one constant.
struct TracedGraph : Graph {
  Value constant_from(nb::handle object) {
    Arrays array;
    array.add(object);
    const View& view = array.views()[0];
    synchronize(view.device, array.queue());
    Tensor elements = Tensor::copy_of(view);
    const auto [first, last] = constants_by_address.equal_range(view.data);
    for (auto earlier = first; earlier != last; ++earlier)
      if (const auto held = earlier->second.constant(); held && same_elements(*held, elements)) return earlier->second;
    return constants_by_address.emplace(view.data, constant(std::move(elements)))->second;
  }

  std::multimap<const void*, Value> constants_by_address;
};

}  // namespace

void bind_graph(nb::module_& module) {
  module.attr("dynamic") = dynamic;

  nb::class_<Value>(module, "Value")
      .def(nb::init<>())
      .def_prop_ro("dtype", &Value::dtype)
      .def_prop_ro("shape", &Value::shape);

  nb::class_<TracedGraph>(module, "Graph")
      .def(nb::init<>())
      .def("input", &TracedGraph::input)
      .def("constant", &TracedGraph::constant_from, nb::arg().none())
      .def("scalar", &TracedGraph::scalar)
      .def("output", &TracedGraph::output)
      .def("set_label", &TracedGraph::set_label)
      // Another thread could reach a graph that its user keeps, so that one is compiled with the GIL.
      .def("compile", [](const TracedGraph& graph, const std::string& device,
                         const CompileOptions& options) { return compile(graph, Device::parse(device), options); })
      .def("compile_and_empty", [](TracedGraph& graph, const std::string& device, const CompileOptions& options) {
        graph.constants_by_address.clear();
        return without_gil([&] { return compile(std::move(graph), Device::parse(device), options); });
      });
}

}  // namespace kiln::python

#include "arrays.hpp"

namespace kiln::python {
namespace {

nb::list describe(const std::vector<Port>& ports) {
  nb::list list;
  for (const Port& port : ports) list.append(nb::make_tuple(to_text(port.name), port.dtype, port.shape));
  return list;
}

/// In the order of kiln.Step's fields.
nb::list describe(const std::vector<StepInfo>& steps) {
  nb::list list;
  for (const StepInfo& step : steps)
    list.append(nb::make_tuple(step.nest, step.operators, to_text(step.label), step.problem, step.plan, step.tasks,
                               step.flops, step.bytes, step.start, step.seconds));
  return list;
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::class_<CompileOptions>(module, "CompileOptions")
      .def(nb::init<int, bool, bool, bool, bool, bool, std::string>(), nb::arg("threads") = 0,
           nb::arg("direct_arithmetic") = false, nb::arg("keep_channels_last") = false,
           nb::arg("flush_denormals") = false, nb::arg("allow_tf32") = false, nb::arg("tune") = false,
           nb::arg("strategy") = "");

  nb::class_<Program>(module, "Program")
      .def("device", [](const Program& program) { return program.device().name(); })
      .def("is_captured", &Program::is_captured)
      .def("inputs", [](const Program& program) { return describe(program.inputs()); })
      .def("outputs", [](const Program& program) { return describe(program.outputs()); })
      .def(
          "run",
          [](const Program& program, nb::handle objects, nb::handle outputs) {
            const Arrays inputs(objects, Arrays::Access::read);
            return run(program, inputs, outputs, run_options(program, inputs, true));
          },
          nb::arg(), nb::arg().none())
      .def("output_orders",
           [](const Program& program, nb::handle objects) {
             return program.output_orders(Arrays(objects, Arrays::Access::read).views());
           })
      .def("explain",
           [](const Program& program, nb::handle objects) {
             const Arrays inputs(objects, Arrays::Access::read);
             return describe(
                 without_gil([&] { return program.explain(inputs.views(), run_options(program, inputs, true)); }));
           })
      .def(
          "profile",
          [](const Program& program, nb::handle objects, nb::handle outputs) {
            const Arrays inputs(objects, Arrays::Access::read);
            std::vector<StepInfo> steps;
            RunOptions options = run_options(program, inputs, true);
            options.profile = &steps;
            run(program, inputs, outputs, options);
            return describe(steps);
          },
          nb::arg(), nb::arg("outputs").none() = nb::none());
}

}  // namespace kiln::python

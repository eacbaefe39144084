// <kiln/control.hpp>, <kiln/recurrent.hpp> and <kiln/selection.hpp>, with lists in place of their structs.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <kiln/control.hpp>
#include <kiln/recurrent.hpp>
#include <kiln/selection.hpp>

#include "bindings.hpp"

namespace kiln::python {
namespace {

using Values = std::vector<Value>;
using Lists = std::vector<Values>;

void bind_loops(nb::module_& ops) {
  const auto turn_of = [](const Lists& lists) { return LoopResult{lists.at(0), lists.at(1), lists.at(2).at(0)}; };
  ops.def("scan", [=](const Values& states, const Values& sequences, const std::function<Lists(Values, Values)>& body,
                      bool reverse) {
    const LoopResult result = scan(
        states, sequences, [&](const Values& now, const Values& slices) { return turn_of(body(now, slices)); },
        reverse);
    return Lists{result.states, result.outputs};
  });
  ops.def("loop", [=](const Value& most_turns, const Value& condition, const Values& states,
                      const std::function<Lists(Value, Values)>& body) {
    const LoopResult result = loop(most_turns, condition, states,
                                   [&](const Value& turn, const Values& now) { return turn_of(body(turn, now)); });
    return Lists{result.states, result.outputs};
  });
  ops.def("branch", branch);
}

void bind_recurrent(nb::module_& ops) {
  using Options = RecurrentOptions;
  nb::enum_<Options::Direction>(ops, "Direction")
      .value("forward", Options::Direction::forward)
      .value("reverse", Options::Direction::reverse)
      .value("both", Options::Direction::both);
  nb::enum_<Options::GateOrder>(ops, "GateOrder")
      .value("pytorch", Options::GateOrder::pytorch)
      .value("onnx", Options::GateOrder::onnx);
  for (const auto& [name, layer] : {std::pair("rnn", &rnn), {"lstm", &lstm}, {"gru", &gru}})
    ops.def(
        name, [layer = layer](const Value& x, const Lists& lists, const Values& given, Options::Direction direction,
                              Options::GateOrder order, bool reset_after_product, bool couples_gates,
                              const std::vector<double>& clip, const std::vector<Options::Activation>& activations) {
          std::vector<RecurrentWeights> weights;
          for (const Values& list : lists)
            weights.push_back({list.at(0), list.at(1), list.at(2), list.at(3), list.at(4), list.at(5)});
          const RecurrentResult result =
              layer(x, weights,
                    {given.at(0), given.at(1), given.at(2), given.at(3), direction, order, reset_after_product,
                     couples_gates, clip.empty() ? std::nullopt : std::optional(clip[0]), activations});
          return result.cell ? Values{result.output, result.hidden, result.cell} : Values{result.output, result.hidden};
        });
}

void bind_selection(nb::module_& ops) {
  const auto pair_of = [](const Sorted& sorted) { return std::pair(sorted.values, sorted.indices); };
  ops.def("sort", [=](const Value& x, int axis, bool descending) { return pair_of(sort(x, axis, descending)); });
  ops.def("top_k",
          [=](const Value& x, const Value& k, int axis, bool largest) { return pair_of(top_k(x, k, axis, largest)); });
  ops.def("nonzero", nonzero);
  ops.def("unique", [](const Value& x, int axis, bool sorted) {
    const Unique found = unique(x, axis, sorted);
    return Values{found.values, found.indices, found.inverse, found.counts};
  });
  ops.def("non_max_suppression", [](const Value& boxes, const Value& scores, const Value& most_per_class,
                                    const Value& most_overlap, const Value& threshold) {
    return non_max_suppression(boxes, scores, most_per_class, most_overlap,
                               threshold ? std::optional<Operand>(threshold) : std::nullopt);
  });
}

}  // namespace

void bind_control(nb::module_& module) {
  auto ops = nb::borrow<nb::module_>(module.attr("ops"));
  bind_loops(ops);
  bind_recurrent(ops);
  bind_selection(ops);
}

}  // namespace kiln::python

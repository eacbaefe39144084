#include "import.hpp"

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "node.hpp"
#include "shapes.hpp"

namespace kiln::onnx {
namespace {

/// A value with what it was computed from, which tells the inputs to pin when it has to be known.
struct Symbol {
  Value value;
  std::vector<const Symbol*> sources;
  bool reads_only_shapes = false;
  std::optional<size_t> model_input;
  bool needs_a_run =
      false;  ///< It follows from a loop's turn or from a shape that depends on data, so no pin tells it.
};

/// Null stands for an input that is left out.
using Symbols = std::vector<const Symbol*>;

struct Scope {
  int64_t opset;
  const Attributes* arguments = nullptr;  ///< In a function: the attributes of the call.
  const Scope* outer = nullptr;           ///< In a subgraph: the scope around it.
  std::unordered_map<std::string_view, const Symbol*> names;

  const Symbol* find(const std::string& name) const {
    if (name.empty()) return nullptr;
    const auto entry = names.find(name);
    return entry != names.end() ? entry->second : outer ? outer->find(name) : nullptr;
  }

  /// Replaces references to the call's attributes, and drops those that the call leaves out.
  Attributes resolve(const Attributes& attributes) const {
    Attributes resolved;
    for (const auto& [name, attribute] : attributes) {
      const auto* reference = std::get_if<AttributeReference>(&attribute);
      if (!reference)
        resolved.emplace(name, attribute);
      else if (arguments && arguments->contains(reference->name))
        resolved.emplace(name, arguments->at(reference->name));
    }
    return resolved;
  }
};

/// The model's inputs that the symbols follow from: by their elements alone, or through shapes as well.
std::vector<size_t> inputs_behind(Symbols pending, bool through_shapes) {
  std::vector<size_t> inputs;
  std::unordered_set<const Symbol*> seen;
  while (!pending.empty()) {
    const Symbol* symbol = pending.back();
    pending.pop_back();
    if (!symbol || !seen.insert(symbol).second) continue;
    if (symbol->model_input) inputs.push_back(*symbol->model_input);
    if (through_shapes || !symbol->reads_only_shapes)
      pending.insert(pending.end(), symbol->sources.begin(), symbol->sources.end());
  }
  return inputs;
}

struct NeedsPins {
  Pins pins;
};

class Importer {
 public:
  Importer(const ModelProto& model, const Pins& pins) : model_(model), pins_(pins) {}

  Graph run(const std::vector<ModelPort>& ports, Views actual) {
    Symbols inputs;
    for (size_t i = 0; i < ports.size(); ++i) {
      const Dims shape = pins_[i] == Pin::none   ? ports[i].shape
                         : pins_[i] == Pin::rank ? Dims::filled(actual[i].shape.size(), dynamic)
                                                 : actual[i].shape;
      inputs_.push_back(graph_.input(ports[i].name, ports[i].dtype, shape));
      inputs.push_back(add({pins_[i] == Pin::elements ? graph_.constant(actual[i]) : inputs_.back(), {}, false, i}));
    }
    const Symbols outputs = import_graph(model_.graph, {model_.opset}, inputs);
    graph_.set_label({});
    for (size_t i = 0; i < outputs.size(); ++i) graph_.output(outputs[i]->value, model_.graph.outputs[i].name);
    return graph_;
  }

 private:
  const Symbol* add(Symbol symbol) {
    for (const Symbol* source : symbol.sources) symbol.needs_a_run |= source && source->needs_a_run;
    return &symbols_.emplace_back(std::move(symbol));
  }

  Symbols import_graph(const GraphProto& graph, Scope scope, const Symbols& inputs) {
    if (inputs.size() > graph.inputs.size())
      invalid("it is given {} inputs; expected at most {}", inputs.size(), graph.inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) scope.names[graph.inputs[i].name] = inputs[i];
    for (const auto& [name, tensor] : graph.initializers)
      scope.names[name] = add({graph_.constant(model_.tensors[tensor.index])});
    for (const NodeProto& node : graph.nodes) within(node.describe(), [&] { import_node(node, scope); });
    Symbols outputs;
    for (const ValueInfo& output : graph.outputs) {
      outputs.push_back(scope.find(output.name));
      if (!outputs.back()) invalid("output {:?} has no value", output.name);
    }
    return outputs;
  }

  void import_node(const NodeProto& node, Scope& scope) {
    Symbols inputs;
    for (const std::string& name : node.inputs) inputs.push_back(scope.find(name));
    Attributes attributes = scope.resolve(node.attributes);
    Symbols outputs;
    if (const auto entry = model_.functions.find(node.id()); entry != model_.functions.end()) {
      const FunctionProto& function = entry->second;
      attributes.insert(function.defaults.begin(), function.defaults.end());
      outputs = import_graph(function.body, {function.opset, &attributes}, inputs);
    } else {
      outputs = convert(node, attributes, scope, inputs);
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      if (i >= outputs.size() || !outputs[i]) unsupported("its output {}, {:?}, is not supported", i, node.outputs[i]);
      scope.names[node.outputs[i]] = outputs[i];
    }
  }

  Symbols convert(const NodeProto& node, const Attributes& attributes, const Scope& scope, const Symbols& inputs) {
    Symbols sources = inputs;
    const auto import = [&](const GraphProto& subgraph, const std::vector<Value>& values) {
      if (subgraph.inputs.size() != values.size())
        invalid("its subgraph has {} inputs; expected {}", subgraph.inputs.size(), values.size());
      // A body is imported again when the shapes of its states change.
      if ((subgraph_nodes_ += std::ssize(subgraph.nodes) + 1) > max_nodes)
        unsupported("the model's subgraphs expand to more than {} nodes", max_nodes);
      const Symbol* origin = add({{}, inputs, false, {}, true});
      Symbols parameters;
      for (const Value& value : values) parameters.push_back(add({value, {origin}}));
      const Symbols outputs = import_graph(subgraph, {scope.opset, scope.arguments, &scope}, parameters);
      sources.insert(sources.end(), outputs.begin(), outputs.end());
      return values_of(outputs);
    };
    const auto can_know = [&](int input) {
      try {
        return !inputs[input]->needs_a_run && !pins_for({input}, inputs).empty();
      } catch (const Error&) {
        return false;
      }
    };
    graph_.set_label(node.label());
    Results results;
    try {
      results = converters().at(node.qualified_type())(Node(node, attributes, model_.tensors, scope.opset, graph_,
                                                            values_of(inputs), {import, can_know}, remembered_));
    } catch (const NotKnownYet& need) {
      throw NeedsPins{pins_for(need, inputs)};
    }
    // The outputs share one list of sources, so that memory stays linear in the size of the file.
    const Symbol* origin =
        add({{}, std::move(sources), node.type == "Shape" || node.type == "Size", {}, selection_.contains(node.type)});
    Symbols outputs;
    for (const Value& value : results) outputs.push_back(value ? add({value, {origin}}) : nullptr);
    return outputs;
  }

  static std::vector<Value> values_of(const Symbols& symbols) {
    std::vector<Value> values;
    for (const Symbol* symbol : symbols) values.push_back(symbol ? symbol->value : Value());
    return values;
  }

  /// The least further pinning that may make a node's need known.
  Pins pins_for(const NotKnownYet& need, const Symbols& operands) const {
    const auto is_short_list = [&](size_t input) {
      const Dims shape = inputs_[input].shape();
      return shape.empty() || (shape.size() == 1 && shape[0] <= max_pinned_elements);
    };
    const Symbols roots = need.input ? Symbols{operands[*need.input]} : operands;
    Pins pins = pins_;
    if (need.input) {
      for (const size_t input : inputs_behind(roots, false)) {
        if (!is_short_list(input))
          unsupported("its input {} must be known before the model runs, but depends on the elements of {:?}",
                      *need.input, model_.graph.inputs[input].name);
        pins[input] = Pin::elements;
      }
      if (pins != pins_) return pins;
    }
    const std::vector<size_t> inputs = inputs_behind(roots, true);
    for (const size_t input : inputs)
      if (!is_static(inputs_[input].shape())) pins[input] = std::max(pins[input], Pin::shape);
    if (pins != pins_) return pins;
    for (const size_t input : inputs)
      if (is_short_list(input) && !is_float(inputs_[input].dtype())) pins[input] = Pin::elements;
    if (pins != pins_) return pins;
    unsupported("it needs {} that is not known before the model runs", need.input ? "an input" : "a size");
  }

  const ModelProto& model_;
  const Pins& pins_;
  Graph graph_;
  std::vector<Value> inputs_;
  std::deque<Symbol> symbols_;
  Remembered remembered_;
  const Converters selection_ = selection_converters();
  int64_t subgraph_nodes_ = 0;
};

}  // namespace

std::variant<Graph, Pins> import_model(const ModelProto& model, const std::vector<ModelPort>& ports, const Pins& pins,
                                       Views actual) {
  try {
    return Importer(model, pins).run(ports, actual);
  } catch (const NeedsPins& need) {
    return need.pins;
  }
}

}  // namespace kiln::onnx

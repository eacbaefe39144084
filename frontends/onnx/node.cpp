#include "node.hpp"

#include <algorithm>
#include <kiln/onnx.hpp>

#include "shapes.hpp"
#include "tensors.hpp"

namespace kiln::onnx {

Node::Node(const NodeProto& proto, const Attributes& attributes, const std::vector<Tensor>& tensors, int64_t opset,
           Graph graph, std::vector<Value> inputs, Inliner inliner, Remembered& remembered)
    : proto_(proto),
      attributes_(attributes),
      tensors_(tensors),
      opset_(opset),
      graph_(std::move(graph)),
      inputs_(std::move(inputs)),
      inliner_(std::move(inliner)),
      remembered_(remembered) {}

Value Node::operator[](int input) const {
  Value value = optional(input);
  if (!value) invalid("input {} is required, but is left out", input);
  return value;
}

Value Node::input(int input, int rank) const {
  Value value = (*this)[input];
  if (value.rank() != rank) invalid("input {} has shape {}; expected {} axes", input, to_string(value.shape()), rank);
  return value;
}

std::vector<Value> Node::inputs() const { return inputs_.empty() ? std::vector{(*this)[0]} : inputs_from(0); }

std::vector<Value> Node::inputs_from(int first) const {
  std::vector<Value> values;
  for (int input = first; input < std::ssize(inputs_); ++input) values.push_back((*this)[input]);
  return values;
}

Value Node::sizes(int input) const {
  Value list = (*this)[input];
  if (list.rank() == 0) list = unsqueeze(list, {0});
  if (list.rank() != 1 || !is_integer(list.dtype()))
    invalid("input {} is {} {}; expected a list of integers", input, name_of(list.dtype()), to_string(list.shape()));
  static_shape(list);
  return cast(list, s64);
}

std::vector<int64_t> Node::known_integers(int input) const {
  const Value value = (*this)[input];
  if (!is_static(value.shape())) throw NotKnownYet{input};
  const int64_t count = element_count(value.shape());
  if (count == 0) return {};
  if (count > max_rank) invalid("input {} has {} elements; expected at most {}", input, count, max_rank);
  const std::optional<Tensor> elements = cast(value, s64).constant();
  if (!elements) throw NotKnownYet{input};
  return {elements->data<int64_t>(), elements->data<int64_t>() + count};
}

int64_t Node::known_integer(int input) const {
  const std::vector<int64_t> elements = known_integers(input);
  if (elements.size() != 1) invalid("input {} has {} elements; expected 1", input, elements.size());
  return elements[0];
}

std::vector<int64_t> Node::known_integers(std::string_view attribute, int input) const {
  return optional(input) ? known_integers(input) : integers(attribute);
}

template <class T>
T Node::attribute(std::string_view name, std::string_view expected, std::optional<T> fallback) const {
  const auto entry = attributes_.find(name);
  if (entry == attributes_.end()) {
    if (!fallback) invalid("attribute {} is required, but is left out", name);
    return *fallback;
  }
  const T* value = std::get_if<T>(&entry->second);
  if (!value) invalid("attribute {} has the wrong type; expected {}", name, expected);
  return *value;
}

int64_t Node::integer(std::string_view name, std::optional<int64_t> fallback) const {
  return attribute(name, "an integer", fallback);
}

int64_t Node::positive(std::string_view name, std::optional<int64_t> fallback) const {
  const int64_t value = integer(name, fallback);
  if (value < 1 || value > INT32_MAX) invalid("attribute {} is {}; expected 1 to {}", name, value, INT32_MAX);
  return value;
}

double Node::number(std::string_view name, std::optional<float> fallback) const {
  return attribute(name, "a float", fallback);
}

std::string Node::text(std::string_view name, std::optional<std::string> fallback) const {
  return attribute(name, "a string", std::move(fallback));
}

std::vector<int64_t> Node::integers(std::string_view name) const {
  return attribute(name, "a list of integers", std::optional(std::vector<int64_t>()));
}

std::vector<float> Node::numbers(std::string_view name) const {
  return attribute(name, "a list of floats", std::optional(std::vector<float>()));
}

std::vector<std::string> Node::texts(std::string_view name) const {
  return attribute(name, "a list of strings", std::optional(std::vector<std::string>()));
}

int Node::axis(int rank, std::optional<int64_t> fallback) const { return from_front(integer("axis", fallback), rank); }

DType Node::dtype(std::string_view name, std::optional<DType> fallback) const {
  return fallback && integer(name, 0) == 0 ? *fallback : dtype_from_code(integer(name));
}

Value Node::tensor(std::string_view name) const {
  return graph().constant(tensors_[attribute<TensorIndex>(name, "a tensor", {}).index]);
}

std::vector<Value> Node::inline_graph(std::string_view name, const std::vector<Value>& inputs) const {
  return inliner_.import(*attribute<std::shared_ptr<GraphProto>>(name, "a graph", {}), inputs);
}

int Node::choice(std::string_view name, std::initializer_list<std::string_view> choices) const {
  const std::string value = text(name, std::string(*choices.begin()));
  if (const auto* found = std::ranges::find(choices, value); found != choices.end())
    return static_cast<int>(found - choices.begin());
  std::string list;
  for (const std::string_view choice : choices) list += fmt::format("{}{:?}", list.empty() ? "" : ", ", choice);
  unsupported("{} {:?} is not supported; Kiln has {}", name, value, list);
}

Results Node::convert_as(const std::string& type, std::vector<Value> inputs, int64_t opset) const {
  const NodeProto other{.type = type, .outputs = proto_.outputs};
  return converters().at(type)(
      Node(other, attributes_, tensors_, opset, graph_, std::move(inputs), inliner_, remembered_));
}

Value Node::remembered(const Value& source, int64_t number, const std::function<Value()>& make) const {
  Value& value = remembered_[{source.node(), number}];
  if (!value) value = make();
  return value;
}

const Converters& converters() {
  static const Converters all = [] {
    Converters merged;
    for (const auto family :
         {elementwise_converters, movement_converters, control_converters, selection_converters, recurrent_converters,
          generator_converters, reduction_converters, normalization_converters, window_converters, sampling_converters,
          spectrum_converters, product_converters, attention_converters, quantization_converters})
      merged.merge(family());
    return merged;
  }();
  return all;
}

std::vector<std::string> operators() {
  std::vector<std::string> names;
  for (const auto& [name, converter] : converters()) names.emplace_back(name);
  return names;
}

}  // namespace kiln::onnx

// What a converter, which builds one ONNX operator from Kiln's, has to work with.
#pragma once

#include <functional>
#include <kiln/ops.hpp>

#include "errors.hpp"
#include "proto.hpp"

namespace kiln::onnx {

/// Thrown when a converter needs more than the file says. The importer then specializes on the model's inputs.
struct NotKnownYet {
  std::optional<int> input;  ///< The input whose elements are needed; if there is none, a size is.
};

struct Results;
/// By a value's node, and a number that tells what was made of it.
using Remembered = std::map<std::pair<int, int64_t>, Value>;

class Node {
 public:
  /// What the importer does for operators that hold subgraphs.
  struct Inliner {
    /// Imports a subgraph in this node's scope, and returns its outputs.
    std::function<std::vector<Value>(const GraphProto&, const std::vector<Value>& inputs)> import;
    std::function<bool(int input)> can_know;
  };

  Node(const NodeProto& proto, const Attributes& attributes, const std::vector<Tensor>& tensors, int64_t opset,
       Graph graph, std::vector<Value> inputs, Inliner inliner, Remembered& remembered);

  const std::string& type() const { return proto_.type; }
  int64_t opset() const { return opset_; }
  Graph graph() const { return graph_; }
  int output_count() const { return static_cast<int>(proto_.outputs.size()); }
  bool wants(int output) const { return output < output_count() && !proto_.outputs[output].empty(); }

  // Inputs

  Value operator[](int input) const;
  /// Also checks the rank.
  Value input(int input, int rank) const;
  /// No value if it is left out.
  Value optional(int input) const { return input < std::ssize(inputs_) ? inputs_[input] : Value(); }
  /// At least one, with none left out.
  std::vector<Value> inputs() const;
  std::vector<Value> inputs_from(int first) const;
  /// An input of one element, as rank 0.
  Value scalar(int input) const { return reshape((*this)[input], Dims()); }
  /// An input as an s64 list of static length.
  Value sizes(int input) const;
  /// The elements of an input, which the importer must know.
  std::vector<int64_t> known_integers(int input) const;
  int64_t known_integer(int input) const;
  /// Whether specializing the model further may make an input known.
  bool can_know(int input) const { return inliner_.can_know(input); }
  /// A list that was an attribute in older opsets and is an input now. Empty if there is neither.
  std::vector<int64_t> known_integers(std::string_view attribute, int input) const;

  // Attributes. With no fallback, one is required.

  bool has(std::string_view name) const { return attributes_.contains(name); }
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = {}) const;
  bool flag(std::string_view name, bool fallback = false) const { return integer(name, fallback) != 0; }
  int64_t positive(std::string_view name, std::optional<int64_t> fallback = {}) const;
  double number(std::string_view name, std::optional<float> fallback = {}) const;
  std::string text(std::string_view name, std::optional<std::string> fallback = {}) const;
  /// Empty if there is none.
  std::vector<int64_t> integers(std::string_view name) const;
  std::vector<float> numbers(std::string_view name) const;
  std::vector<std::string> texts(std::string_view name) const;
  /// The attribute "axis", counted from the front of `rank` axes.
  int axis(int rank, std::optional<int64_t> fallback = {}) const;
  /// An element type, given by its code. 0 stands for the fallback.
  DType dtype(std::string_view name, std::optional<DType> fallback = {}) const;
  Value tensor(std::string_view name) const;
  std::vector<Value> inline_graph(std::string_view name, const std::vector<Value>& inputs = {}) const;
  /// The position of a text attribute's value among `choices`, of which the first is the default.
  int choice(std::string_view name, std::initializer_list<std::string_view> choices) const;

  /// What another operator gives for other inputs, with this node's attributes.
  Results convert_as(const std::string& type, std::vector<Value> inputs, int64_t opset) const;
  /// What `make` gives, computed once for all the nodes that ask with the same value and number.
  Value remembered(const Value& source, int64_t number, const std::function<Value()>& make) const;

 private:
  template <class T>
  T attribute(std::string_view name, std::string_view expected, std::optional<T> fallback) const;

  const NodeProto& proto_;
  const Attributes& attributes_;
  const std::vector<Tensor>& tensors_;
  int64_t opset_;
  Graph graph_;
  std::vector<Value> inputs_;
  Inliner inliner_;
  Remembered& remembered_;
};

/// A node's outputs, in order. Those that it does not want may be left out.
struct Results : std::vector<Value> {
  using vector::vector;
  Results(std::vector<Value> values) : vector(std::move(values)) {}
  Results(const Value& value) : vector{value} {}
};

using Converter = Results (*)(const Node&);
using Converters = std::map<std::string_view, Converter>;

/// One for each file in operators/.
Converters elementwise_converters();
Converters movement_converters();
Converters control_converters();
Converters selection_converters();
Converters recurrent_converters();
Converters generator_converters();
Converters reduction_converters();
Converters normalization_converters();
Converters window_converters();
Converters sampling_converters();
Converters spectrum_converters();
Converters product_converters();
Converters attention_converters();
Converters quantization_converters();

/// The strides, dilations and padding of a convolution or a pool.
Window window_of(const Node& node);

/// All of them, by NodeProto::qualified_type.
const Converters& converters();

}  // namespace kiln::onnx

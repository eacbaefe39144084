// The parts of an ONNX file that Kiln uses.
#pragma once

#include <kiln/tensor.hpp>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

namespace kiln::onnx {

/// How deep subgraphs and calls of functions may nest.
inline constexpr int max_nesting = 64;
/// The most nodes in a model, with its functions expanded.
inline constexpr int64_t max_nodes = 1'000'000;

struct GraphProto;

/// A position in ModelProto::tensors.
struct TensorIndex {
  size_t index;
};

/// Inside a function, the name of one of its caller's attributes.
struct AttributeReference {
  std::string name;
};

/// The first alternative stands for the kinds that no operator of Kiln's reads.
using Attribute = std::variant<std::monostate, float, int64_t, std::string, std::vector<float>, std::vector<int64_t>,
                               std::vector<std::string>, TensorIndex, std::shared_ptr<GraphProto>, AttributeReference>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

/// Domain, name and overload. ONNX's own domain is empty.
using OperatorId = std::tuple<std::string, std::string, std::string>;

struct NodeProto {
  std::string name, domain, type, overload;
  std::vector<std::string> inputs, outputs;  ///< An empty name stands for one that is left out.
  Attributes attributes;

  OperatorId id() const { return {domain, type, overload}; }
  /// Its type, after any domain but ONNX's own.
  std::string qualified_type() const { return domain.empty() ? type : domain + "." + type; }
  /// Its name or, failing that, its first output's.
  const std::string& label() const { return name.empty() && !outputs.empty() ? outputs[0] : name; }
  /// Such as `"Conv" node "stem"`.
  std::string describe() const;
};

struct ValueInfo {
  std::string name;
  bool is_tensor = true;
  int64_t type_code = 0;
  std::optional<Dims> shape;
  std::vector<std::string> size_names;
};

struct GraphProto {
  std::vector<NodeProto> nodes;
  std::map<std::string, TensorIndex> initializers;
  std::vector<ValueInfo> inputs;  ///< Only those with no initializer.
  std::vector<ValueInfo> outputs;
};

struct FunctionProto {
  GraphProto body;
  Attributes defaults;
  int64_t opset = 0;
};

struct ModelProto {
  GraphProto graph;
  int64_t opset = 0;  ///< Of ONNX's own domain; 0 if it is not imported.
  std::map<OperatorId, FunctionProto> functions;
  std::map<std::string, std::string> metadata;
  std::vector<Tensor> tensors;
};

/// Leaves `tensors` empty and lists their messages, so that a model can be refused before its weights are read.
ModelProto parse_model(std::string_view bytes, std::vector<std::string_view>& tensor_messages);

}  // namespace kiln::onnx

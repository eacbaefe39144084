#include "proto.hpp"

#include <algorithm>

#include "errors.hpp"
#include "wire.hpp"

namespace kiln::onnx {
namespace {

std::string parse_domain(std::string_view domain) { return std::string(domain == "ai.onnx" ? "" : domain); }

void parse_opset(std::string_view message, int64_t& opset) {
  if (parse_domain(find_bytes(message, 1)).empty()) opset = find_integer(message, 2, 0);
}

ValueInfo parse_value_info(std::string_view message) {
  ValueInfo info{std::string(find_bytes(message, 1))};
  const std::string_view type = find_bytes(message, 2);
  for (const uint32_t other_kind : {4, 5, 8, 9}) info.is_tensor &= find_bytes(type, other_kind).empty();
  const std::string_view tensor_type = find_bytes(type, 1);
  info.type_code = find_integer(tensor_type, 1, 0);
  const std::string_view shape = find_bytes(tensor_type, 2);
  if (!shape.data()) return info;  // An empty shape, unlike an absent one, is a scalar's.
  info.shape.emplace();
  for (auto reader = fields_of(shape); reader.next(1, protozero::pbf_wire_type::length_delimited);) {
    const std::string_view axis = get_bytes(reader);
    if (info.shape->size() == max_rank) unsupported("{:?} has more than {} axes", info.name, max_rank);
    info.shape->push_back(std::max(find_integer(axis, 1, dynamic), dynamic));
    info.size_names.emplace_back(find_bytes(axis, 2));
  }
  return info;
}

class Parser {
 public:
  explicit Parser(std::vector<std::string_view>& tensor_messages) : tensor_messages_(tensor_messages) {}

  ModelProto model(std::string_view message) {
    ModelProto model;
    bool has_graph = false;
    bool has_opset = false;
    for (auto reader = fields_of(message); reader.next();) {
      switch (reader.tag_and_type()) {
        case bytes_field(7):
          model.graph = graph(get_bytes(reader), 0);
          has_graph = true;
          break;
        case bytes_field(8):
          parse_opset(get_bytes(reader), model.opset);
          has_opset = true;
          break;
        case bytes_field(14): model.metadata.insert(parse_entry(get_bytes(reader))); break;
        case bytes_field(25): model.functions.insert(function(get_bytes(reader))); break;
        default: reader.skip();
      }
    }
    if (!has_graph) invalid("this is not an ONNX model, or is truncated: it holds no graph");
    if (!has_opset) invalid("the model is truncated or damaged: it imports no opset");
    return model;
  }

 private:
  GraphProto graph(std::string_view message, int depth) {
    if (depth > max_nesting) unsupported("subgraphs nest more than {} deep", max_nesting);
    GraphProto graph;
    for (auto reader = fields_of(message); reader.next();) {
      switch (reader.tag_and_type()) {
        case bytes_field(1): graph.nodes.push_back(node(get_bytes(reader), depth)); break;
        case bytes_field(5): {
          const std::string_view initializer = get_bytes(reader);
          graph.initializers.insert_or_assign(std::string(find_bytes(initializer, 8)), tensor(initializer));
          break;
        }
        case bytes_field(11): graph.inputs.push_back(parse_value_info(get_bytes(reader))); break;
        case bytes_field(12): graph.outputs.push_back(parse_value_info(get_bytes(reader))); break;
        case bytes_field(15): unsupported("sparse initializers are not supported");
        default: reader.skip();
      }
    }
    // Before version 4 of the format, every initializer had to be listed as an input.
    std::erase_if(graph.inputs, [&](const ValueInfo& input) { return graph.initializers.contains(input.name); });
    return graph;
  }

  NodeProto node(std::string_view message, int depth) {
    if (++node_count_ > max_nodes) unsupported("the model has more than {} nodes", max_nodes);
    NodeProto node;
    for (auto reader = fields_of(message); reader.next();) {
      switch (reader.tag_and_type()) {
        case bytes_field(1): node.inputs.push_back(reader.get_string()); break;
        case bytes_field(2): node.outputs.push_back(reader.get_string()); break;
        case bytes_field(3): node.name = reader.get_string(); break;
        case bytes_field(4): node.type = reader.get_string(); break;
        case bytes_field(5): node.attributes.insert(attribute(get_bytes(reader), depth)); break;
        case bytes_field(7): node.domain = parse_domain(get_bytes(reader)); break;
        case bytes_field(8): node.overload = reader.get_string(); break;
        default: reader.skip();
      }
    }
    return node;
  }

  std::pair<std::string, Attribute> attribute(std::string_view message, int depth) {
    std::string name(find_bytes(message, 1));
    if (const auto reference = find_bytes(message, 21); !reference.empty())
      return {name, AttributeReference{std::string(reference)}};
    float number = 0;
    std::vector<float> numbers;
    std::vector<int64_t> integers;
    std::vector<std::string> texts;
    for (auto reader = fields_of(message); reader.next();) {
      switch (reader.tag_and_type()) {
        case float_field(2): number = reader.get_float(); break;
        case float_field(7): numbers.push_back(reader.get_float()); break;
        case bytes_field(7):
          for (const float value : reader.get_packed_float()) numbers.push_back(value);
          break;
        case varint_field(8):
        case bytes_field(8): for_each_integer(reader, [&](int64_t value) { integers.push_back(value); }); break;
        case bytes_field(9): texts.push_back(reader.get_string()); break;
        default: reader.skip();
      }
    }
    // The declared type decides, since a writer may leave out a value of zero.
    switch (find_integer(message, 20, 0)) {
      case 1: return {name, number};
      case 2: return {name, find_integer(message, 3, 0)};
      case 3: return {name, std::string(find_bytes(message, 4))};
      case 4: return {name, tensor(find_bytes(message, 5))};
      case 5: return {name, std::make_shared<GraphProto>(graph(find_bytes(message, 6), depth + 1))};
      case 6: return {name, std::move(numbers)};
      case 7: return {name, std::move(integers)};
      case 8: return {name, std::move(texts)};
      default: return {name, std::monostate()};
    }
  }

  std::pair<OperatorId, FunctionProto> function(std::string_view message) {
    FunctionProto function;
    for (auto reader = fields_of(message); reader.next();) {
      switch (reader.tag_and_type()) {
        case bytes_field(4): function.body.inputs.push_back({reader.get_string()}); break;
        case bytes_field(5): function.body.outputs.push_back({reader.get_string()}); break;
        case bytes_field(7): function.body.nodes.push_back(node(get_bytes(reader), 0)); break;
        case bytes_field(9): parse_opset(get_bytes(reader), function.opset); break;
        case bytes_field(11): function.defaults.insert(attribute(get_bytes(reader), 0)); break;
        default: reader.skip();
      }
    }
    return {OperatorId(parse_domain(find_bytes(message, 10)), find_bytes(message, 1), find_bytes(message, 13)),
            std::move(function)};
  }

  TensorIndex tensor(std::string_view message) {
    tensor_messages_.push_back(message);
    return {tensor_messages_.size() - 1};
  }

  std::vector<std::string_view>& tensor_messages_;
  int64_t node_count_ = 0;
};

}  // namespace

std::string NodeProto::describe() const { return fmt::format("{:?} node {:?}", type, label()); }

ModelProto parse_model(std::string_view bytes, std::vector<std::string_view>& tensor_messages) {
  if (bytes.empty()) invalid("this is not an ONNX model: it is empty");
  if (bytes.starts_with("version https://git-lfs"))
    invalid("this is a Git LFS pointer, not the model itself: fetch that with `git lfs pull`");
  if (bytes.starts_with("PK\3\4"))
    invalid("this is not an ONNX model: it is a zip archive, as PyTorch checkpoints are");
  try {
    return Parser(tensor_messages).model(bytes);
  } catch (const protozero::exception& error) {
    // Writers put the format's version first.
    const bool starts_well = bytes[0] == varint_field(1);
    invalid("{} ({})", starts_well ? "the model is truncated or damaged" : "this is not an ONNX model", error.what());
  }
}

}  // namespace kiln::onnx

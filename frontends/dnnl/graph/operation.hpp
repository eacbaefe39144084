// The operations of oneDNN's graph interface.
#pragma once

#include <oneapi/dnnl/dnnl_graph.h>

#include <kiln/graph.hpp>
#include <map>
#include <variant>

#include "layout.hpp"

namespace kiln::dnnl {
using Logical = dnnl_graph_logical_tensor_t;
using Operation = dnnl_graph_op;

/// Whether its rank and all its sizes are known.
bool has_shape(const Logical& tensor);
Dims shape_of(const Logical& tensor);
/// Row-major, unless it has strides that are all known.
Layout layout_of(const Logical& tensor);
void set_layout(Logical& tensor, const Layout& layout);

bool is_supported(const Operation& operation);
/// Its results, for inputs of any type. Floats stay f32 until something rounds them.
std::vector<Value> translate(const Operation& operation, const std::vector<Value>& inputs);

}  // namespace kiln::dnnl

struct dnnl_graph_op {
  size_t id;
  dnnl_graph_op_kind_t kind;
  std::string name;
  std::vector<kiln::dnnl::Logical> inputs, outputs;
  /// Booleans are whole numbers here.
  std::map<dnnl_graph_op_attr_t, std::variant<std::vector<int64_t>, std::vector<float>, std::string>> attributes;
};

struct dnnl_graph_tensor {
  kiln::dnnl::Logical logical;
  dnnl_engine_t engine;
  void* data;
  kiln::Tensor owned;
};

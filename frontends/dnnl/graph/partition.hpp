#pragma once

#include "graph/operation.hpp"

/// Operations that become one Kiln program, in an order in which they can be computed.
struct dnnl_graph_partition {
  size_t id;
  dnnl_engine_kind_t engine_kind;
  std::vector<kiln::dnnl::Operation> operations;
  std::vector<kiln::dnnl::Logical> inputs, outputs;

  bool is_supported() const { return engine_kind == dnnl_cpu && kiln::dnnl::is_supported(operations[0]); }
};

// A graph's inputs and outputs in oneDNN's layouts. A blocked layout is a strided view of higher rank.
#pragma once

#include <kiln/graph.hpp>

#include "layout.hpp"

namespace kiln::dnnl {

DType dtype_of(dnnl_data_type_t type);
/// The largest number of e8m0 that is not above x, in f32.
Value power_below(const Value& x);

class Ports {
 public:
  /// An input, as a value of the layout's own sizes and type. Powers of two (e8m0) come as f32.
  Value read(const Layout& layout);
  /// Converts the value to the layout's type, and fills its padding with zeros.
  void write(const Layout& layout, const Value& value);

  Graph graph;
  std::vector<View> inputs, outputs;  ///< They have no data, and each starts at its layout's offset.
};

}  // namespace kiln::dnnl

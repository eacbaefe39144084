#include <kiln/graph.hpp>

#include "ops/host.hpp"
#include "ops/network.hpp"

namespace kiln {
namespace {

const ops::Node& node_of(const Value& value) {
  require(static_cast<bool>(value), "this Value is empty");
  return value.network()->at(value.node());
}

}  // namespace

DType Value::dtype() const { return node_of(*this).type.dtype; }
Dims Value::shape() const { return node_of(*this).type.shape; }

Graph Value::graph() const {
  node_of(*this);
  return Graph(network_);
}

std::optional<Tensor> Value::constant() const { return node_of(*this).constant; }

Graph::Graph() : network_(std::make_shared<ops::Network>()) {}

Value Graph::input(std::string name, DType dtype, const Dims& shape) {
  Dims known = shape;
  for (int64_t& size : known) {
    require(size >= dynamic, "input '{}' has the shape {}, expected sizes of 0 or more, or `dynamic`", name, shape);
    size = std::abs(size);
  }
  element_count(known);
  return {network_, network_->add_input(std::move(name), {dtype, shape})};
}

Value Graph::constant(const View& elements) { return constant(Tensor::copy_of(elements)); }

Value Graph::constant(Tensor elements) {
  const View& view = elements.view();
  const bool row_major = view.strides == row_major_strides(view.shape);
  const bool shareable = view.device == Device::cpu() && view.data && row_major;
  return {network_, network_->add_constant(shareable ? std::move(elements) : Tensor::copy_of(view))};
}

Value Graph::scalar(double value, DType dtype) { return constant(ops::scalar_tensor(value, dtype)); }

void Graph::output(const Value& value, std::string name) {
  node_of(value);
  require(value.network() == network_, "output '{}' belongs to another graph", name);
  network_->outputs.push_back(
      {name.empty() ? text("output_{}", network_->outputs.size()) : std::move(name), value.node()});
}

void Graph::set_label(std::string label) { network_->label = std::move(label); }

}  // namespace kiln

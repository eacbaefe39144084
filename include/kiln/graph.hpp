#pragma once

#include <kiln/tensor.hpp>
#include <memory>
#include <optional>
#include <string>

namespace kiln {

namespace ops {
class Network;
}
class Graph;

/// A tensor inside a graph: an input, a constant or an operator's result. Its rank is always known.
class KILN_API Value {
 public:
  /// No value: stands for an optional argument that is left out.
  Value() = default;
  Value(std::shared_ptr<ops::Network> network, int node) : network_(std::move(network)), node_(node) {}

  explicit operator bool() const { return network_ != nullptr; }
  DType dtype() const;
  /// Sizes that depend on the inputs are `dynamic`.
  Dims shape() const;
  int rank() const { return shape().size(); }
  Graph graph() const;
  /// The row-major elements, if they follow from constants and static sizes alone.
  std::optional<Tensor> constant() const;

  const std::shared_ptr<ops::Network>& network() const { return network_; }
  int node() const { return node_; }

 private:
  std::shared_ptr<ops::Network> network_;
  int node_ = -1;
};

/// The math to run, built by calling the functions of <kiln/ops.hpp>. Copies refer to the same graph,
/// and one thread at a time may use it.
class KILN_API Graph {
 public:
  Graph();
  explicit Graph(std::shared_ptr<ops::Network> network) : network_(std::move(network)) {}

  /// Declares the next input. Sizes may be `dynamic`.
  Value input(std::string name, DType dtype, const Dims& shape);
  /// Copies the elements now.
  Value constant(const View& elements);
  /// Shares the tensor's memory, which must not change until the graph is compiled. A program never reads it
  /// after that, unless it is the only owner left.
  Value constant(Tensor elements);
  /// A constant of rank 0.
  Value scalar(double value, DType dtype = f32);
  /// Declares the next output.
  void output(const Value& value, std::string name = {});
  /// Names the operators added from now on, in errors, `explain` and profiles.
  void set_label(std::string label);

  const std::shared_ptr<ops::Network>& network() const { return network_; }

 private:
  std::shared_ptr<ops::Network> network_;
};

}  // namespace kiln

// A node has one result. An operator with several is a Bundle, which nothing reads but a Part for each of them.
#pragma once

#include "ops/network.hpp"

namespace kiln::ops {

class Bundle : public Operator {
 public:
  Role role(int) const override { return Role::stored; }
  TensorType infer(Arguments) const final { return {u8, {dynamic}}; }
  Field lower(const Lowering&) const final { unsupported("it has several results"); }

  virtual std::vector<TensorType> infer_parts(Arguments arguments) const = 0;
  /// Stores the parts, and gives loads of them.
  virtual std::vector<Field> lower_parts(const Lowering&) const { unsupported("it can't run inside a scan"); }
};

class Part final : public Operator {
 public:
  Part(int index, const TensorType& type) : index(index), type_(type) {}
  std::string_view name() const override { return "result"; }
  Role role(int) const override { return Role::stored; }
  /// What was known when it was added. Planning asks the bundle.
  TensorType infer(Arguments) const override { return type_; }
  Field lower(const Lowering&) const override { unsupported("it is lowered with its bundle"); }

  const int index;

 private:
  TensorType type_;
};

/// The host has to see its inputs, so a program is cut into segments around it.
class Interruption : public Bundle {};

/// What is no loop over elements is plain C++, on row-major tensors in the host's memory.
class HostOperator : public Interruption {
 public:
  virtual std::vector<Tensor> run(std::span<const Tensor> inputs) const = 0;
};

/// The parts of a node that is a bundle.
std::vector<Value> parts_of(const Value& bundle);
std::vector<Value> add_bundle(std::shared_ptr<const Bundle> op, const std::vector<Value>& inputs);

/// For each node, whether a size depends on its elements. The search goes no further back than the nodes in `ends`.
std::vector<bool> nodes_behind_sizes(const Network& network, const std::vector<bool>& ends = {});

/// Whether a list of sizes lacks `unknown_size`.
bool is_fully_known(const Tensor& elements);

}  // namespace kiln::ops

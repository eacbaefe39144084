// Graphs, and how they are cut. A partition is as large as the operations that Kiln lacks allow.
#include "graph/partition.hpp"

#include <atomic>
#include <numeric>
#include <set>

#include "attributes.hpp"

using namespace kiln::dnnl;
using Partition = dnnl_graph_partition;

struct dnnl_graph_graph {
  dnnl_engine_kind_t engine_kind;
  dnnl_fpmath_mode_t math_mode;
  bool math_mode_covers_integers = false, is_finalized = false;
  std::vector<Operation> operations = {};
  std::vector<Partition> partitions = {};
};

namespace {

void check(bool holds, dnnl_status_t status, const std::string& message) {
  if (!holds) throw Refusal(status, message);
}

void check_operation(const Operation& op) {
  const bool is_complete =
      op.kind == dnnl_graph_op_wildcard || (!op.inputs.empty() && (op.kind == dnnl_graph_op_end) == op.outputs.empty());
  check(is_complete, dnnl_invalid_graph_op,
        text("operation {} has {} inputs and {} outputs", op.id, op.inputs.size(), op.outputs.size()));
  const bool slides =
      is_one_of(op.kind, dnnl_graph_op_avg_pool, dnnl_graph_op_max_pool) ||
      (op.kind >= dnnl_graph_op_convolution && op.kind <= dnnl_graph_op_conv_transpose_backward_weights);
  check(!slides || op.attributes.contains(dnnl_graph_op_attr_strides), dnnl_invalid_graph_op,
        text("operation {} has no strides", op.id));
}

/// The operation that writes each tensor.
std::map<size_t, size_t> writers_of(const std::vector<Operation>& operations) {
  std::map<size_t, size_t> writers;
  for (size_t index = 0; index < operations.size(); ++index)
    for (const Logical& output : operations[index].outputs)
      check(writers.emplace(output.id, index).second, dnnl_invalid_graph,
            text("two operations write logical tensor {}", output.id));
  return writers;
}

/// Puts each operation after those that it reads.
void sort(std::vector<Operation>& operations) {
  std::map<size_t, size_t> awaited = writers_of(operations);
  std::vector<Operation> sorted;
  while (!operations.empty()) {
    const size_t before = operations.size();
    std::erase_if(operations, [&](const Operation& op) {
      if (std::ranges::any_of(op.inputs, [&](const Logical& input) { return awaited.contains(input.id); }))
        return false;
      for (const Logical& output : op.outputs) awaited.erase(output.id);
      sorted.push_back(op);
      return true;
    });
    check(operations.size() < before, dnnl_invalid_graph, "the graph has a cycle");
  }
  operations = std::move(sorted);
}

void check_tensors_agree(const std::vector<Operation>& operations) {
  std::map<size_t, Logical> seen;
  for (const Operation& op : operations)
    for (const auto* tensors : {&op.inputs, &op.outputs})
      for (const Logical& tensor : *tensors) {
        const Logical& first = seen.try_emplace(tensor.id, tensor).first->second;
        check(first.data_type == tensor.data_type && first.layout_type == tensor.layout_type &&
                  (!has_shape(first) || !has_shape(tensor) || shape_of(first) == shape_of(tensor)),
              dnnl_invalid_graph, text("two different logical tensors have the id {}", tensor.id));
      }
}

/// The sorted operations' groups, in an order in which they can run.
std::vector<std::vector<size_t>> groups_of(const std::vector<Operation>& operations, bool fuses) {
  // Each unsupported operation on a path starts a new stage, so no path leaves a group and comes back.
  const std::map<size_t, size_t> writers = writers_of(operations);
  std::vector<size_t> stage(operations.size()), leader(operations.size());
  std::iota(leader.begin(), leader.end(), 0);
  const auto leader_of = [&](size_t index) {
    while (leader[index] != index) index = leader[index] = leader[leader[index]];
    return index;
  };
  for (size_t index = 0; index < operations.size(); ++index) {
    std::vector<size_t> sources;
    for (const Logical& input : operations[index].inputs)
      if (const auto writer = writers.find(input.id); writer != writers.end()) sources.push_back(writer->second);
    for (size_t source : sources)
      stage[index] = std::max(stage[index], stage[source] + !(fuses && is_supported(operations[source]) &&
                                                              is_supported(operations[index])));
    for (size_t source : sources)
      if (stage[source] == stage[index]) leader[leader_of(source)] = leader_of(index);
  }
  std::map<std::pair<size_t, size_t>, std::vector<size_t>> members;
  for (size_t index = 0; index < operations.size(); ++index) members[{stage[index], leader_of(index)}].push_back(index);
  std::vector<std::vector<size_t>> groups;
  groups.reserve(members.size());
  for (auto& [place, group] : members) groups.push_back(std::move(group));
  return groups;
}

/// `reads` counts the whole graph's readers of each tensor.
Partition partition_of(std::vector<Operation> operations, dnnl_engine_kind_t engine_kind,
                       const std::multiset<size_t>& reads = {}) {
  static std::atomic<size_t> next_id = 100000;
  Partition partition{next_id++, engine_kind, std::move(operations)};
  const std::map<size_t, size_t> writers = writers_of(partition.operations);
  std::multiset<size_t> own_reads;
  for (const Operation& op : partition.operations)
    for (const Logical& input : op.inputs) {
      if (!writers.contains(input.id)) partition.inputs.push_back(input);
      own_reads.insert(input.id);
    }
  for (const Operation& op : partition.operations)
    for (const Logical& output : op.outputs)
      if (!own_reads.contains(output.id) || own_reads.count(output.id) < reads.count(output.id))
        partition.outputs.push_back(output);
  return partition;
}

dnnl_status_t copy_ports(const std::vector<Logical>* ports, size_t count, Logical* places) {
  return guarded([&] {
    require(count == at(ports).size(), "there is room for {} ports, but there are {}", count, ports->size());
    if (count) std::ranges::copy(*ports, &at(places));
  });
}

}  // namespace

dnnl_status_t dnnl_graph_graph_create_with_fpmath_mode(dnnl_graph_graph_t* graph, dnnl_engine_kind_t engine_kind,
                                                       dnnl_fpmath_mode_t mode) {
  return hand_out(graph, [&] { return dnnl_graph_graph{engine_kind, mode}; });
}

dnnl_status_t dnnl_graph_graph_create(dnnl_graph_graph_t* graph, dnnl_engine_kind_t engine_kind) {
  return dnnl_graph_graph_create_with_fpmath_mode(graph, engine_kind, default_math_mode());
}

dnnl_status_t dnnl_graph_graph_destroy(dnnl_graph_graph_t graph) { return destroy(graph); }

dnnl_status_t dnnl_graph_graph_set_fpmath_mode(dnnl_graph_graph_t graph, dnnl_fpmath_mode_t mode, int apply_to_int) {
  return guarded([&] {
    check(!at(graph).is_finalized, dnnl_invalid_graph, "the graph is finalized");
    graph->math_mode = mode, graph->math_mode_covers_integers = apply_to_int;
  });
}

dnnl_status_t dnnl_graph_graph_get_fpmath_mode(dnnl_graph_graph_t graph, dnnl_fpmath_mode_t* mode, int* apply_to_int) {
  return guarded([&] { give(mode, at(graph).math_mode), give(apply_to_int, graph->math_mode_covers_integers); });
}

dnnl_status_t dnnl_graph_add_op(dnnl_graph_graph_t graph, dnnl_graph_op_t op) {
  return guarded([&] {
    check(!at(graph).is_finalized, dnnl_invalid_graph, "the graph is finalized");
    check_operation(at(op));
    if (std::ranges::count(graph->operations, op->id, &Operation::id) == 0) graph->operations.push_back(*op);
  });
}

dnnl_status_t dnnl_graph_graph_finalize(dnnl_graph_graph_t graph) {
  return guarded([&] {
    check_tensors_agree(at(graph).operations);
    sort(graph->operations);
    graph->is_finalized = true;
  });
}

dnnl_status_t dnnl_graph_graph_is_finalized(dnnl_graph_graph_t graph, uint8_t* finalized) {
  return guarded([&] { at(finalized) = at(graph).is_finalized; });
}

dnnl_status_t dnnl_graph_graph_filter(dnnl_graph_graph_t graph, dnnl_graph_partition_policy_t policy) {
  return guarded([&] {
    check(at(graph).is_finalized, dnnl_invalid_graph, "the graph is not finalized");
    std::multiset<size_t> reads;
    for (const Operation& op : graph->operations)
      for (const Logical& input : op.inputs) reads.insert(input.id);
    graph->partitions.clear();
    for (const std::vector<size_t>& group : groups_of(graph->operations, policy != dnnl_graph_partition_policy_debug)) {
      std::vector<Operation> operations;
      operations.reserve(group.size());
      for (size_t index : group) operations.push_back(graph->operations[index]);
      graph->partitions.push_back(partition_of(std::move(operations), graph->engine_kind, reads));
    }
  });
}

dnnl_status_t dnnl_graph_graph_get_partition_num(const_dnnl_graph_graph_t graph, size_t* num) {
  return guarded([&] { at(num) = at(graph).partitions.size(); });
}

dnnl_status_t dnnl_graph_graph_get_partitions(dnnl_graph_graph_t graph, size_t num,
                                              dnnl_graph_partition_t* partitions) {
  return guarded([&] {
    require(num == at(graph).partitions.size() && partitions, "there is room for {} partitions, but there are {}", num,
            graph->partitions.size());
    for (size_t i = 0; i < num; ++i) partitions[i] = new Partition(graph->partitions[i]);
  });
}

dnnl_status_t dnnl_graph_partition_create_with_op(dnnl_graph_partition_t* partition, const_dnnl_graph_op_t op,
                                                  dnnl_engine_kind_t engine_kind) {
  return hand_out(partition, [&] {
    check_operation(at(op));
    return partition_of({*op}, engine_kind);
  });
}

dnnl_status_t dnnl_graph_partition_get_ops(dnnl_graph_partition_t partition, size_t num, size_t* ids) {
  return guarded([&] {
    require(num == at(partition).operations.size(), "there is room for {} ids, but there are {}", num,
            partition->operations.size());
    std::ranges::transform(partition->operations, &at(ids), &Operation::id);
  });
}

dnnl_status_t dnnl_graph_partition_get_input_ports(const_dnnl_graph_partition_t partition, size_t num,
                                                   Logical* inputs) {
  return copy_ports(partition ? &partition->inputs : nullptr, num, inputs);
}
dnnl_status_t dnnl_graph_partition_get_output_ports(const_dnnl_graph_partition_t partition, size_t num,
                                                    Logical* outputs) {
  return copy_ports(partition ? &partition->outputs : nullptr, num, outputs);
}
dnnl_status_t dnnl_graph_partition_destroy(dnnl_graph_partition_t partition) { return destroy(partition); }

#define KILN_GETTER(name, Type, answer)                                                                                \
  dnnl_status_t dnnl_graph_partition_##name(const_dnnl_graph_partition_t partition, std::add_pointer_t<Type> result) { \
    return guarded([&] { at(result) = at(partition).answer; });                                                        \
  }
KILN_GETTER(get_id, size_t, id)
KILN_GETTER(get_op_num, size_t, operations.size())
KILN_GETTER(get_input_ports_num, size_t, inputs.size())
KILN_GETTER(get_output_ports_num, size_t, outputs.size())
KILN_GETTER(is_supported, uint8_t, is_supported())
KILN_GETTER(get_engine_kind, dnnl_engine_kind_t, engine_kind)

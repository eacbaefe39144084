// Compiled partitions.
#include <atomic>
#include <set>

#include "formulas.hpp"
#include "graph/partition.hpp"
#include "memory.hpp"
#include "ports.hpp"
#include "primitive.hpp"
#include "settings.hpp"
#include "verbose.hpp"

using namespace kiln;
using namespace kiln::dnnl;

namespace {

constexpr size_t mebibyte = 1 << 20, unlimited = SIZE_MAX / mebibyte;

/// In MiB, for all packed constants together. As in oneDNN, it is 0 until a program asks.
std::atomic<size_t>& constant_capacity() {
  static std::atomic<size_t> capacity = [] {
    const std::string given = variable("GRAPH_CONSTANT_TENSOR_CACHE_CAPACITY");
    const size_t place = given.find("cpu:");
    return place == std::string::npos
               ? 0
               : std::min<size_t>(std::strtoull(given.c_str() + place + 4, nullptr, 10), unlimited);
  }();
  return capacity;
}
std::atomic<size_t> constant_bytes = 0;
std::atomic<int> partition_capacity = 1024;

/// What follows from a partition's constant inputs, which are known by their addresses.
struct Constants {
  Constants(std::vector<const void*> addresses, int64_t bytes) : addresses(std::move(addresses)), packed(u8, {bytes}) {
    constant_bytes += bytes;
  }
  Constants(const Constants&) = delete;
  Constants& operator=(const Constants&) = delete;
  ~Constants() { constant_bytes -= packed.size(); }

  std::vector<const void*> addresses;
  Tensor packed;
};

}  // namespace

struct dnnl_graph_compiled_partition {
  dnnl_graph_partition partition;
  std::vector<Logical> inputs = {}, outputs = {};
  std::vector<int> constant_inputs = {};
  std::optional<PlannedProgram> program = {};
  std::shared_ptr<std::atomic<std::shared_ptr<const Constants>>> constants = {};

  void compile();
  std::shared_ptr<const Constants> constants_for(const std::vector<const void*>& addresses, Executor* executor) const;
};

void dnnl_graph_compiled_partition::compile() {
  apply_isa_limit();
  Ports ports;
  std::map<size_t, Value> values;
  for (const Logical& input : inputs) {
    require(input.layout_type == dnnl_graph_layout_type_strided, "input {} has no layout", input.id);
    if (input.property == dnnl_graph_tensor_property_constant && constant_capacity() > 0)
      constant_inputs.push_back(static_cast<int>(ports.inputs.size()));
    values.try_emplace(input.id, ports.read(layout_of(input)));
  }
  const auto value_of = [&](const Logical& tensor) {
    require(values.contains(tensor.id), "logical tensor {} is missing, or is not of this partition", tensor.id);
    return values[tensor.id];
  };
  std::set<size_t> planar;  // The images whose channels are axis 1.
  for (Operation op : partition.operations) {
    std::vector<Value> operands;
    std::ranges::transform(op.inputs, std::back_inserter(operands), value_of);
    for (Logical& result : op.outputs)
      if (const auto given = std::ranges::find(outputs, result.id, &Logical::id);
          given != outputs.end() && has_shape(*given))
        result = *given;
    // A bias or a norm that follows a convolution, and names no format, has that one's.
    const auto format = op.attributes.find(dnnl_graph_op_attr_data_format);
    if (format != op.attributes.end()
            ? std::get<std::string>(format->second) == "NCX"
            : planar.contains(op.inputs[0].id) &&
                  is_one_of(op.kind, dnnl_graph_op_bias_add, dnnl_graph_op_batch_norm_inference)) {
      op.attributes[dnnl_graph_op_attr_data_format].emplace<std::string>("NCX");
      planar.insert(op.outputs[0].id);
    }
    const std::vector<Value> results = translate(op, operands);
    for (size_t i = 0; i < op.outputs.size(); ++i) values[op.outputs[i].id] = results[i];
  }
  for (Logical& output : outputs) {
    const Value value = value_of(output);
    if (has_shape(output) && shape_of(output) != value.shape())
      throw Refusal(dnnl_invalid_shape, text("output {} is {}, but its logical tensor says {}", output.id,
                                             value.shape(), shape_of(output)));
    if (output.layout_type != dnnl_graph_layout_type_strided || !has_shape(output)) {
      const bool chooses = output.layout_type == dnnl_graph_layout_type_any && !planar.empty();
      set_layout(output,
                 Layout::dense(value.shape(), output.data_type, (chooses ? channels_last : row_major)(value.rank())));
    }
    set_layout(output, layout_of(output));
    ports.write(layout_of(output), value);
  }
  program.emplace(std::move(ports.graph), ports.inputs, ports.outputs, constant_inputs);
  constants = std::make_shared<std::atomic<std::shared_ptr<const Constants>>>();
}

std::shared_ptr<const Constants> dnnl_graph_compiled_partition::constants_for(const std::vector<const void*>& addresses,
                                                                              Executor* executor) const {
  if (program->packed_bytes() == 0) return nullptr;
  std::vector<const void*> known;
  known.reserve(constant_inputs.size());
  for (int input : constant_inputs) known.push_back(addresses[input]);
  if (auto last = constants->load(); last && last->addresses == known && constant_capacity() > 0) return last;
  constants->store(nullptr);
  if (constant_bytes + program->packed_bytes() > constant_capacity() * mebibyte) return nullptr;
  auto made = std::make_shared<const Constants>(std::move(known), program->packed_bytes());
  program->pack(addresses, made->packed.data(), executor);
  constants->store(made);
  return made;
}

dnnl_status_t dnnl_graph_compiled_partition_create(dnnl_graph_compiled_partition_t* compiled,
                                                   dnnl_graph_partition_t partition) {
  return hand_out(compiled, [&] { return dnnl_graph_compiled_partition{at(partition)}; });
}

dnnl_status_t dnnl_graph_compiled_partition_destroy(dnnl_graph_compiled_partition_t compiled) {
  return destroy(compiled);
}

dnnl_status_t dnnl_graph_partition_compile(dnnl_graph_partition_t partition, dnnl_graph_compiled_partition_t compiled,
                                           size_t in_num, const Logical** inputs, size_t out_num,
                                           const Logical** outputs, dnnl_engine_t engine) {
  return guarded([&] {
    require(engine && at(partition).is_supported() && inputs && outputs,
            "the partition is not supported, or an argument is null");
    dnnl_graph_compiled_partition made{*partition};
    for (size_t i = 0; i < in_num; ++i) made.inputs.push_back(at(inputs[i]));
    for (size_t i = 0; i < out_num; ++i) made.outputs.push_back(at(outputs[i]));
    made.compile();
    at(compiled) = std::move(made);
  });
}

dnnl_status_t dnnl_graph_compiled_partition_execute_v2(const_dnnl_graph_compiled_partition_t compiled,
                                                       dnnl_stream_t stream, size_t num_inputs,
                                                       const_dnnl_graph_tensor_t* inputs, size_t num_outputs,
                                                       const_dnnl_graph_tensor_t* outputs,
                                                       const_dnnl_graph_tensor_t scratchpad) {
  return guarded([&] {
    const Stopwatch watch(Verbose::execute);
    const std::optional<PlannedProgram>& program = at(compiled).program;
    if (!program) return require(false, "the partition is not compiled");
    require(inputs && outputs, "there are no tensors");
    std::vector<const void*> sources(num_inputs);
    std::vector<void*> results(num_outputs);
    for (size_t i = 0; i < num_inputs; ++i) sources[i] = at(inputs[i]).data;
    for (size_t i = 0; i < num_outputs; ++i) results[i] = at(outputs[i]).data;
    require(num_inputs == compiled->inputs.size(), "given {} inputs, expected {}", num_inputs, compiled->inputs.size());
    PlannedProgram::Resources resources{.executor = at(stream).threads.executor()};
    const std::shared_ptr<const Constants> constants = compiled->constants_for(sources, resources.executor);
    if (constants) resources.packed = constants->packed.data();
    if (scratchpad && scratchpad->data)
      resources.scratch = {static_cast<std::byte*>(scratchpad->data),
                           static_cast<size_t>(layout_of(scratchpad->logical).bytes())};
    program->run(sources, results, resources);
    if (!watch) return;
    std::string names;
    for (const Operation& op : compiled->partition.operations) names += (names.empty() ? "" : ";") + op.name;
    log_line("graph", "graph",
             text("exec,cpu,{},,{},,,fpm:strict,{},kiln", compiled->partition.id, names, implementation_name()),
             watch.milliseconds());
  });
}

dnnl_status_t dnnl_graph_compiled_partition_execute(const_dnnl_graph_compiled_partition_t compiled,
                                                    dnnl_stream_t stream, size_t num_inputs,
                                                    const_dnnl_graph_tensor_t* inputs, size_t num_outputs,
                                                    const_dnnl_graph_tensor_t* outputs) {
  return dnnl_graph_compiled_partition_execute_v2(compiled, stream, num_inputs, inputs, num_outputs, outputs, nullptr);
}

dnnl_status_t dnnl_graph_compiled_partition_query_logical_tensor(const_dnnl_graph_compiled_partition_t compiled,
                                                                 size_t id, Logical* tensor) {
  return guarded([&] {
    at(tensor) = {.id = SIZE_MAX, .ndims = DNNL_GRAPH_UNKNOWN_NDIMS};
    for (const auto* ports : {&at(compiled).inputs, &compiled->outputs})
      if (const auto found = std::ranges::find(*ports, id, &Logical::id); found != ports->end()) *tensor = *found;
  });
}

dnnl_status_t dnnl_graph_compiled_partition_get_scratchpad_logical_tensor(
    const_dnnl_graph_compiled_partition_t compiled, Logical* tensor) {
  return guarded([&] {
    const std::optional<PlannedProgram>& program = at(compiled).program;
    at(tensor) = {.id = SIZE_MAX, .data_type = dnnl_u8};
    set_layout(*tensor, Layout::dense({program ? program->scratch_bytes() : 0}, dnnl_u8));
  });
}

// Any output may be an input's memory, but no pair is quicker for it.
dnnl_status_t dnnl_graph_compiled_partition_get_inplace_ports(const_dnnl_graph_compiled_partition_t compiled,
                                                              size_t* count, const dnnl_graph_inplace_pair_t** pairs) {
  return guarded([&] { at(compiled), at(count) = 0, at(pairs) = nullptr; });
}

dnnl_status_t dnnl_graph_set_constant_tensor_cache_capacity(dnnl_engine_kind_t kind, size_t size) {
  if (kind == dnnl_cpu) constant_capacity() = std::min(size, unlimited);
  return dnnl_success;
}

dnnl_status_t dnnl_graph_get_constant_tensor_cache_capacity(dnnl_engine_kind_t kind, size_t* size) {
  return guarded([&] { at(size) = kind == dnnl_cpu ? constant_capacity().load() : 0; });
}

dnnl_status_t dnnl_graph_set_constant_tensor_cache(int flag) {
  return flag < 0 ? dnnl_invalid_arguments
                  : dnnl_graph_set_constant_tensor_cache_capacity(dnnl_cpu, flag ? unlimited : 0);
}

dnnl_status_t dnnl_graph_get_constant_tensor_cache(int* flag) {
  return guarded([&] { at(flag) = constant_capacity() > 0; });
}

// Compiling again finds its code in Kiln's own cache, so this number is only remembered.
dnnl_status_t dnnl_graph_set_compiled_partition_cache_capacity(int capacity) {
  if (capacity >= 0) partition_capacity = capacity;
  return capacity >= 0 ? dnnl_success : dnnl_invalid_arguments;
}

dnnl_status_t dnnl_graph_get_compiled_partition_cache_capacity(int* capacity) {
  return guarded([&] { at(capacity) = partition_capacity; });
}

dnnl_status_t dnnl_graph_set_dump_mode(dnnl_graph_dump_mode_t) { return dnnl_success; }

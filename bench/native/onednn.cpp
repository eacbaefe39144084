// A problem in oneDNN, as a framework would run it: weights reordered beforehand, post-ops, and its own scratchpad.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <oneapi/dnnl/dnnl.hpp>
#include <oneapi/dnnl/dnnl_graph.hpp>
#include <span>
#include <utility>

#include "bench.hpp"

namespace bench {
namespace {

using dnnl::algorithm;
using dnnl::memory;
using Tag = memory::format_tag;
constexpr auto f32 = memory::data_type::f32;
constexpr auto inference = dnnl::prop_kind::forward_inference;
constexpr float epsilon = 1e-5f;

struct Activation {
  algorithm kind;
  float alpha = 0, beta = 0;
};
const std::map<std::string, Activation> activations = {
    {"relu", {algorithm::eltwise_relu}},     {"sigmoid", {algorithm::eltwise_logistic}},
    {"tanh", {algorithm::eltwise_tanh}},     {"silu", {algorithm::eltwise_swish, 1}},
    {"gelu", {algorithm::eltwise_gelu_erf}}, {"gelu_tanh", {algorithm::eltwise_gelu_tanh}},
    {"mish", {algorithm::eltwise_mish}},     {"hard_swish", {algorithm::eltwise_hardswish, 1.0f / 6, 0.5f}}};

algorithm binary(const std::string& name) { return name == "add" ? algorithm::binary_add : algorithm::binary_mul; }
int post_op_operand(int index) { return DNNL_ARG_ATTR_MULTIPLE_POST_OP(index) | DNNL_ARG_SRC_1; }

memory::desc any(const memory::desc& plain) { return {plain.get_dims(), f32, Tag::any}; }
memory::desc dense(const Sizes& shape) { return {shape, f32, static_cast<Tag>(dnnl_a + shape.size() - 1)}; }

class Pipeline {
 public:
  Pipeline(const Problem& problem, std::string strategy) : problem_(problem), strategy_(std::move(strategy)) {
    omp_set_num_threads(problem.threads);
    for (const auto& [name, array] : problem.copies[0]) plain_[name] = {array.shape, f32, array.strides};
    if (problem.op == "conv" && plain_["y"].get_ndims() == 3) lift_to_2d();
    if (plain_.contains("dy"))
      add_gradient();
    else if (problem.op == "attention")
      add_attention();
    else
      add_operator();
    for (const Operands& operands : problem.copies) bind(operands);
    if ((strategy_ == "blocked" || strategy_ == "reorder") && !converts_)
      throw dnnl::error(dnnl_unimplemented, "the same as the plain strategy");
  }

  void run(size_t index) {
    const Copy& copy = copies_[index];
    for (const Call& call : copy.calls)
      dnnl::error::wrap_c_api(dnnl_primitive_execute(call.primitive.get(), stream_.get(),
                                                     static_cast<int>(call.arguments.size()), call.arguments.data()),
                              "could not execute a primitive");
    if (partition_) partition_.execute(stream_, copy.inputs, copy.outputs);
    stream_.wait();
  }

  void deliver(size_t index) {
    Copy& copy = copies_[index];
    if (copy.addend) dnnl::reorder(copy.addend, copy.result).execute(stream_, copy.addend, copy.result);
    run(index);
    if (copy.result) dnnl::reorder(copy.result, copy.output).execute(stream_, copy.result, copy.output);
  }

  std::string kernel() const {
    std::string text = partition_ ? "graph" : "";
    for (const Step& step : steps_) text += (text.empty() ? "" : "; ") + std::string(step.descriptor.impl_info_str());
    return text;
  }

 private:
  /// Argument to operand. A name that is not one of the problem's operands is a temporary.
  using Arguments = std::map<int, std::string>;
  struct Step {
    dnnl::primitive_desc_base descriptor;
    Arguments arguments;
  };
  struct Call {
    dnnl::primitive primitive;
    std::vector<dnnl_exec_arg_t> arguments;
  };
  struct Copy {
    std::vector<Call> calls;
    memory addend, result, output;  // The result is set if it stays in oneDNN's own buffer.
    std::vector<dnnl::graph::tensor> inputs, outputs;
  };

  /// How the primitive sees an activation. Only convolutions can choose, so the others get the blocked layout that a
  /// convolution before them would have left.
  memory::desc layout(const std::string& name) const {
    const memory::desc& plain = plain_.at(name);
    if (strategy_ == "plain" || strategy_ == "split" || !problem_.flags.contains("image")) return plain;
    if (problem_.op.starts_with("conv")) return any(plain);
    const bool wide =
        (static_cast<int>(dnnl::get_effective_cpu_isa()) & dnnl_cpu_isa_avx512_core) == dnnl_cpu_isa_avx512_core;
    const Tag tags[2][3] = {{Tag::nCw8c, Tag::nChw8c, Tag::nCdhw8c}, {Tag::nCw16c, Tag::nChw16c, Tag::nCdhw16c}};
    return {plain.get_dims(), f32, tags[wide][plain.get_ndims() - 3]};
  }

  /// oneDNN's depthwise kernels take only images, so a sequence becomes an image of one row.
  void lift_to_2d() {
    for (auto& [name, plain] : plain_) {
      Sizes shape = plain.get_dims(), strides = plain.get_strides();
      if (shape.size() != 3) continue;
      strides.insert(strides.begin() + 2, strides[2] * shape[2]);
      shape.insert(shape.begin() + 2, 1);
      plain = {shape, f32, strides};
    }
    for (const char* name : {"s", "d", "p"}) {
      Sizes& sizes = problem_.parameters.at(name);
      sizes.insert(sizes.begin(), *name == 'p' ? 0 : 1);
    }
  }

  static dnnl::primitive_attr attributes(const dnnl::post_ops& post_ops = {}) {
    dnnl::primitive_attr result;
    result.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    result.set_post_ops(post_ops);
    return result;
  }

  void add_operator() {
    Arguments arguments = {{DNNL_ARG_SRC, "x"}, {DNNL_ARG_DST, "y"}};
    const Arguments optional = {
        {DNNL_ARG_WEIGHTS, "w"}, {DNNL_ARG_BIAS, "bias"}, {DNNL_ARG_SCALE, "scale"}, {DNNL_ARG_SHIFT, "shift"}};
    for (const auto& argument : optional)
      if (plain_.contains(argument.second)) arguments.insert(argument);
    if (problem_.op == "batch_norm")
      arguments.insert({{DNNL_ARG_MEAN, "mean"}, {DNNL_ARG_VARIANCE, "variance"}, {DNNL_ARG_WORKSPACE, "workspace"}});
    const bool map = problem_.op == "map";
    const std::span<const std::string> rest = std::span(problem_.epilogue).subspan(map);
    dnnl::post_ops post_ops;
    for (const std::string& name : strategy_ == "split" ? rest.first(0) : rest) {
      if (const auto found = activations.find(name); found != activations.end()) {
        post_ops.append_eltwise(found->second.kind, found->second.alpha, found->second.beta);
      } else if (strategy_ == "sum") {
        post_ops.append_sum();
      } else {
        arguments[post_op_operand(post_ops.len())] = "other";
        post_ops.append_binary(binary(name), layout("other"));
      }
    }
    if (map)
      add_elementwise(problem_.epilogue[0], arguments, post_ops);
    else
      steps_.push_back({describe(attributes(post_ops)), arguments});
    if (strategy_ == "split")
      for (const std::string& name : rest) add_elementwise(name, {{DNNL_ARG_SRC, "y"}, {DNNL_ARG_DST, "y"}}, {});
  }

  void add_elementwise(const std::string& name, Arguments arguments, const dnnl::post_ops& post_ops) {
    const memory::desc x = layout(arguments[DNNL_ARG_SRC]), y = layout("y");
    const dnnl::primitive_attr attr = attributes(post_ops);
    if (const auto found = activations.find(name); found != activations.end()) {
      const auto [kind, alpha, beta] = found->second;
      steps_.push_back(
          {dnnl::eltwise_forward::primitive_desc(engine_, inference, kind, x, y, alpha, beta, attr), arguments});
    } else {
      arguments[DNNL_ARG_SRC_1] = "other";
      steps_.push_back({dnnl::binary::primitive_desc(engine_, binary(name), x, layout("other"), y, attr), arguments});
    }
  }

  Sizes get(const char* name) const { return problem_.parameters.at(name); }
  /// oneDNN counts dilation from 0.
  Sizes gaps() const {
    Sizes sizes = get("d");
    for (int64_t& size : sizes) --size;
    return sizes;
  }

  void split_groups(memory::desc& weights) const {
    Sizes shape = weights.get_dims();
    if (const int64_t groups = get("groups")[0]; groups > 1) {
      shape[0] /= groups;
      shape.insert(shape.begin(), groups);
    }
    weights = dense(shape);
  }

  /// Weights and their gradient stay in oneDNN's own layout, as under an optimizer that keeps them so.
  void add_gradient() {
    constexpr auto training = dnnl::prop_kind::forward_training, backward = dnnl::prop_kind::backward;
    const bool by_weights = problem_.flags.contains("by_w");
    const memory::desc dy = layout("dy"), x = layout(by_weights ? "x" : "y");
    const auto add = [&](const dnnl::primitive_desc_base& descriptor) {
      Arguments arguments = {{DNNL_ARG_DIFF_DST, "dy"},
                             {by_weights ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_DIFF_SRC, "y"},
                             {DNNL_ARG_DIFF_SCALE, "scale's gradient"},
                             {DNNL_ARG_DIFF_SHIFT, "shift's gradient"}};
      for (const auto& argument : Arguments{{DNNL_ARG_SRC, "x"},
                                            {DNNL_ARG_WEIGHTS, "w"},
                                            {DNNL_ARG_SCALE, "scale"},
                                            {DNNL_ARG_MEAN, "mean"},
                                            {DNNL_ARG_VARIANCE, "variance"}})
        if (plain_.contains(argument.second)) arguments.insert(argument);
      steps_.push_back({descriptor, arguments});
    };
    const auto affine = dnnl::normalization_flags::use_scale | dnnl::normalization_flags::use_shift;
    if (problem_.op == "layer_norm")
      return add(dnnl::layer_normalization_backward::primitive_desc(
          engine_, backward, x, dy, x, epsilon, affine, {engine_, training, x, x, epsilon, affine}, attributes()));
    if (problem_.op == "batch_norm")
      return add(dnnl::batch_normalization_backward::primitive_desc(
          engine_, backward, x, dy, x, epsilon, affine, {engine_, training, x, x, epsilon, affine}, attributes()));
    memory::desc& weights = plain_[by_weights ? "y" : "w"];
    split_groups(weights);
    const auto with_window = [&]<class Primitive>() {
      return typename Primitive::primitive_desc(
          engine_, algorithm::convolution_auto, x, any(weights), dy, get("s"), gaps(), get("p"), get("p"),
          {engine_, training, algorithm::convolution_auto, x, any(weights), dy, get("s"), gaps(), get("p"), get("p")},
          attributes());
    };
    if (by_weights) return add(with_window.operator()<dnnl::convolution_backward_weights>());
    add(with_window.operator()<dnnl::convolution_backward_data>());
  }

  dnnl::primitive_desc_base describe(const dnnl::primitive_attr& attr) {
    const std::string& op = problem_.op;

    const memory::desc x = layout("x"), y = layout("y"),
                       bias = plain_.contains("bias") ? plain_["bias"] : memory::desc();
    constexpr auto scaled = dnnl::normalization_flags::use_scale;
    const auto affine = scaled | dnnl::normalization_flags::use_shift;
    if (op == "conv") {
      split_groups(plain_["w"]);
      return dnnl::convolution_forward::primitive_desc(engine_, inference, algorithm::convolution_auto, x,
                                                       any(plain_["w"]), bias, y, get("s"), gaps(), get("p"), get("p"),
                                                       attr);
    }
    if (op == "conv_transpose") {
      std::vector<int> order = {1, 0, 2, 3, 4};
      order.resize(x.get_ndims());
      plain_["w"] = plain_["w"].permute_axes(order);
      return dnnl::deconvolution_forward::primitive_desc(engine_, inference, algorithm::deconvolution_direct, x,
                                                         any(plain_["w"]), bias, y, get("s"), gaps(), get("p"),
                                                         get("p"), attr);
    }
    if (op == "matmul" && strategy_ == "inner_product") {
      plain_["w"] = plain_["w"].permute_axes({1, 0});
      return dnnl::inner_product_forward::primitive_desc(engine_, inference, x, any(plain_["w"]), bias, y, attr);
    }
    if (op == "matmul") {
      Sizes row(x.get_ndims(), 1);
      row.back() = y.get_dims().back();
      if (!bias.is_zero()) plain_["bias"] = dense(row);
      return dnnl::matmul::primitive_desc(engine_, x, problem_.constants.contains("w") ? any(plain_["w"]) : plain_["w"],
                                          bias.is_zero() ? bias : dense(row), y, attr);
    }
    if (op == "softmax")
      return dnnl::softmax_forward::primitive_desc(engine_, inference, algorithm::softmax_accurate, x, y,
                                                   static_cast<int>(get("axis")[0]), attr);
    if (op == "layer_norm" || op == "rms_norm")
      return dnnl::layer_normalization_forward::primitive_desc(
          engine_, inference, x, y, epsilon, op == "rms_norm" ? scaled | dnnl::normalization_flags::rms_norm : affine,
          attr);
    if (op == "group_norm")
      return dnnl::group_normalization_forward::primitive_desc(engine_, inference, x, y, get("groups")[0], epsilon,
                                                               affine, attr);
    if (op == "batch_norm")
      return dnnl::batch_normalization_forward::primitive_desc(engine_, dnnl::prop_kind::forward_training, x, y,
                                                               epsilon, affine, attr);
    if (op == "transpose") {
      Sizes strides;
      for (const int64_t axis : get("order")) strides.push_back(x.get_strides()[axis]);
      plain_["x"] = {y.get_dims(), f32, strides};
      return dnnl::reorder::primitive_desc(engine_, plain_["x"], engine_, y, attr);
    }
    if (op == "max_pool" || op == "average_pool")
      return dnnl::pooling_forward::primitive_desc(
          engine_, inference, op == "max_pool" ? algorithm::pooling_max : algorithm::pooling_avg_include_padding, x, y,
          get("s"), get("k"), gaps(), get("p"), get("p"), attr);
    if (op == "mean" && strategy_ == "pool") {
      const Sizes shape = x.get_dims(), whole(shape.begin() + 2, shape.end()), zeros(whole.size(), 0);
      return dnnl::pooling_forward::primitive_desc(engine_, inference, algorithm::pooling_avg_include_padding, x, y,
                                                   whole, whole, zeros, zeros, zeros, attr);
    }
    if (op == "sum" || op == "mean")
      return dnnl::reduction::primitive_desc(
          engine_, op == "sum" ? algorithm::reduction_sum : algorithm::reduction_mean, x, y, 0, 0, attr);
    if (op == "resize")
      return dnnl::resampling_forward::primitive_desc(
          engine_, inference,
          problem_.flags.contains("linear") ? algorithm::resampling_linear : algorithm::resampling_nearest, x, y, attr);
    throw std::invalid_argument("unknown operator " + op);
  }

  void add_attention() {
    // The heads that share keys count as more queries, so that each key is read once.
    const Sizes queries = plain_["x"].get_dims(), keys = plain_["k"].get_dims();
    const Sizes folded = {keys[0], keys[1], queries[1] / keys[1] * queries[2], keys[3]};
    const memory::desc scores = dense({keys[0], keys[1], folded[2], keys[2]});
    plain_["x"] = plain_["y"] = dense(folded);
    std::string mask = plain_.contains("mask") ? "mask" : "";
    if (problem_.flags.contains("causal")) {
      mask = "triangle";
      plain_[mask] = dense({1, 1, folded[2], keys[2]});
      auto* elements = static_cast<float*>(temporary(mask, plain_[mask]).get_data_handle());
      for (int64_t i = 0; i < folded[2] * keys[2]; ++i)
        elements[i] = i % keys[2] > i / keys[2] % queries[2] ? -INFINITY : 0;
    }
    const float scale = 1 / std::sqrt(static_cast<float>(keys[3]));
    if (strategy_ == "graph") return compile_attention_graph(scores, scale, mask);

    plain_["k"] = plain_["k"].permute_axes({0, 1, 3, 2});
    Arguments arguments = {{DNNL_ARG_SRC, "x"}, {DNNL_ARG_WEIGHTS, "k"}, {DNNL_ARG_DST, "scores"}};
    dnnl::post_ops post_ops;
    post_ops.append_eltwise(algorithm::eltwise_linear, scale, 0);
    if (!mask.empty()) {
      post_ops.append_binary(algorithm::binary_add, plain_[mask]);
      arguments[post_op_operand(1)] = mask;
    }
    steps_ = {
        {dnnl::matmul::primitive_desc(engine_, plain_["x"], plain_["k"], scores, attributes(post_ops)), arguments},
        {dnnl::softmax_forward::primitive_desc(engine_, inference, algorithm::softmax_accurate, scores, scores, 3,
                                               attributes()),
         {{DNNL_ARG_SRC, "scores"}, {DNNL_ARG_DST, "scores"}}},
        {dnnl::matmul::primitive_desc(engine_, scores, plain_["v"], plain_["y"], attributes()),
         {{DNNL_ARG_SRC, "scores"}, {DNNL_ARG_WEIGHTS, "v"}, {DNNL_ARG_DST, "y"}}}};
  }

  void compile_attention_graph(const memory::desc& scores, float scale, const std::string& mask) {
    using namespace dnnl::graph;
    plain_["factor"] = dense({1});
    *static_cast<float*>(temporary("factor", plain_["factor"]).get_data_handle()) = scale;
    const auto declare = [&](const std::string& name) {
      graph_names_.push_back(name);
      const memory::desc& plain = plain_.contains(name) ? plain_[name] : scores;
      return logical_tensor(graph_names_.size() - 1, logical_tensor::data_type::f32, plain.get_dims(),
                            plain.get_strides());
    };
    std::vector<op> chain;
    logical_tensor last = declare("x");
    const auto append = [&](op::kind kind, const std::string& operand, const std::string& result = "scores") -> op& {
      std::vector<logical_tensor> inputs = {last};
      if (!operand.empty()) inputs.push_back(declare(operand));
      last = declare(result);
      return chain.emplace_back(chain.size(), kind, inputs, std::vector{last});
    };
    append(op::kind::MatMul, "k").set_attr<bool>(op::attr::transpose_b, true);
    append(op::kind::Multiply, "factor");
    if (!mask.empty()) append(op::kind::Add, mask);
    append(op::kind::SoftMax, "").set_attr<int64_t>(op::attr::axis, -1);
    append(op::kind::MatMul, "v", "y");
    graph network(dnnl::engine::kind::cpu);
    for (const op& node : chain) network.add_op(node);
    network.finalize();
    const std::vector<partition> partitions = network.get_partitions();
    if (partitions.size() != 1) throw dnnl::error(dnnl_unimplemented, "attention is not one partition");
    graph_inputs_ = partitions[0].get_input_ports();
    graph_output_ = last;
    partition_ = partitions[0].compile(graph_inputs_, {last}, engine_);
  }

  memory buffer(const memory::desc& description) {
    const size_t bytes = description.get_size();
    std::memset(buffers_.emplace_back(allocate(bytes)).get(), 0, bytes);
    return memories_.emplace_back(description, engine_, buffers_.back().get());
  }

  memory temporary(const std::string& name, const memory::desc& description) {
    if (!temporaries_.contains(name)) temporaries_[name] = buffer(description);
    return temporaries_[name];
  }

  static Call reorder_call(const memory& from, const memory& to) {
    return {dnnl::reorder(from, to), {{DNNL_ARG_FROM, from.get()}, {DNNL_ARG_TO, to.get()}}};
  }

  void bind(const Operands& operands) {
    Copy& copy = copies_.emplace_back();
    const auto wrap = [&](const std::string& name) {
      return memories_.emplace_back(plain_.at(name), engine_, operands.at(name).data);
    };
    const auto convert = [&](memory from, const memory::desc& wanted) {
      memory to = buffer(wanted);
      dnnl::reorder(from, to).execute(stream_, from, to);
      return to;
    };
    const auto supply = [&](const std::string& name, const memory::desc& wanted) {
      if (!operands.contains(name)) return temporary(name, wanted);
      const memory given = wrap(name);
      if (name == "y" && strategy_ == "sum") {
        copy.output = given;
        copy.addend = wrap("other");
        return copy.result = convert(copy.addend, wanted);
      }
      if (wanted == given.get_desc()) return given;
      if (problem_.constants.contains(name)) {
        memory& packed = packed_[operands.at(name).data];
        return packed ? packed : packed = convert(given, wanted);
      }
      converts_ = true;
      const memory own = convert(given, wanted);
      if (name == "y") {
        copy.output = given;
        copy.result = own;
      } else if (strategy_ == "reorder") {
        copy.calls.push_back(reorder_call(given, own));
      }
      return own;
    };
    for (size_t i = 0; i < steps_.size(); ++i) {
      Arguments arguments = steps_[i].arguments;
      arguments[DNNL_ARG_SCRATCHPAD] = "scratchpad " + std::to_string(i);
      Call call{dnnl::primitive(steps_[i].descriptor.get()), {}};
      for (const auto& [argument, name] : arguments)
        if (const auto wanted = steps_[i].descriptor.query_md(dnnl::query::exec_arg_md, argument); !wanted.is_zero())
          call.arguments.push_back({argument, supply(name, wanted).get()});
      copy.calls.push_back(call);
    }
    if (strategy_ == "reorder" && copy.result)
      copy.calls.push_back(reorder_call(std::exchange(copy.result, {}), copy.output));
    if (!partition_) return;
    const auto tensor = [&](const dnnl::graph::logical_tensor& port) {
      const std::string& name = graph_names_[port.get_id()];
      return dnnl::graph::tensor(port, engine_, supply(name, plain_.at(name)).get_data_handle());
    };
    std::ranges::transform(graph_inputs_, std::back_inserter(copy.inputs), tensor);
    copy.outputs = {tensor(graph_output_)};
  }

  Problem problem_;
  std::string strategy_;
  static inline const dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::map<std::string, memory::desc> plain_;
  std::vector<Step> steps_;
  std::vector<std::shared_ptr<char>> buffers_;
  std::vector<memory> memories_;
  std::map<std::string, memory> temporaries_;
  std::map<const float*, memory> packed_;
  std::vector<Copy> copies_;
  bool converts_ = false;  // Whether any activation is kept in another layout than the given one.
  dnnl::graph::compiled_partition partition_;
  std::vector<std::string> graph_names_;
  std::vector<dnnl::graph::logical_tensor> graph_inputs_;
  dnnl::graph::logical_tensor graph_output_;
};

}  // namespace

Runner prepare_onednn(const Problem& problem, const std::string& strategy) {
  Runner runner;
  try {
    const auto pipeline = std::make_shared<Pipeline>(problem, strategy);
    for (size_t i = 0; i < problem.copies.size(); ++i) runner.calls.emplace_back([=] { pipeline->run(i); });
    runner.deliver = [=](size_t copy) { pipeline->deliver(copy); };
    runner.kernel = [=] { return pipeline->kernel(); };
  } catch (const dnnl::error& error) {
    if (error.status != dnnl_unimplemented) throw;
  }
  return runner;
}

}  // namespace bench

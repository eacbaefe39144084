// Recurrent layers in oneDNN, with their weights reordered beforehand.
#include <omp.h>

#include <oneapi/dnnl/dnnl.hpp>

#include "bench.hpp"

namespace bench {

Runner prepare_onednn_recurrent(const Problem& problem) {
  using dnnl::memory;
  omp_set_num_threads(problem.threads);
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  dnnl::stream stream(engine);
  const auto given = [&](const std::string& name) {
    const Array& array = problem.copies[0].at(name);
    return memory({array.shape, memory::data_type::f32, array.strides}, engine, array.data);
  };
  const auto any = [&](const std::string& name) {
    return memory::desc(given(name).get_desc().get_dims(), memory::data_type::f32, memory::format_tag::any);
  };
  const memory::desc x = given("x").get_desc(), y = given("y").get_desc(), bias = given("bias").get_desc(), none;
  const auto inference = dnnl::prop_kind::forward_inference;
  const auto direction = problem.flags.contains("both") ? dnnl::rnn_direction::bidirectional_concat
                                                        : dnnl::rnn_direction::unidirectional_left2right;
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  dnnl::rnn_primitive_desc_base descriptor;
  if (problem.op == "lstm")
    descriptor = dnnl::lstm_forward::primitive_desc(engine, inference, direction, x, none, none, any("w"), any("r"),
                                                    bias, y, none, none, attributes);
  else if (problem.op == "gru")
    descriptor = dnnl::lbr_gru_forward::primitive_desc(engine, inference, direction, x, none, any("w"), any("r"), bias,
                                                       y, none, attributes);
  else
    descriptor = dnnl::vanilla_rnn_forward::primitive_desc(engine, inference, dnnl::algorithm::eltwise_tanh, direction,
                                                           x, none, any("w"), any("r"), bias, y, none, attributes);

  std::vector<std::shared_ptr<char>> owners;
  const auto allocated = [&](const memory::desc& layout) {
    return memory(layout, engine, owners.emplace_back(allocate(layout.get_size())).get());
  };
  const auto packed = [&](memory plain, const memory::desc& layout) {
    memory weights = allocated(layout);
    dnnl::reorder(plain, weights).execute(stream, plain, weights);
    return weights;
  };
  const std::unordered_map<int, memory> arguments = {
      {DNNL_ARG_SRC_LAYER, given("x")},
      {DNNL_ARG_WEIGHTS_LAYER, packed(given("w"), descriptor.weights_layer_desc())},
      {DNNL_ARG_WEIGHTS_ITER, packed(given("r"), descriptor.weights_iter_desc())},
      {DNNL_ARG_BIAS, given("bias")},
      {DNNL_ARG_DST_LAYER, given("y")},
      {DNNL_ARG_SCRATCHPAD, allocated(descriptor.scratchpad_desc())}};
  Runner runner;
  runner.calls.emplace_back([layers = dnnl::primitive(descriptor.get()), stream, arguments, owners]() mutable {
    layers.execute(stream, arguments);
    stream.wait();
  });
  runner.kernel = [name = std::string(descriptor.impl_info_str())] { return name; };
  return runner;
}

}  // namespace bench

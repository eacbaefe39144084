// A matmul of narrow types in oneDNN, with its weights reordered beforehand.
#include <omp.h>

#include <cstring>
#include <oneapi/dnnl/dnnl.hpp>

#include "bench.hpp"

namespace bench {

Runner prepare_onednn_narrow(const NarrowMatmul& problem) {
  using dnnl::memory;
  using Type = memory::data_type;
  const std::map<std::string, Type> types = {{"f32", Type::f32}, {"bf16", Type::bf16},     {"f16", Type::f16},
                                             {"s32", Type::s32}, {"s8", Type::s8},         {"u8", Type::u8},
                                             {"s4", Type::s4},   {"f8e4m3", Type::f8_e4m3}};
  omp_set_num_threads(problem.threads);
  const int64_t rows = problem.sizes[0], depth = problem.sizes[1], columns = problem.sizes[2];
  const auto matrix = [&](const memory::dims& shape, const std::string& type,
                          memory::format_tag tag = memory::format_tag::ab) {
    return memory::desc(shape, types.at(type), tag);
  };
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const auto at = [&](const memory::desc& layout, uintptr_t address) {
    return memory(layout, engine, reinterpret_cast<void*>(address));  // NOLINT(performance-no-int-to-ptr)
  };
  const memory::desc x = matrix({rows, depth}, problem.types[0]), y = matrix({rows, columns}, problem.types[2]);
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  if (problem.group) {
    attributes.set_scales(DNNL_ARG_WEIGHTS, 3, {problem.group, 1});
    attributes.set_fpmath_mode(dnnl::fpmath_mode::strict, true);
  }
  // It has no reorder into its blocked layouts for 4 bits.
  const auto layout = problem.types[1] == "s4" ? memory::format_tag::ab : memory::format_tag::any;
  const dnnl::matmul::primitive_desc descriptor(engine, x, matrix({depth, columns}, problem.types[1], layout), y,
                                                attributes, true);
  if (!descriptor) return {};

  Runner runner;
  dnnl::stream stream(engine);
  const dnnl::matmul matmul(descriptor);
  const auto scratch = allocate(descriptor.scratchpad_desc().get_size());
  for (const auto& copy : problem.copies) {
    const auto packed = allocate(descriptor.weights_desc().get_size());
    memory given = at(matrix({depth, columns}, problem.types[1]), copy[1]);
    memory weights(descriptor.weights_desc(), engine, packed.get());
    if (given.get_desc() == weights.get_desc())
      std::memcpy(packed.get(), given.get_data_handle(), given.get_desc().get_size());
    else
      dnnl::reorder(given, weights).execute(stream, given, weights);
    std::unordered_map<int, memory> arguments = {
        {DNNL_ARG_SRC, at(x, copy[0])},
        {DNNL_ARG_WEIGHTS, weights},
        {DNNL_ARG_DST, at(y, copy[2])},
        {DNNL_ARG_SCRATCHPAD, {descriptor.scratchpad_desc(), engine, scratch.get()}}};
    if (problem.group)
      arguments[DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS] = at(matrix({depth / problem.group, columns}, "f32"), copy[3]);
    runner.calls.emplace_back([matmul, stream, arguments, packed, scratch]() mutable {
      matmul.execute(stream, arguments);
      stream.wait();
    });
  }
  runner.kernel = [name = std::string(descriptor.impl_info_str())] { return name; };
  return runner;
}

}  // namespace bench

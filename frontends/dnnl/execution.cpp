// Primitives, and their execution.
#include <array>

#include "primitive.hpp"
#include "verbose.hpp"

using namespace kiln::dnnl;

struct dnnl_primitive {
  dnnl_primitive_desc descriptor;
};

namespace {

using Arguments = std::span<const dnnl_exec_arg_t>;

const dnnl_memory* find(Arguments arguments, int argument) {
  for (const dnnl_exec_arg_t& given : arguments)
    if (given.arg == argument) return given.memory;
  return nullptr;
}

void* address_of(const Primitive& primitive, const Primitive::Port& port, Arguments arguments) {
  static double zero = 0;
  if (port.argument == Primitive::unread) return &zero;
  const dnnl_memory* memory = find(arguments, port.argument);
  if (memory && memory->data) [[likely]]
    return static_cast<std::byte*>(memory->data) + port.offset;
  require(primitive.layout(port.argument).is_empty(), "argument {} is missing, or has no data", port.argument);
  return nullptr;
}

/// The primitive for the sizes that the arguments have.
std::shared_ptr<const Primitive> specialized(const Primitive& primitive, Arguments arguments) {
  Request request{primitive.kind, primitive.propagation, {}, primitive.parameters};
  for (const auto& [argument, layout] : primitive.layouts) {
    if (argument >= DNNL_ARG_WORKSPACE) break;
    const Layout* known = &layout;
    if (layout.is_run_time()) {
      const dnnl_memory* memory = find(arguments, argument);
      require(memory && memory->layout.type == layout.type &&
                  std::ranges::equal(layout.dims, memory->layout.dims,
                                     [](int64_t a, int64_t b) { return is_one_of(a, b, run_time); }),
              "argument {} is missing, or does not fit its descriptor", argument);
      known = &memory->layout;
    }
    request.arguments.emplace_back(argument, known);
  }
  return primitive_for(request, &primitive.attributes, primitive.recipe);
}

void run(const Primitive& primitive, Arguments arguments, kiln::Executor* executor) {
  if (!primitive.program) return;
  const size_t inputs = primitive.inputs.size(), outputs = primitive.outputs.size();
  std::array<void*, 32> few;
  std::vector<void*> many(inputs + outputs > few.size() ? inputs + outputs : 0);
  void** const addresses = many.empty() ? few.data() : many.data();
  for (size_t i = 0; i < inputs + outputs; ++i)
    addresses[i] = address_of(primitive, i < inputs ? primitive.inputs[i] : primitive.outputs[i - inputs], arguments);

  kiln::PlannedProgram::Resources resources{.executor = executor};
  if (const dnnl_memory* weights = primitive.packed_argument ? find(arguments, primitive.packed_argument) : nullptr)
    resources.packed = weights->packed(primitive.program->packed_format());
  if (const dnnl_memory* scratch = find(arguments, DNNL_ARG_SCRATCHPAD); scratch && scratch->data)
    resources.scratch = {static_cast<std::byte*>(scratch->data), static_cast<size_t>(scratch->layout.bytes())};
  primitive.program->run({addresses, inputs}, {addresses + inputs, outputs}, resources);

  for (const Primitive::Port& port : primitive.outputs)
    if (const dnnl_memory* memory = find(arguments, port.argument); memory && memory->layout.packed_bytes)
      memory->pack(executor);
}

}  // namespace

dnnl_status_t dnnl_primitive_create(dnnl_primitive_t* primitive, const_dnnl_primitive_desc_t primitive_desc) {
  return hand_out(primitive, [&] {
    const dnnl_primitive_desc& made = at(primitive_desc);
    if (is_verbose(Verbose::create))
      log_primitive(made.was_cached ? "create:cache_hit" : "create:cache_miss", *made.primitive, made.milliseconds);
    return dnnl_primitive{made};
  });
}

dnnl_status_t dnnl_primitive_execute(const_dnnl_primitive_t primitive, dnnl_stream_t stream, int nargs,
                                     const dnnl_exec_arg_t* args) {
  return guarded([&] {
    require(nargs == 0 || (nargs > 0 && args), "there are no arguments");
    const Arguments arguments(args, nargs);
    const Stopwatch watch(Verbose::execute);
    const Primitive& given = *at(primitive).descriptor.primitive;
    const std::shared_ptr<const Primitive> sized = given.recipe ? specialized(given, arguments) : nullptr;
    run(sized ? *sized : given, arguments, at(stream).threads.executor());
    if (watch) log_primitive("exec", sized ? *sized : given, watch.milliseconds());
  });
}

dnnl_status_t dnnl_primitive_get_primitive_desc(const_dnnl_primitive_t primitive,
                                                const_dnnl_primitive_desc_t* primitive_desc) {
  return guarded([&] { at(primitive_desc) = &at(primitive).descriptor; });
}

dnnl_status_t dnnl_primitive_destroy(dnnl_primitive_t primitive) { return destroy(primitive); }

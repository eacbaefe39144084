#include <algorithm>
#include <atomic>
#include <future>
#include <kiln/onnx.hpp>
#include <thread>

#include "check.hpp"
#include "errors.hpp"
#include "specializer.hpp"
#include "tensors.hpp"

namespace kiln::onnx {
namespace {

/// Most of the time goes into the first touch of fresh memory, which threads can share.
std::vector<Tensor> decode_tensors(const std::vector<std::string_view>& messages, ModelFiles* files, int threads) {
  constexpr size_t most_threads = 4, least_share = 16;
  std::vector<Tensor> tensors(messages.size());
  std::vector<std::exception_ptr> failures(messages.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < messages.size(); i = next++) {
      try {
        tensors[i] = decode_tensor(messages[i], files);
      } catch (...) {
        failures[i] = std::current_exception();
        next = messages.size();
      }
    }
  };
  const size_t offered = threads > 0 ? threads : std::thread::hardware_concurrency();
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min({offered, most_threads, messages.size() / least_share}))
    helpers.push_back(std::async(work));
  work();
  helpers.clear();
  for (const std::exception_ptr& failure : failures)
    if (failure) std::rethrow_exception(failure);
  return tensors;
}

ModelProto read_model(std::string_view bytes, ModelFiles* files, int threads) {
  std::vector<std::string_view> tensor_messages;
  ModelProto model = parse_model(bytes, tensor_messages);
  check_and_sort(model);
  model.tensors = decode_tensors(tensor_messages, files, threads);
  return model;
}

/// `inferred` fills in what the file leaves out.
ModelPort port_of(std::string_view role, const ValueInfo& info, const Port* inferred = nullptr) {
  return within(fmt::format("{} {:?}", role, info.name), [&] {
    if (!info.is_tensor) unsupported("sequences, maps, optional values and sparse tensors are not supported");
    const DType dtype = inferred && info.type_code == 0 ? inferred->dtype : dtype_from_code(info.type_code);
    if (inferred && inferred->dtype != dtype)
      invalid("it is computed as {}, but declared as {}", name_of(inferred->dtype), name_of(dtype));
    ModelPort port{info.name, dtype, info.shape.value_or(inferred ? inferred->shape : Dims()), info.size_names,
                   info.shape || inferred};
    port.size_names.resize(port.shape.size());
    return port;
  });
}

}  // namespace

class Model::Impl {
 public:
  Impl(ModelProto model, Device device, const CompileOptions& options) : metadata(std::move(model.metadata)) {
    Pins pins;
    for (const ValueInfo& input : model.graph.inputs) {
      inputs.push_back(port_of("input", input));
      pins.push_back(input.shape ? Pin::none : Pin::rank);
    }
    std::variant<Graph, Pins> imported = pins;
    if (std::ranges::count(pins, Pin::rank) == 0) imported = import_model(model, inputs, pins, {});
    if (Graph* graph = std::get_if<Graph>(&imported)) {
      model.tensors.clear();  // Leaves the graph as their only owner, so that each goes as soon as it is packed.
      program = compile(std::move(*graph), device, options);
    }
    for (const ValueInfo& output : model.graph.outputs)
      outputs.push_back(port_of("output", output, program ? &program->outputs()[outputs.size()] : nullptr));
    if (!program)
      specializer = std::make_unique<Specializer>(std::move(model), inputs, std::get<Pins>(imported), device, options);
  }

  std::vector<ModelPort> inputs, outputs;
  std::map<std::string, std::string> metadata;
  // One of these two is set.
  std::optional<Program> program;
  std::unique_ptr<Specializer> specializer;
};

Model Model::load(const std::filesystem::path& path, Device device, const CompileOptions& options) {
  auto files = std::make_unique<ModelFiles>(path);
  return within(fmt::format("{:?}", path.string()), [&] {
    ModelProto model = read_model(files->model().bytes(), files.get(), options.threads);
    files.reset();
    return Model(std::make_shared<Impl>(std::move(model), device, options));
  });
}

Model Model::parse(std::span<const std::byte> bytes, Device device, const CompileOptions& options) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return Model(std::make_shared<Impl>(read_model(text, nullptr, options.threads), device, options));
}

const std::vector<ModelPort>& Model::inputs() const { return impl_->inputs; }
const std::vector<ModelPort>& Model::outputs() const { return impl_->outputs; }
const std::map<std::string, std::string>& Model::metadata() const { return impl_->metadata; }

Program Model::program(Views inputs, void* queue) const {
  return impl_->program ? *impl_->program : impl_->specializer->program(inputs, queue);
}

}  // namespace kiln::onnx

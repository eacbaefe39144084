#include "specializer.hpp"

#include <algorithm>

#include "errors.hpp"

namespace kiln::onnx {
namespace {

/// Each program packs its own weights. Two always fit, for a model that switches between two branches.
size_t programs_in_budget(const ModelProto& model) {
  constexpr int64_t budget = int64_t{256} << 20;
  int64_t bytes = 1;
  for (const Tensor& tensor : model.tensors) bytes += tensor.size() * size_of(tensor.dtype());
  return std::clamp<int64_t>(budget / bytes, 2, 32);
}

}  // namespace

Specializer::Specializer(ModelProto model, std::vector<ModelPort> ports, Pins pins, Device device,
                         const CompileOptions& options)
    : model_(std::move(model)),
      ports_(std::move(ports)),
      first_pins_(std::move(pins)),
      device_(device),
      options_(options),
      capacity_(programs_in_budget(model_)) {}

Program Specializer::program(Views inputs, void* queue) {
  check(inputs);
  {
    const std::lock_guard lock(mutex_);
    const auto found =
        std::ranges::find_if(entries_, [&](const Entry& e) { return e.key == key_of(e.pins, inputs, queue); });
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
      return found->program;
    }
  }
  // Compiling takes no lock, so that threads whose programs are ready go on.
  Pins pins = first_pins_;
  for (;;) {
    std::string key = key_of(pins, inputs, queue);
    auto imported = import_model(model_, ports_, pins, inputs);
    if (Pins* more = std::get_if<Pins>(&imported)) {
      pins = std::move(*more);
      continue;
    }
    Program program = compile(std::get<Graph>(std::move(imported)), device_, options_);
    const std::lock_guard lock(mutex_);
    entries_.push_front({std::move(pins), std::move(key), program});
    if (entries_.size() > capacity_) entries_.pop_back();
    return program;
  }
}

/// A program checks its own inputs, but one that is specialized on a wrong input would accept it.
void Specializer::check(Views inputs) const {
  if (inputs.size() != ports_.size())
    invalid("the model is given {} inputs; expected {}", inputs.size(), ports_.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ModelPort& port = ports_[i];
    const auto fits = [](int64_t given, int64_t declared) {
      return given >= 0 && (declared == dynamic || given == declared);
    };
    const Dims declared = port.has_shape ? port.shape : Dims::filled(inputs[i].shape.size(), dynamic);
    if (inputs[i].dtype != port.dtype || !std::ranges::equal(inputs[i].shape, declared, fits))
      invalid("input {:?} is {} {}; expected {} {}", port.name, name_of(inputs[i].dtype), to_string(inputs[i].shape),
              name_of(port.dtype), to_string(declared));
  }
}

std::string Specializer::key_of(const Pins& pins, Views inputs, void* queue) const {
  std::string key;
  for (size_t i = 0; i < pins.size(); ++i) {
    const View& input = inputs[i];
    if (pins[i] >= Pin::rank) key += static_cast<char>(input.shape.size());
    if (pins[i] >= Pin::shape) key += to_string(input.shape);
    if (pins[i] < Pin::elements) continue;
    const int64_t count = element_count(input.shape);
    if (count > max_pinned_elements)
      unsupported("input {:?} decides the model's graph, and has {} elements; Kiln supports up to {}", ports_[i].name,
                  count, max_pinned_elements);
    if (count == 0) continue;
    if (!input.data) invalid("input {:?} decides the model's graph, but its data is null", ports_[i].name);
    synchronize(input.device, queue);
    key.append(static_cast<const char*>(Tensor::copy_of(input).data()), count * size_of(input.dtype));
  }
  return key;
}

}  // namespace kiln::onnx

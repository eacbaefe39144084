#include "inputs.hpp"

#include <algorithm>

#include "npy.hpp"
#include "tensors.hpp"
#include "text.hpp"

namespace kiln::cli {
namespace {

using onnx::ModelPort;

bool mentions(std::string name, std::initializer_list<std::string_view> words) {
  name = lower_case(std::move(name));
  return std::ranges::any_of(words, [&](std::string_view word) { return name.find(word) != std::string::npos; });
}

void require_fit(const ModelPort& port, DType dtype, const Dims& shape) {
  const auto fits = [](int64_t given, int64_t declared) { return declared == dynamic || given == declared; };
  if (dtype != port.dtype || (port.has_shape && !std::ranges::equal(shape, port.shape, fits)))
    fail("input {:?} is given as {}; expected {}", port.name, describe(dtype, shape),
         port.has_shape ? describe(port.dtype, port.shape) : std::string(name_of(port.dtype)));
}

/// The model's named sizes, such as "batch". Every axis of one name gets the same size.
class NamedSizes {
 public:
  NamedSizes(const Ports& ports, const std::vector<std::string>& arguments) {
    for (const std::string& argument : arguments) {
      const size_t equals = argument.rfind('=');
      if (equals == 0 || equals == std::string::npos) fail("--size is {:?}; expected NAME=SIZE", argument);
      const std::string name = argument.substr(0, equals);
      const auto has_it = [&](const ModelPort& port) { return std::ranges::count(port.size_names, name) > 0; };
      if (std::ranges::none_of(ports, has_it)) fail("none of the model's inputs has a size named {:?}", name);
      sizes_[name] = parse_size(argument.substr(equals + 1));
    }
  }

  void learn(const ModelPort& port, const Dims& shape) {
    for (int axis = 0; axis < port.shape.size(); ++axis) sizes_.emplace(port.size_names[axis], shape[axis]);
    given_.emplace(std::pair(port.dtype, to_string(port.shape)), shape);
  }

  Dims choose(const ModelPort& port) {
    if (!port.has_shape) fail("the model declares no shape for input {:?}: give --input or --shape", port.name);
    Dims shape = port.shape;
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] != dynamic) continue;
      const std::string& name = port.size_names[axis];
      shape[axis] = name.empty() ? guess(port, axis, name) : named(port, axis, name);
    }
    return shape;
  }

 private:
  /// Exporters also write sums, such as "past_length + 1".
  int64_t named(const ModelPort& port, int axis, const std::string& name) {
    if (const auto known = sizes_.find(name); known != sizes_.end()) return known->second;
    int64_t sum = 0;
    for (const std::string_view part : split(name, "+")) {
      const std::string term(trim(part));
      const bool is_number = !term.empty() && term.find_first_not_of("0123456789") == std::string::npos;
      const int64_t size = is_number ? parse_size(term) : sizes_.emplace(term, guess(port, axis, term)).first->second;
      if (__builtin_add_overflow(sum, size, &sum)) fail("size {:?} overflows", name);
    }
    return sum;
  }

  int64_t guess(const ModelPort& port, int axis, const std::string& name) const {
    // Exporters often name a mask's sizes apart from those of its token ids.
    if (const auto twin = given_.find({port.dtype, to_string(port.shape)}); twin != given_.end())
      return twin->second[axis];
    if (mentions(name, {"seq", "length", "token"})) return 128;
    if (axis == 0 || mentions(name, {"batch"})) return 1;
    if (port.shape.size() != 4) return 128;
    const bool is_channels = mentions(name, {"channel"}) || (axis == 1 && port.shape[3] != 3);
    return is_channels ? 3 : 224;
  }

  std::map<std::string, int64_t> sizes_;
  std::map<std::pair<DType, std::string>, Dims> given_;  ///< The shapes that are given, by declared type and shape.
};

/// Elements that suit what the input's name and type say that it is.
Tensor make_up(const ModelPort& port, const Dims& shape, std::mt19937& random) {
  const bool is_mask = mentions(port.name, {"mask"});
  if ((is_float(port.dtype) || (is_code(port.dtype) && port.dtype < s4)) && !is_mask)
    return convert(random_floats(shape, random), port.dtype);
  const Tensor tensor(s64, shape);
  const auto fill = [&](auto element) {
    for (int64_t i = 0, count = tensor.size(); i < count; ++i) tensor.data<int64_t>()[i] = element(i);
    return convert(tensor, port.dtype);
  };
  if (is_mask) return fill([](int64_t) { return 1; });
  if (port.dtype == boolean || mentions(port.name, {"type", "segment"})) return fill([](int64_t) { return 0; });
  if (shape.empty()) return fill([](int64_t) { return 1; });
  if (mentions(port.name, {"position"})) return fill([&](int64_t i) { return i % shape.back(); });
  // Pixels, or token ids that even a vocabulary of characters has.
  return fill([&](int64_t) { return static_cast<int64_t>(random() % (size_of(port.dtype) == 1 ? 256 : 32)); });
}

}  // namespace

std::vector<std::optional<std::string>> assign(const std::vector<std::string>& arguments, const Ports& ports,
                                               std::string_view role) {
  std::vector<std::optional<std::string>> assigned(ports.size());
  std::vector<std::string> unnamed;
  for (const std::string& argument : arguments) {
    const auto port =
        std::ranges::find_if(ports, [&](const ModelPort& p) { return argument.starts_with(p.name + "="); });
    std::error_code ignored;
    if (port != ports.end()) {
      std::optional<std::string>& slot = assigned[port - ports.begin()];
      if (slot) fail("{} {:?} is given twice", role, port->name);
      slot = argument.substr(port->name.size() + 1);
    } else if (argument.find('=') == std::string::npos || std::filesystem::exists(argument, ignored)) {
      unnamed.push_back(argument);
    } else {
      std::string names;
      for (const ModelPort& p : ports) names += fmt::format("{}{:?}", names.empty() ? "" : ", ", p.name);
      fail("the model has no {} {:?}; it has {}", role, split(argument, "=")[0], names);
    }
  }
  for (const std::string& argument : unnamed) {
    const auto slot = std::ranges::find(assigned, std::optional<std::string>());
    if (slot == assigned.end()) fail("no {} is left for {:?}: the model has {}", role, argument, ports.size());
    *slot = argument;
  }
  return assigned;
}

Tensor read_tensor(const std::filesystem::path& path) {
  const std::string bytes = read_file(path);
  try {
    return path.extension() == ".pb" ? onnx::parse_tensor(std::as_bytes(std::span(bytes))) : parse_npy(bytes);
  } catch (const Error& error) {
    throw Error(error.kind(), fmt::format("{:?}: {}", path.string(), error.what()));
  }
}

std::vector<Tensor> prepare_inputs(const Ports& ports, const InputOptions& options) {
  const auto files = assign(options.files, ports, "input");
  const auto shapes = assign(options.shapes, ports, "input");
  NamedSizes sizes(ports, options.sizes);
  std::vector<Tensor> tensors(ports.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    if (files[i] && shapes[i]) fail("input {:?} is given both a file and a shape", ports[i].name);
    if (!files[i] && !shapes[i]) continue;
    if (files[i]) tensors[i] = as_codes(read_tensor(*files[i]), ports[i].dtype);
    const Dims shape = files[i] ? tensors[i].shape() : parse_shape(*shapes[i]);
    require_fit(ports[i], files[i] ? tensors[i].dtype() : ports[i].dtype, shape);
    sizes.learn(ports[i], shape);
  }
  std::mt19937 random(options.seed);
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!files[i]) tensors[i] = make_up(ports[i], shapes[i] ? parse_shape(*shapes[i]) : sizes.choose(ports[i]), random);
    fmt::print("input    {}: {}, {}\n", printable(ports[i].name), describe(tensors[i].dtype(), tensors[i].shape()),
               files[i] ? "from " + printable(*files[i]) : "generated");
  }
  return tensors;
}

}  // namespace kiln::cli

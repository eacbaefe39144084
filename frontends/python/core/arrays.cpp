#include "arrays.hpp"

#include <nanobind/stl/pair.h>

#include <algorithm>
#include <array>

namespace kiln::python {
namespace {

using Access = Arrays::Access;
using Borrowed = nb::ndarray<nb::ro>;

// These are set while the GIL is held, and never released.
struct {
  nb::handle array, scalar;
} numpy;
struct {
  nb::handle module, tensor, to_dlpack, from_dlpack, requires_grad, is_neg;
} torch;

nb::handle tensor_type;

// DLPack's numbers for devices.
constexpr int dl_cuda_host = 3, dl_opencl = 4;

nb::handle keep(nb::object object) { return object.release(); }
bool is_a(nb::handle object, nb::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

/// Never imports PyTorch: until the caller has, nothing is its tensor.
bool is_torch_tensor(nb::handle object) {
  if (!torch.tensor.is_valid()) {
    const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!module.is_valid() || !nb::hasattr(module, "from_dlpack")) return false;
    torch = {module.inc_ref(),
             keep(module.attr("Tensor")),
             keep(module.attr("to_dlpack")),
             keep(module.attr("from_dlpack")),
             PyUnicode_InternFromString("requires_grad"),
             PyUnicode_InternFromString("is_neg")};
  }
  return is_a(object, torch.tensor);
}

/// The types that NumPy has only through ml_dtypes, and does not export. They travel as their bits.
struct Extension {
  DType type;
  const char* name;
  bool is_in_torch;
};
constexpr Extension extensions[] = {{bf16, "bfloat16", true},      {f8e4m3, "float8_e4m3fn", true},
                                    {f8e5m2, "float8_e5m2", true}, {f4e2m1, "float4_e2m1fn", false},
                                    {s4, "int4", false},           {u4, "uint4", false}};

template <class Matches>
const Extension* find_extension(const Matches& matches) {
  const auto* found = std::ranges::find_if(extensions, matches);
  return found == std::end(extensions) ? nullptr : found;
}

nb::dlpack::dtype dlpack_type(DType type) {
  constexpr uint8_t dl_float8_e4m3fn = 10, dl_float8_e5m2 = 12;
  if (type == f8e4m3 || type == f8e5m2) return {type == f8e4m3 ? dl_float8_e4m3fn : dl_float8_e5m2, 8, 1};
  using enum nb::dlpack::dtype_code;
  const auto code = type == bf16                ? Bfloat
                    : is_float(type)            ? Float
                    : type == boolean           ? Bool
                    : type == u8 || type == u16 ? UInt
                                                : Int;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(type)), 1};
}

bool is_host(Device device) { return device.kind == Device::Kind::cpu; }
bool is_cuda(int dl_type) { return dl_type == nb::device::cuda::value || dl_type == nb::device::cuda_managed::value; }
std::pair<int, int> dlpack_device(Device device) {
  constexpr int types[] = {nb::device::cpu::value, nb::device::cuda::value, dl_opencl};
  return {types[static_cast<int>(device.kind)], device.index};
}

std::string attribute_text(nb::handle object, const char* name) {
  return nb::str(nb::getattr(object, name, nb::str("unknown"))).c_str();
}

[[noreturn]] void refuse(Error::Kind kind, nb::handle object, const std::string& reason) {
  throw Error(kind,
              "can't use this " + class_name(object) + " of type " + attribute_text(object, "dtype") + ": " + reason);
}

DType element_type(const Borrowed& array, nb::handle object) {
  for (int type = 0; type <= static_cast<int>(f8e5m2); ++type)
    if (dlpack_type(static_cast<DType>(type)) == array.dtype()) return static_cast<DType>(type);
  refuse(Error::Kind::unsupported, object, "Kiln has no such element type");
}

/// Not valid if the object won't lend its memory on these terms.
Borrowed borrow(nb::handle object, Access access) {
  if (access == Access::read) {
    Borrowed array;
    return nb::try_cast(object, array, false) ? array : Borrowed();
  }
  nb::ndarray<> array;
  return nb::try_cast(object, array, false) ? Borrowed(array) : Borrowed();
}

/// Tensor.__dlpack__ is slow, and refuses parameters even where no gradient is recorded.
nb::object torch_capsule(nb::handle tensor, Access access) {
  if (tensor.attr(torch.requires_grad).is(Py_True) && torch.module.attr("is_grad_enabled")().is(Py_True))
    refuse(Error::Kind::invalid, tensor,
           "it requires grad, and Kiln records no gradients; use torch.no_grad() or tensor.detach()");
  if (tensor.attr(torch.is_neg)().is(Py_True))
    refuse(Error::Kind::unsupported, tensor, "its memory holds the negated elements; use tensor.resolve_neg()");
  // Autograd must notice if it has saved the elements that are about to change.
  if (access == Access::write) torch.module.attr("autograd").attr("graph").attr("increment_version")(tensor);
  try {
    return torch.to_dlpack(tensor);
  } catch (const nb::python_error& error) {
    refuse(Error::Kind::unsupported, tensor, nb::str(error.value()).c_str());
  }
}

template <class... Library>
nb::object lend(Tensor tensor, DType type) {
  auto held = std::make_unique<Tensor>(std::move(tensor));
  const nb::capsule owner(held.get(), [](void* pointer) noexcept { delete static_cast<Tensor*>(pointer); });
  const View& view = held.release()->view();
  std::array<size_t, max_rank> shape{};
  std::ranges::copy(view.shape, shape.begin());
  const auto [device_type, device_index] = dlpack_device(view.device);
  return nb::ndarray<Library...>(view.data, view.shape.size(), shape.data(), owner, view.strides.begin(),
                                 dlpack_type(type), device_type, device_index)
      .cast();
}

const Extension* extension_of(DType type) {
  return find_extension([&](const Extension& one) { return one.type == type; });
}

nb::object to_numpy(Tensor tensor) {
  const DType type = tensor.dtype();
  const Extension* extension = extension_of(type);
  if (!extension) return lend<nb::numpy>(std::move(tensor), type);
  return lend<nb::numpy>(std::move(tensor), type == bf16 ? u16 : u8)
      .attr("view")(nb::module_::import_("ml_dtypes").attr(extension->name));
}

void require_dlpack_type(DType type) {
  if (const Extension* extension = extension_of(type); extension && !extension->is_in_torch)
    throw Error(Error::Kind::unsupported, std::string("a result of type ") + extension->name +
                                              " can only be a NumPy array; return kiln.pack of it");
}

Tensor moved(const View& source, Device device, void* queue) {
  return without_gil([&] {
    Tensor tensor = dense_like(source, device);
    synchronize(source.device, queue);
    copy(source, tensor);
    return tensor;
  });
}

/// Tensor.__dlpack__. The work on the device's own queue is not ordered with any other stream's, so that one waits.
nb::object export_tensor(const Tensor& tensor, nb::handle stream, const nb::kwargs& options) {
  require_dlpack_type(tensor.dtype());
  const Device device = tensor.view().device;
  constexpr intptr_t legacy_stream = 1;
  if (device.kind == Device::Kind::opencl || (!stream.is_none() && nb::cast<intptr_t>(stream) > legacy_stream))
    without_gil([&] { synchronize(device); });
  return lend<nb::array_api>(tensor, tensor.dtype()).attr("__dlpack__")(**options);
}

void bind_tensor(nb::module_& module) {
  tensor_type = nb::class_<Tensor>(module, "Tensor", "An array that Kiln owns, on any device. See `kiln.to_device`.")
                    .def_prop_ro("dtype", &Tensor::dtype)
                    .def_prop_ro("shape", &Tensor::shape)
                    .def_prop_ro("strides", &Tensor::strides, "In elements.")
                    .def_prop_ro("device", [](const Tensor& tensor) { return tensor.view().device.name(); })
                    .def(
                        "numpy", [](const Tensor& tensor) { return to_numpy(moved(tensor, Device::cpu(), nullptr)); },
                        "Waits for the device, and returns a copy.")
                    .def("__dlpack__", export_tensor, nb::arg("stream").none() = nb::none(), nb::arg("options"))
                    .def("__dlpack_device__", [](const Tensor& tensor) { return dlpack_device(tensor.view().device); })
                    .def("__repr__", [](const Tensor& tensor) {
                      return "<kiln.Tensor " + std::string(name_of(tensor.dtype())) + " " + to_string(tensor.shape()) +
                             " on " + tensor.view().device.name() + ">";
                    });
  module.def(
      "to_device",
      [](nb::handle object, const std::string& device) {
        Arrays array;
        array.add(object);
        return moved(array.views()[0], Device::parse(device), array.queue());
      },
      nb::arg().none(), nb::arg());
}

}  // namespace

bool is_numpy_scalar(nb::handle object) { return is_a(object, numpy.scalar); }

bool is_array(nb::handle object) {
  return is_a(object, numpy.array) || (!is_numpy_scalar(object) && nb::ndarray_check(object));
}

Arrays::Arrays(nb::handle iterable, Access access) : access_(access) {
  for (const nb::handle object : iterable) add(object);
}

void Arrays::follow(const Arrays& others) {
  leader_ = others.leader_;
  device_ = others.device_;
  queue_ = others.queue_;
}

void Arrays::lead_with(nb::handle object, Device device) {
  if (leader_.is_valid() && (is_host(device) || !is_host(device_))) return;
  leader_ = nb::borrow(object);
  device_ = device;
  if (device.kind != Device::Kind::cuda) return;
  static const nb::handle library_of = keep(nb::module_::import_("kiln._libraries").attr("library_of"));
  if (nb::object found = library_of(object); !found.is_none()) {
    library_ = std::move(found);
    queue_ = reinterpret_cast<void*>(
        nb::cast<uintptr_t>(library_.attr("current_stream")(device.index)));  // NOLINT(performance-no-int-to-ptr)
  }
}

/// For an array on a CUDA device, a capsule whose elements are ready on `queue_`; any other object is itself.
nb::object Arrays::cuda_capsule(nb::handle object) {
  if (!nb::hasattr(object, "__dlpack_device__")) return nb::borrow(object);
  const nb::object place = object.attr("__dlpack_device__")();
  if (!is_cuda(nb::cast<int>(place[0]))) return nb::borrow(object);
  lead_with(object, Device::cuda(nb::cast<int>(place[1])));
  // DLPack calls the null stream 1.
  return object.attr("__dlpack__")(nb::arg("stream") = std::max<uintptr_t>(reinterpret_cast<uintptr_t>(queue_), 1));
}

void Arrays::add(nb::handle object) {
  if (views_.empty()) {
    views_.reserve(4);
    borrowed_.reserve(4);
    held_.reserve(4);
  }
  held_.push_back(nb::borrow(object));
  if (is_a(object, tensor_type)) {
    const View& view = views_.emplace_back(nb::cast<const Tensor&>(object));
    lead_with(object, view.device);
    if (queue_) without_gil([&] { synchronize(view.device); });
    return;
  }
  const bool is_numpy = is_a(object, numpy.array), is_torch = !is_numpy && is_torch_tensor(object);
  Borrowed array = is_numpy ? borrow(object, access_)
                            : borrow(is_torch ? torch_capsule(object, access_) : cuda_capsule(object), access_);
  const Extension* as_bits = find_extension([&](const Extension& extension) {
    return !array.is_valid() && is_numpy && attribute_text(object, "dtype") == extension.name;
  });
  if (as_bits) array = borrow(object.attr("view")(as_bits->type == bf16 ? "uint16" : "uint8"), access_);

  if (!array.is_valid()) {
    if (!is_array(object)) throw Error(Error::Kind::invalid, "expected an array, not " + class_name(object));
    if (access_ == Access::write && borrow(object, Access::read).is_valid())
      refuse(Error::Kind::invalid, object, "it is read-only, and an output or a cache must be writable");
    refuse(Error::Kind::unsupported, object,
           "expected numbers in this machine's byte order, at strides that are whole elements");
  }
  const int place = array.device_type();
  if (place != nb::device::cpu::value && place != dl_cuda_host && !is_cuda(place))
    refuse(Error::Kind::unsupported, object,
           "it is on device " + attribute_text(object, "device") + ", not the CPU or a CUDA device");
  const Device device = is_cuda(place) ? Device::cuda(array.device_id()) : Device::cpu();
  lead_with(object, device);
  if (is_torch && !is_host(device) && !is_torch_tensor(leader_)) cuda_capsule(object.attr("detach")());

  const size_t rank = array.ndim();
  views_.push_back({const_cast<void*>(array.data()), as_bits ? as_bits->type : element_type(array, object),
                    Dims(array.shape_ptr(), array.shape_ptr() + rank),
                    Dims(array.stride_ptr(), array.stride_ptr() + rank), device});
  borrowed_.push_back(std::move(array));
}

void Arrays::check_written(const Program& program) const {
  const std::vector<Port>& ports = program.inputs();
  for (size_t i = 0; i < std::min(held_.size(), ports.size()); ++i) {
    if (!ports[i].is_written) continue;
    Arrays writable(Access::write);
    writable.follow(*this);
    writable.add(held_[i]);
  }
}

nb::object Arrays::allocate(View& layout) const {
  require_dlpack_type(layout.dtype);
  const nb::object made = library_.attr("empty")(leader_, layout.dtype, layout.shape, layout.strides);
  layout.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(made[1]));  // NOLINT(performance-no-int-to-ptr)
  return made[0];
}

nb::object Arrays::same_kind(Tensor tensor) const {
  if (tensor.view().device != device_) tensor = moved(tensor, device_, nullptr);
  if (!leader_.is_valid() || is_a(leader_, numpy.array) || is_numpy_scalar(leader_)) return to_numpy(std::move(tensor));
  if (is_a(leader_, tensor_type)) return nb::cast(std::move(tensor));
  const DType type = tensor.dtype();
  require_dlpack_type(type);
  if (is_torch_tensor(leader_)) return torch.from_dlpack(lend<>(std::move(tensor), type));
  if (nb::hasattr(leader_, "__array_namespace__"))
    return leader_.attr("__array_namespace__")().attr("from_dlpack")(std::move(tensor));
  return is_host(device_) ? to_numpy(std::move(tensor)) : nb::cast(std::move(tensor));
}

RunOptions run_options(const Program& program, const Arrays& inputs, bool names_device) {
  return {.queue = program.device() == inputs.device() ? inputs.queue() : nullptr, .copies_host_tensors = names_device};
}

nb::list run(const Program& program, const Arrays& inputs, nb::handle outputs, RunOptions options) {
  inputs.check_written(program);
  if (!outputs.is_none()) {
    nb::list given(outputs);
    Arrays targets(Access::write);
    targets.follow(inputs);
    for (const nb::handle object : given) targets.add(object);
    options.queue = run_options(program, targets, false).queue;
    without_gil([&] { program.run(inputs.views(), targets.views(), options); });
    return given;
  }
  nb::list results;
  if (inputs.allocates())
    options.allocate = [&](View layout) {
      const nb::gil_scoped_acquire held;
      results.append(inputs.allocate(layout));
      return Tensor(layout, nullptr);
    };
  std::vector<Tensor> tensors = without_gil([&] { return program.run_with(inputs.views(), options); });
  if (!inputs.allocates())
    for (Tensor& tensor : tensors) results.append(inputs.same_kind(std::move(tensor)));
  return results;
}

void bind_arrays(nb::module_& module) {
  const nb::module_ library = nb::module_::import_("numpy");
  numpy = {keep(library.attr("ndarray")), keep(library.attr("generic"))};

  nb::enum_<DType> types(module, "DType", "How an array's elements are stored.");
  for (int type = 0; type < dtype_count; ++type)
    types.value(std::string(name_of(static_cast<DType>(type))).c_str(), static_cast<DType>(type));
  module.def("is_array", is_array, nb::arg().none());
  bind_tensor(module);
}

}  // namespace kiln::python

#include "arrays.hpp"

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
  return nb::ndarray<Library...>(view.data, view.shape.size(), shape.data(), owner, view.strides.begin(),
                                 dlpack_type(type))
      .cast();
}

}  // namespace

bool is_numpy_scalar(nb::handle object) { return is_a(object, numpy.scalar); }

bool is_array(nb::handle object) {
  return is_a(object, numpy.array) || (!is_numpy_scalar(object) && nb::ndarray_check(object));
}

Arrays::Arrays(nb::handle iterable, Access access) : access_(access) {
  for (const nb::handle object : iterable) add(object);
}

void Arrays::add(nb::handle object) {
  const bool is_numpy = is_a(object, numpy.array);
  Borrowed array =
      !is_numpy && is_torch_tensor(object) ? borrow(torch_capsule(object, access_), access_) : borrow(object, access_);
  const Extension* as_bits = find_extension([&](const Extension& extension) {
    return !array.is_valid() && is_numpy && attribute_text(object, "dtype") == extension.name;
  });
  if (as_bits) array = borrow(object.attr("view")(as_bits->type == bf16 ? "uint16" : "uint8"), access_);

  if (!array.is_valid()) {
    if (!is_array(object)) throw Error(Error::Kind::invalid, "expected an array, not " + class_name(object));
    if (access_ == Access::write && borrow(object, Access::read).is_valid())
      refuse(Error::Kind::invalid, object, "it is read-only, and an output must be writable");
    refuse(Error::Kind::unsupported, object,
           "expected numbers in this machine's byte order, at strides that are whole elements");
  }
  if (array.device_type() != nb::device::cpu::value)
    refuse(Error::Kind::unsupported, object, "it is on device " + attribute_text(object, "device") + ", not the CPU");

  const size_t rank = array.ndim();
  if (views_.empty()) {
    first_ = nb::borrow(object);
    views_.reserve(4);
    borrowed_.reserve(4);
  }
  views_.push_back({const_cast<void*>(array.data()), as_bits ? as_bits->type : element_type(array, object),
                    Dims(array.shape_ptr(), array.shape_ptr() + rank),
                    Dims(array.stride_ptr(), array.stride_ptr() + rank), Device::cpu()});
  borrowed_.push_back(std::move(array));
}

nb::object Arrays::same_kind(Tensor tensor) const {
  const DType type = tensor.dtype();
  const Extension* extension = find_extension([&](const Extension& one) { return one.type == type; });
  if (first_.is_valid() && !is_a(first_, numpy.array)) {
    if (extension && !extension->is_in_torch && !is_numpy_scalar(first_))
      throw Error(Error::Kind::unsupported, std::string("a result of type ") + extension->name +
                                                " can only be a NumPy array; return kiln.pack of it");
    if (is_torch_tensor(first_)) return torch.from_dlpack(lend<>(std::move(tensor), type));
    if (!is_numpy_scalar(first_) && nb::hasattr(first_, "__array_namespace__"))
      return first_.attr("__array_namespace__")().attr("from_dlpack")(lend<nb::array_api>(std::move(tensor), type));
  }
  if (!extension) return lend<nb::numpy>(std::move(tensor), type);
  return lend<nb::numpy>(std::move(tensor), type == bf16 ? u16 : u8)
      .attr("view")(nb::module_::import_("ml_dtypes").attr(extension->name));
}

nb::list Arrays::same_kind(std::vector<Tensor> tensors) const {
  nb::list arrays;
  for (Tensor& tensor : tensors) arrays.append(same_kind(std::move(tensor)));
  return arrays;
}

nb::list run(const Program& program, const Arrays& inputs, nb::handle outputs) {
  if (outputs.is_none()) return inputs.same_kind(without_gil([&] { return program.run(inputs.views()); }));
  nb::list given(outputs);
  const Arrays targets(given, Access::write);
  without_gil([&] { program.run(inputs.views(), targets.views()); });
  return given;
}

void bind_arrays(nb::module_& module) {
  const nb::module_ library = nb::module_::import_("numpy");
  numpy = {keep(library.attr("ndarray")), keep(library.attr("generic"))};

  nb::enum_<DType> types(module, "DType", "How an array's elements are stored.");
  for (int type = 0; type < dtype_count; ++type)
    types.value(std::string(name_of(static_cast<DType>(type))).c_str(), static_cast<DType>(type));
  module.def("is_array", is_array, nb::arg().none());
}

}  // namespace kiln::python

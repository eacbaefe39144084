// kiln._core, the compiled half of the Python package. It is private: the package's Python files are the API.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <kiln/dims.hpp>
#include <string_view>

namespace kiln::python {

namespace nb = nanobind;

void bind_arrays(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_operators(nb::module_& module);
void bind_control(nb::module_& module);
void bind_program(nb::module_& module);
void bind_dispatcher(nb::module_& module);
void bind_onnx(nb::module_& module);

/// For text that may come from a file, and so may not be UTF-8.
inline nb::object to_text(std::string_view bytes) {
  return nb::steal(PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "backslashreplace"));
}

inline std::string class_name(nb::handle object) { return nb::inst_name(object).c_str(); }

template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

}  // namespace kiln::python

/// Dims are any sequence of integers on the way in, and a tuple on the way out.
template <>
struct nanobind::detail::type_caster<kiln::Dims> {
  NB_TYPE_CASTER(kiln::Dims, const_name("Sequence[int]"))

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    make_caster<std::vector<int64_t>> numbers;
    if (!numbers.from_python(source, flags, cleanup) || numbers.value.size() > kiln::max_rank) return false;
    value = numbers.value;
    return true;
  }

  static handle from_cpp(const kiln::Dims& dims, rv_policy policy, cleanup_list* cleanup) noexcept {
    using Numbers = std::vector<int64_t>;
    const object list = steal(make_caster<Numbers>::from_cpp(Numbers(dims.begin(), dims.end()), policy, cleanup));
    return list.is_valid() ? PyList_AsTuple(list.ptr()) : nullptr;
  }
};

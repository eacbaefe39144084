// The timing loop, and the bindings.
#include <malloc.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <omp.h>
#include <oneapi/dnnl/dnnl.h>
#include <sys/mman.h>

#include <cmath>
#include <cstdlib>
#include <kiln/device.hpp>

#include "bench.hpp"

namespace nb = nanobind;
using namespace bench;

std::shared_ptr<char> bench::allocate(size_t bytes) {
  constexpr size_t line = 64, page = 4096;
  auto* data = static_cast<char*>(std::aligned_alloc(line, bytes / line * line + line));
  if (!data) throw std::bad_alloc();
  const size_t gap = page - reinterpret_cast<uintptr_t>(data) % page;
  if (bytes >= size_t{4} << 20) madvise(data + gap, bytes - gap, MADV_HUGEPAGE);
  return {data, std::free};
}

namespace {

using NamedArrays = std::map<std::string, nb::ndarray<float, nb::device::cpu>>;

std::vector<Operands> to_operands(const std::vector<NamedArrays>& copies) {
  std::vector<Operands> result(copies.size());
  for (size_t i = 0; i < copies.size(); ++i)
    for (const auto& [name, array] : copies[i])
      result[i][name] = {array.data(),
                         {array.shape_ptr(), array.shape_ptr() + array.ndim()},
                         {array.stride_ptr(), array.stride_ptr() + array.ndim()}};
  return result;
}

template <auto prepare, class... Options>
Runner timed(const Problem& problem, const Options&... options) {
  Runner runner;
  const double seconds = seconds_of([&] { runner = prepare(problem, options...); });
  runner.setup_seconds = seconds;
  return runner;
}

double time_calls(const Runner& runner, size_t first, size_t count) {
  return seconds_of([&] {
    for (size_t copy = first % runner.calls.size(); count > 0; --count) {
      runner.calls[copy]();
      if (++copy == runner.calls.size()) copy = 0;
    }
  });
}

}  // namespace

NB_MODULE(kiln_bench, module) {
  // Freed memory stays mapped, as under tcmalloc. Otherwise a peer that allocates in each call would time page faults.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);

  nb::class_<Problem>(module, "Problem")
      .def("__init__", [](Problem* self, const std::string& op, const std::vector<std::string>& epilogue,
                          const std::map<std::string, Sizes>& parameters, const std::set<std::string>& flags,
                          const std::set<std::string>& constants, const std::vector<NamedArrays>& copies, int threads) {
        new (self) Problem{op, epilogue, parameters, flags, constants, to_operands(copies), threads};
      });
  nb::class_<Runner>(module, "Runner")
      .def(
          "__init__",
          [](Runner* self, const std::vector<std::function<void()>>& calls,
             const std::function<void(size_t)>& deliver) {
            new (self) Runner{calls, deliver};
          },
          nb::arg(), nb::arg().none() = nb::none())
      .def("__bool__", [](const Runner& self) { return !self.calls.empty(); })
      .def("time", time_calls)
      .def("deliver",
           [](const Runner& self, size_t copy) { self.deliver ? self.deliver(copy) : self.calls.at(copy)(); })
      .def("kernel", [](const Runner& self) { return self.kernel ? self.kernel() : ""; })
      .def_ro("setup_seconds", &Runner::setup_seconds);
  module.def("kiln", timed<prepare_kiln>);
  module.def("onednn", timed<prepare_onednn, std::string>);
  module.def("onednn_recurrent", prepare_onednn_recurrent);
  module.def("libxsmm", timed<prepare_libxsmm>);
  module.def("onednn_narrow", [](const std::vector<std::string>& types, const Sizes& sizes, int64_t group,
                                 const std::vector<std::vector<uintptr_t>>& copies, int threads) {
    return prepare_onednn_narrow({types, sizes, group, copies, threads});
  });
  module.def("peak_flops", peak_flops);
  module.def("peak_dots", peak_dots);
  module.def("bandwidth", bandwidth);
  // Memory that is still mapped can't become huge pages, so each contestant is set up on fresh ones.
  module.def("release_memory", [] { malloc_trim(0); });
  module.def("set_threads", omp_set_num_threads);
  module.def("kiln_version", [] { return std::string(kiln::version()); });
  module.def("onednn_version", [] {
    return Sizes{dnnl_version()->major, dnnl_version()->minor, dnnl_version()->patch};
  });
  module.def("erf_in_place", [](const nb::ndarray<double, nb::c_contig>& x) {
    for (size_t i = 0; i < x.size(); ++i) x.data()[i] = std::erf(x.data()[i]);
  });
}

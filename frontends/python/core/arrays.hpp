// Exchanges arrays with NumPy, PyTorch and other libraries, without copying them.
#pragma once

#include <nanobind/ndarray.h>

#include <kiln/program.hpp>
#include <vector>

#include "bindings.hpp"

namespace kiln::python {

/// Whether the object offers DLPack or the buffer protocol. NumPy's scalars do, but count as numbers.
bool is_array(nb::handle object);
bool is_numpy_scalar(nb::handle object);

/// Views of Python's arrays, whose memory stays put for as long as this lives. Only `views` works without the GIL.
class Arrays {
 public:
  enum class Access { read, write };

  explicit Arrays(Access access = Access::read) : access_(access) {}
  Arrays(nb::handle iterable, Access access);

  void add(nb::handle object);
  const std::vector<View>& views() const { return views_; }
  /// The tensor as an array of the same library as the first one here; by default, NumPy.
  nb::object same_kind(Tensor tensor) const;
  nb::list same_kind(std::vector<Tensor> tensors) const;

 private:
  Access access_;
  nb::object first_;
  std::vector<nb::ndarray<nb::ro>> borrowed_;
  std::vector<View> views_;
};

/// Runs without the GIL. `outputs` is None, to allocate them, or a sequence of arrays. Either way it returns them.
nb::list run(const Program& program, const Arrays& inputs, nb::handle outputs);

}  // namespace kiln::python

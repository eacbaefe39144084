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
  /// Throws unless the arrays that the program writes into allow it.
  void check_written(const Program& program) const;
  const std::vector<View>& views() const { return views_; }
  /// That of the leader: the first array on a GPU, or else the first.
  Device device() const { return device_; }
  /// The current stream of the leader's library, on which all these arrays are ready.
  void* queue() const { return queue_; }
  /// Takes over the others' leader, before any array is added.
  void follow(const Arrays& others);

  /// Whether results on the leader's GPU come from its library's allocator, which knows of streams and capture.
  bool allocates() const { return library_.is_valid(); }
  /// Returns the library's new array, and gives the layout its address.
  nb::object allocate(View& layout) const;
  /// The tensor as an array of the leader's library, on its device; by default, NumPy.
  nb::object same_kind(Tensor tensor) const;

 private:
  void lead_with(nb::handle object, Device device);
  nb::object cuda_capsule(nb::handle object);

  Access access_;
  nb::object leader_, library_;
  Device device_;
  void* queue_ = nullptr;
  std::vector<nb::ndarray<nb::ro>> borrowed_;
  std::vector<nb::object> held_;  ///< One for each view.
  std::vector<View> views_;
};

/// A program on a GPU that was asked for by name also takes arrays on the CPU, and copies them.
RunOptions run_options(const Program& program, const Arrays& inputs, bool names_device);

/// Runs without the GIL. `outputs` is None, to allocate them, or a sequence of arrays. Either way it returns them.
nb::list run(const Program& program, const Arrays& inputs, nb::handle outputs, RunOptions options);

}  // namespace kiln::python

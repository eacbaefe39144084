#pragma once

#include <kiln/device.hpp>
#include <kiln/dims.hpp>
#include <kiln/dtype.hpp>
#include <memory>

namespace kiln {

/// Somebody else's memory, seen as a tensor. Strides count elements and may be zero or negative.
struct View {
  /// The element whose indices are all 0, aligned to its own size. On OpenCL, the cl_mem that holds it.
  void* data = nullptr;
  DType dtype = f32;
  Dims shape;
  Dims strides;
  Device device;
  int64_t offset = 0;  ///< On OpenCL alone: that element's place in the cl_mem, in bytes.
};

inline View view(const void* data, DType dtype, const Dims& shape) {
  return {const_cast<void*>(data), dtype, shape, row_major_strides(shape), Device::cpu()};
}

template <class T>
View view(T* data, const Dims& shape) {
  return view(data, dtype_of<T>(), shape);
}

template <class T>
View view(T* data, const Dims& shape, const Dims& strides) {
  return {const_cast<std::remove_cv_t<T>*>(data), dtype_of<T>(), shape, strides, Device::cpu()};
}

/// A tensor that owns its memory. Copies of it share that memory.
class KILN_API Tensor {
 public:
  Tensor() = default;
  /// Allocates a row-major tensor and leaves its elements unset.
  Tensor(DType dtype, const Dims& shape, Device device = Device::cpu());
  /// Adopts memory that stays valid for as long as `owner` lives.
  Tensor(const View& view, std::shared_ptr<const void> owner) : view_(view), owner_(std::move(owner)) {}

  /// A row-major copy, from any device to any. It follows the work on each device's own queue, and has ended on return.
  static Tensor copy_of(const View& source, Device device = Device::cpu());

  const View& view() const { return view_; }
  operator const View&() const { return view_; }
  const std::shared_ptr<const void>& owner() const { return owner_; }
  DType dtype() const { return view_.dtype; }
  const Dims& shape() const { return view_.shape; }
  const Dims& strides() const { return view_.strides; }
  int64_t size() const { return element_count(view_.shape); }
  void* data() const { return view_.data; }

  /// Throws unless T is the element type.
  template <class T>
  T* data() const {
    require_dtype(dtype_of<T>());
    return static_cast<T*>(view_.data);
  }

 private:
  void require_dtype(DType expected) const;

  View view_;
  std::shared_ptr<const void> owner_;
};

/// Copies elements between two tensors of one type and shape, on any devices. It waits as Tensor::copy_of does.
/// With a `queue`, of the one GPU that it involves, it follows the work there instead.
KILN_API void copy(const View& source, const View& destination, void* queue = nullptr);

/// An unset tensor of the view's type and shape, without gaps, whose axes lie in memory in the same order.
KILN_API Tensor dense_like(const View& view, Device device);

}  // namespace kiln

#include <cstring>
#include <kiln/tensor.hpp>

#include "base/errors.hpp"
#include "base/memory.hpp"
#include "base/shapes.hpp"

namespace kiln {
namespace {

void require_cpu(Device device) {
  if (device != Device::cpu()) unsupported("this build of Kiln has only the device 'cpu'");
}

}  // namespace

Tensor::Tensor(DType dtype, const Dims& shape, Device device) {
  require_cpu(device);
  std::shared_ptr<std::byte> memory = allocate(element_count(shape) * size_of(dtype));
  view_ = kiln::view(memory.get(), dtype, shape);
  owner_ = std::move(memory);
}

Tensor Tensor::copy_of(const View& source, Device device) {
  require_cpu(source.device);
  require(source.strides.size() == source.shape.size(), "a view of shape {} has {} strides", source.shape,
          source.strides.size());
  Tensor copy(source.dtype, source.shape, device);
  if (copy.size() == 0) return copy;
  require(source.data != nullptr, "a view of shape {} has no data", source.shape);

  Dims outer = source.shape;
  int64_t run = 1;
  for (int axis = outer.size() - 1; axis >= 0 && (outer[axis] == 1 || source.strides[axis] == run); --axis) {
    run *= outer[axis];
    outer.erase(axis);
  }
  const int64_t element = size_of(source.dtype);
  auto* destination = static_cast<std::byte*>(copy.data());
  Dims index = Dims::filled(outer.size(), 0);
  do {
    std::memcpy(destination, static_cast<std::byte*>(source.data) + offset_of(index, source.strides) * element,
                run * element);
    destination += run * element;
  } while (next_index(index, outer));
  return copy;
}

void Tensor::require_dtype(DType expected) const {
  require(dtype() == expected, "the tensor holds {}, not {}", dtype(), expected);
}

}  // namespace kiln

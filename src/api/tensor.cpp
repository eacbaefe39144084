// Tensors are allocated and copied here, where every device is known.
#include <cstring>
#include <kiln/program.hpp>

#include "api/views.hpp"
#include "base/errors.hpp"
#include "base/memory.hpp"
#include "gpu/driver.hpp"

namespace kiln {
namespace {

void copy_on_host(const View& source, const View& destination) {
  Dims outer = source.shape;
  int64_t run = 1;
  for (int axis = outer.size() - 1;
       axis >= 0 && (outer[axis] == 1 || (source.strides[axis] == run && destination.strides[axis] == run)); --axis) {
    run *= outer[axis];
    outer.erase(axis);
  }
  const int64_t element = size_of(source.dtype);
  Dims index = Dims::filled(outer.size(), 0);
  do {
    std::memcpy(static_cast<std::byte*>(destination.data) + offset_of(index, destination.strides) * element,
                static_cast<std::byte*>(source.data) + offset_of(index, source.strides) * element, run * element);
  } while (next_index(index, outer));
}

void copy_on_device(const View& source, const View& destination) {
  Graph graph;
  graph.output(graph.input("source", source.dtype, source.shape), "destination");
  compile(graph, source.device).run({source}, {destination});
  synchronize(source.device);
}

bool is_row_major(const View& view) {
  return broadcast_strides(view.shape, view.strides, view.shape) ==
         broadcast_strides(view.shape, row_major_strides(view.shape), view.shape);
}

}  // namespace

Tensor::Tensor(DType dtype, const Dims& shape, Device device) : view_(kiln::view(nullptr, dtype, shape)) {
  const int64_t bytes = element_count(shape) * size_of(dtype);
  const std::shared_ptr<void> memory = is_host(device) ? allocate(bytes) : gpu::driver_of(device).allocate(bytes);
  view_.data = memory.get();
  view_.device = device;
  owner_ = memory;
}

Tensor Tensor::copy_of(const View& source, Device device) {
  Tensor tensor(source.dtype, source.shape, device);
  if (is_host(source.device) && is_host(device) && source.data && source.strides.size() == source.shape.size()) {
    if (tensor.size() > 0) copy_on_host(source, tensor);
  } else {
    copy(source, tensor);
  }
  return tensor;
}

void Tensor::require_dtype(DType expected) const {
  require(dtype() == expected, "the tensor holds {}, not {}", dtype(), expected);
}

void copy(const View& source, const View& destination) {
  require(source.dtype == destination.dtype && source.shape == destination.shape,
          "copy: the source is {} {}, but the destination is {} {}", source.dtype, source.shape, destination.dtype,
          destination.shape);
  const int64_t bytes = element_count(source.shape) * size_of(source.dtype);
  for (const View* view : {&source, &destination}) {
    require(view->strides.size() == view->shape.size(), "a view of shape {} has {} strides", view->shape,
            view->strides.size());
    require(view->data || bytes == 0, "a view of shape {} has no data", view->shape);
  }
  if (bytes == 0) return;

  const bool from_host = is_host(source.device), to_host = is_host(destination.device);
  if (from_host && to_host) {
    if (aliasing_of({source}, {destination}) == Aliasing::none) return copy_on_host(source, destination);
    return copy_on_host(Tensor::copy_of(source), destination);
  }
  if (source.device == destination.device) return copy_on_device(source, destination);
  // Only row-major tensors cross, and only between the host and a device.
  if (!is_row_major(source)) return copy(Tensor::copy_of(source, source.device), destination);
  if (!is_row_major(destination)) return copy(Tensor::copy_of(source, destination.device), destination);
  if (from_host)
    gpu::driver_of(destination.device).write({destination.data, destination.offset}, source.data, bytes, nullptr);
  else if (to_host)
    gpu::driver_of(source.device).read(destination.data, {source.data, source.offset}, bytes, nullptr);
  else
    copy(Tensor::copy_of(source), destination);
}

}  // namespace kiln

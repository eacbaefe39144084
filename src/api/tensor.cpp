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

void copy_on_device(const View& source, const View& destination, void* queue) {
  Graph graph;
  graph.output(graph.input("source", source.dtype, source.shape), "destination");
  const Program program = compile(graph, source.device);
  program.run({source}, {destination}, {.queue = queue});
  synchronize(source.device, queue);
}

bool same_strides(const View& a, const View& b) {
  return broadcast_strides(a.shape, a.strides, a.shape) == broadcast_strides(b.shape, b.strides, b.shape);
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

Tensor dense_like(const View& view, Device device) {
  View layout = dense_layout(view, device);
  const Tensor memory(view.dtype, view.shape, device);
  layout.data = memory.data();
  return {layout, memory.owner()};
}

void copy(const View& source, const View& destination, void* queue) {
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
    if (!overlaps_any(destination, {source})) return copy_on_host(source, destination);
    return copy_on_host(Tensor::copy_of(source), destination);
  }
  if (source.device == destination.device) return copy_on_device(source, destination, queue);

  // Only a stretch of memory crosses, and only between the host and a device.
  const View& remote = from_host ? destination : source;
  const auto copy_through = [&](Device device) {
    const Tensor between = dense_like(remote, device);
    copy(source, between, queue);
    copy(between, destination, queue);
  };
  if (!same_strides(remote, dense_layout(remote, remote.device))) return copy_through(remote.device);
  require(!queue || from_host || to_host, "copy: one queue can't serve both {} and {}", source.device.name(),
          destination.device.name());
  if (from_host == to_host || !same_strides(source, destination)) return copy_through(Device::cpu());
  const gpu::Driver& driver = gpu::driver_of(remote.device);
  require(!driver.check_queue(queue), "copy: it waits, which a stream that is capturing a graph can't do");
  if (const auto buffer_bytes = driver.buffer_bytes(remote.data)) check_inside(remote, *buffer_bytes);
  if (from_host)
    driver.write({remote.data, remote.offset}, source.data, bytes, queue);
  else
    driver.read(destination.data, {remote.data, remote.offset}, bytes, queue);
}

}  // namespace kiln

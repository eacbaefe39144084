#include "memory.hpp"

#include <omp.h>
#include <oneapi/dnnl/dnnl_threadpool.h>

#include <cstring>
#include <oneapi/dnnl/dnnl_threadpool_iface.hpp>

using namespace kiln::dnnl;

namespace {

using Pool = ::dnnl::threadpool_interop::threadpool_iface;
constexpr int64_t line = packing_margin / 2;

thread_local int max_concurrency = 0;

uint64_t* stamp_of(const dnnl_memory& memory) {
  auto* end = static_cast<std::byte*>(memory.data) + memory.layout.element_bytes();
  return reinterpret_cast<uint64_t*>(end + (-reinterpret_cast<uintptr_t>(end) & (line - 1)));
}

void check_buffer(const dnnl_memory& memory, int index) {
  require(memory.layout.kind != dnnl_format_kind_host_scalar, "a host scalar has no handle");
  require(index == 0, "the index of a handle is {}, but there is only one", index);
}

dnnl_memory& host_scalar(const_dnnl_memory_t memory) {
  require(at(memory).layout.kind == dnnl_format_kind_host_scalar, "the memory is not a host scalar");
  return *const_cast<dnnl_memory_t>(memory);
}

}  // namespace

dnnl_engine_t kiln::dnnl::cpu_engine() {
  static dnnl_engine engine;
  return &engine;
}

int Threadpool::concurrency() const {
  const auto* threads = static_cast<const Pool*>(pool);
  return !threads || threads->get_in_parallel() ? 1 : std::max(threads->get_num_threads(), 1);
}

void Threadpool::run(int count, Task task) {
  if (concurrency() == 1) {
    for (int index = 0; index < count; ++index) task(index);
    return;
  }
  auto* threads = static_cast<Pool*>(pool);
  threads->parallel_for(count, [task](int index, int) { task(index); });
  if (threads->get_flags() & Pool::ASYNCHRONOUS) threads->wait();
}

kiln::Executor* Threadpool::executor() { return pool || omp_in_parallel() ? this : nullptr; }

const void* dnnl_memory::packed(uint64_t format) const {
  if (!layout.packed_bytes || layout.packed_format != format || !data) return nullptr;
  const uint64_t* stamp = stamp_of(*this);
  return *stamp == format ? stamp + line / sizeof format : nullptr;
}

void dnnl_memory::pack(kiln::Executor* executor) const {
  uint64_t* stamp = stamp_of(*this);
  *stamp = 0;
  if (!layout.packer) return;
  std::vector<const void*> inputs(layout.packer->inputs);
  inputs[layout.packer->weights] = data;
  layout.packer->program.pack(inputs, stamp + line / sizeof *stamp, executor);
  *stamp = layout.packed_format;
}

size_t dnnl_engine_get_count(dnnl_engine_kind_t kind) { return kind == dnnl_cpu; }

dnnl_status_t dnnl_engine_create(dnnl_engine_t* engine, dnnl_engine_kind_t kind, size_t index) {
  return guarded([&] {
    support(kind != dnnl_gpu, "there is no GPU engine");
    require(kind == dnnl_cpu && index == 0, "the only engine is CPU 0");
    at(engine) = cpu_engine();
  });
}

dnnl_status_t dnnl_engine_get_kind(dnnl_engine_t engine, dnnl_engine_kind_t* kind) {
  return guarded([&] { at(engine), at(kind) = dnnl_cpu; });
}

dnnl_status_t dnnl_engine_destroy(dnnl_engine_t) { return dnnl_success; }

dnnl_status_t dnnl_stream_create(dnnl_stream_t* stream, dnnl_engine_t engine, unsigned flags) {
  return hand_out(stream, [&] {
    support(flags <= (dnnl_stream_in_order | dnnl_stream_out_of_order), "a stream can't profile");
    return dnnl_stream{&at(engine), Threadpool()};
  });
}

dnnl_status_t dnnl_threadpool_interop_stream_create(dnnl_stream_t* stream, dnnl_engine_t engine, void* threadpool) {
  return hand_out(stream, [&] { return dnnl_stream{&at(engine), Threadpool(threadpool)}; });
}

dnnl_status_t dnnl_threadpool_interop_stream_get_threadpool(dnnl_stream_t astream, void** threadpool) {
  return guarded([&] { at(threadpool) = at(astream).threads.pool; });
}

// A primitive suits any number of threads, so this number is only remembered.
dnnl_status_t dnnl_threadpool_interop_set_max_concurrency(int concurrency) {
  max_concurrency = concurrency;
  return dnnl_success;
}

dnnl_status_t dnnl_threadpool_interop_get_max_concurrency(int* concurrency) {
  return guarded([&] { at(concurrency) = max_concurrency ? max_concurrency : omp_get_max_threads(); });
}

dnnl_status_t dnnl_stream_get_engine(const_dnnl_stream_t stream, dnnl_engine_t* engine) {
  return guarded([&] { at(engine) = at(stream).engine; });
}

dnnl_status_t dnnl_stream_wait(dnnl_stream_t stream) { return stream ? dnnl_success : dnnl_invalid_arguments; }
dnnl_status_t dnnl_stream_destroy(dnnl_stream_t stream) { return destroy(stream); }

dnnl_status_t dnnl_memory_create(dnnl_memory_t* memory, const_dnnl_memory_desc_t memory_desc, dnnl_engine_t engine,
                                 void* handle) {
  return hand_out(memory, [&] {
    dnnl_memory made{memory_desc ? *memory_desc : Layout(), &at(engine), handle};
    const Layout& layout = made.layout;
    check_buffer(made, 0);
    require(!layout.is_any() && !layout.is_run_time(), "memory needs a layout and sizes that are known");
    if (handle != DNNL_MEMORY_ALLOCATE) return made;
    if (layout.bytes() > INT64_MAX / 16) throw std::bad_alloc();
    if (layout.bytes() > 0)
      made.owned = kiln::Tensor(kiln::u8, {layout.bytes() + layout.offset * bits_of(layout.type) / 8});
    made.data = made.owned.data();
    if (layout.packed_bytes) *stamp_of(made) = 0;
    return made;
  });
}

dnnl_status_t dnnl_memory_create_v2(dnnl_memory_t* memory, const_dnnl_memory_desc_t memory_desc, dnnl_engine_t engine,
                                    int nhandles, void** handles) {
  return nhandles == 1 && handles ? dnnl_memory_create(memory, memory_desc, engine, handles[0])
                                  : dnnl_invalid_arguments;
}

dnnl_status_t dnnl_memory_create_host_scalar(dnnl_memory_t* memory, const_dnnl_memory_desc_t memory_desc,
                                             void* scalar_ptr) {
  return hand_out(memory, [&] {
    dnnl_memory made{.layout = at(memory_desc), .owned = kiln::Tensor(kiln::s64, {1})};
    made.data = made.owned.data();
    std::memcpy(host_scalar(&made).data, &at(static_cast<const char*>(scalar_ptr)), made.layout.bytes());
    return made;
  });
}

dnnl_status_t dnnl_memory_get_host_scalar_value(const_dnnl_memory_t memory, void* value) {
  return guarded(
      [&] { std::memcpy(&at(static_cast<char*>(value)), host_scalar(memory).data, at(memory).layout.bytes()); });
}

dnnl_status_t dnnl_memory_set_host_scalar_value(dnnl_memory_t memory, const void* value) {
  return guarded(
      [&] { std::memcpy(host_scalar(memory).data, &at(static_cast<const char*>(value)), at(memory).layout.bytes()); });
}

dnnl_status_t dnnl_memory_get_memory_desc(const_dnnl_memory_t memory, const_dnnl_memory_desc_t* memory_desc) {
  return guarded([&] { at(memory_desc) = &at(memory).layout; });
}

dnnl_status_t dnnl_memory_get_engine(const_dnnl_memory_t memory, dnnl_engine_t* engine) {
  return guarded([&] { at(engine) = at(memory).engine; });
}

dnnl_status_t dnnl_memory_map_data_v2(const_dnnl_memory_t memory, void** mapped_ptr, int index) {
  return guarded([&] {
    require(index == 0, "the index of a handle is {}, but there is only one", index);
    at(mapped_ptr) = at(memory).layout.bytes() ? memory->data : nullptr;
  });
}

dnnl_status_t dnnl_memory_unmap_data_v2(const_dnnl_memory_t memory, void*, int index) {
  return memory && index == 0 ? dnnl_success : dnnl_invalid_arguments;
}

dnnl_status_t dnnl_memory_get_data_handle_v2(const_dnnl_memory_t memory, void** handle, int index) {
  return guarded([&] {
    if (memory) check_buffer(*memory, index);
    at(handle) = memory ? memory->data : nullptr;
  });
}

dnnl_status_t dnnl_memory_set_data_handle_v2(dnnl_memory_t memory, void* handle, int index) {
  return guarded([&] {
    check_buffer(at(memory), index);
    memory->data = handle;
  });
}

dnnl_status_t dnnl_memory_map_data(const_dnnl_memory_t memory, void** mapped_ptr) {
  return dnnl_memory_map_data_v2(memory, mapped_ptr, 0);
}
dnnl_status_t dnnl_memory_unmap_data(const_dnnl_memory_t memory, void* mapped_ptr) {
  return dnnl_memory_unmap_data_v2(memory, mapped_ptr, 0);
}
dnnl_status_t dnnl_memory_get_data_handle(const_dnnl_memory_t memory, void** handle) {
  return dnnl_memory_get_data_handle_v2(memory, handle, 0);
}
dnnl_status_t dnnl_memory_set_data_handle(dnnl_memory_t memory, void* handle) {
  return dnnl_memory_set_data_handle_v2(memory, handle, 0);
}
dnnl_status_t dnnl_memory_destroy(dnnl_memory_t memory) { return destroy(memory); }

#include "gpu/cuda/driver.hpp"

#include <map>

#include "gpu/cuda/compiler.hpp"
#include "gpu/cuda/launch.hpp"

namespace kiln::gpu::cuda {
namespace {

/// Makes a context current, and lets this thread allocate and load code while a graph is being captured.
class Current {
 public:
  explicit Current(Handle context) {
    api().push_context.unchecked(context);  // If this fails, so does the next call, which is checked.
    api().exchange_capture_mode.unchecked(&mode_);
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current() {
    Handle popped = nullptr;
    api().exchange_capture_mode.unchecked(&mode_);
    api().pop_context.unchecked(&popped);
  }

 private:
  int mode_ = relaxed_capture;
};

Handle pointer_to(Address address) { return static_cast<std::byte*>(address.buffer) + address.offset; }

class CudaTimeline final : public Timeline {
 public:
  CudaTimeline(Handle context, bool overlaps) : context_(context), overlaps_(overlaps) {
    const Current current(context);
    api().create_event(&last_run_.handle, untimed_event);
  }

  bool is_idle() const override {
    const Current current(context_);
    return api().query_event.unchecked(last_run_.handle) == 0;
  }

  void submit(const std::shared_ptr<const void>& plan, Commands commands, void* queue) override {
    const Current current(context_);
    api().wait_for_event(queue, last_run_.handle, 0);
    // A graph costs as much as several runs to build, so a plan gets one only when it comes again.
    const auto [entry, is_new] = replays_.try_emplace(plan);
    if (is_new) std::erase_if(replays_, [](const auto& other) { return other.first.expired(); });
    if (is_new || commands.size() < 3) {
      for (const Command& command : commands) launch(command, queue, overlaps_);
    } else {
      std::optional<Replay>& replay = entry->second;
      if (!replay) replay.emplace(commands, overlaps_);
      replay->update(commands);
      api().launch_graph(replay->instance(), queue);
    }
    api().record_event(last_run_.handle, queue);
  }

 private:
  Handle context_;
  bool overlaps_;
  Owned last_run_{api().destroy_event};
  std::map<std::weak_ptr<const void>, std::optional<Replay>, std::owner_less<>> replays_;
};

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int index) {
    int handle = 0, version = 0;
    api().device_at(&handle, index);
    api().version(&version);
    const auto attribute = [&](Attribute which) {
      int value = 0;
      api().device_attribute(&value, which, handle);
      return value;
    };
    char name[256] = {};
    api().device_name(name, std::size(name) - 1, handle);
    size_t memory = 0;
    api().device_memory(&memory, handle);
    const int architecture = 10 * attribute(major_version) + attribute(minor_version);
    capabilities = {.name = name,
                    .identity = text("{}, driver {}, {}", name, version, compiler_identity(architecture)),
                    .architecture = architecture,
                    .units = attribute(multiprocessors),
                    .max_threads = 1024,
                    .local_bytes = attribute(shared_bytes_a_block),
                    .memory_bytes = static_cast<int64_t>(memory)};

    api().retain_context(&context_, handle);
    const Current current(context_);
    api().create_stream(&side_queue_, non_blocking_stream);
    if (!attribute(has_memory_pools)) return;
    const PoolProperties properties{.device = handle};
    api().create_pool(&pool_, &properties);
    uint64_t kept_bytes = memory / 64;
    api().set_pool_attribute(pool_, release_threshold_attribute, &kept_bytes);
  }

  std::shared_ptr<void> allocate(int64_t bytes, bool on_own_queue) const override {
    const Current current(context_);
    const bool pooled = on_own_queue && pool_;
    Handle memory = nullptr;
    // compute-sanitizer counts a copy that is cut short as a whole one.
    const int64_t whole_runs = round_up(bytes + (bytes == 0), 16);
    if (pooled)
      api().allocate_in_order(&memory, whole_runs, pool_, nullptr);
    else
      api().allocate(&memory, whole_runs);
    return {memory, [context = context_, pooled](Handle start) {
              if (is_forked()) return;
              const Current again(context);
              pooled ? api().free_in_order.unchecked(start, nullptr) : api().free.unchecked(start);
            }};
  }

  void write(Address to, const void* from, int64_t bytes, void* queue) const override {
    const Current current(context_);
    api().write(pointer_to(to), from, bytes, queue);
    api().finish_stream(queue);
  }

  void read(void* to, Address from, int64_t bytes, void* queue) const override {
    const Current current(context_);
    api().read(to, pointer_to(from), bytes, queue);
    api().finish_stream(queue);
  }

  void finish(void* queue) const override {
    const Current current(context_);
    api().finish_stream(queue);
  }

  void* side_queue() const override { return side_queue_; }

  std::shared_ptr<void> load(const Kernel& kernel, std::string& binary) const override {
    if (binary.empty()) binary = compile(kernel.source, capabilities.architecture);
    const Current current(context_);
    Handle module = nullptr, function = nullptr;
    api().load_module(&module, binary.data());
    const std::shared_ptr<void> owner(module, [context = context_](Handle loaded) {
      if (is_forked()) return;
      const Current again(context);
      api().finish_context.unchecked();  // The kernel may still be queued.
      api().unload_module.unchecked(loaded);
    });
    api().find_function(&function, module, kernel.name.c_str());
    if (kernel.dynamic_bytes) api().set_function_attribute(function, dynamic_bytes_attribute, kernel.dynamic_bytes);
    return {owner, function};
  }

  void launch(Commands commands, void* queue) const override {
    const Current current(context_);
    for (const Command& command : commands) cuda::launch(command, queue, overlaps());
  }

  double time(Commands commands) const override {
    const Current current(context_);
    const Replay replay(commands, overlaps());
    Owned start(api().destroy_event), end(api().destroy_event);
    api().create_event(&start.handle, 0);
    api().create_event(&end.handle, 0);
    api().upload_graph(replay.instance(), side_queue_);
    api().record_event(start.handle, side_queue_);
    api().launch_graph(replay.instance(), side_queue_);
    api().record_event(end.handle, side_queue_);
    api().finish_stream(side_queue_);
    float milliseconds = 0;
    api().milliseconds_between(&milliseconds, start.handle, end.handle);
    return milliseconds * 1e-3;
  }

  std::unique_ptr<Timeline> make_timeline() const override {
    return std::make_unique<CudaTimeline>(context_, overlaps());
  }

  uint64_t check_queue(void* queue) const override {
    if (!queue) return 0;
    const Current current(context_);
    int is_capturing = 0;
    uint64_t capture = 0;
    api().capture_info(queue, &is_capturing, &capture, nullptr, nullptr, nullptr);
    return is_capturing ? capture + 1 : 0;
  }

 private:
  bool overlaps() const { return capabilities.architecture >= 90; }

  Handle context_ = nullptr, side_queue_ = nullptr, pool_ = nullptr;
};

}  // namespace

int device_count() {
  int count = 0;
  if (const int status = api().init.unchecked(0); status != 0) {
    const char* reason = nullptr;
    api().error_text.unchecked(status, &reason);
    unsupported("NVIDIA's driver did not start: {} (error {})", reason ? reason : "unknown error", status);
  }
  api().device_count(&count);
  return count;
}

std::unique_ptr<Driver> open(int index) { return std::make_unique<CudaDriver>(index); }

}  // namespace kiln::gpu::cuda

#include "gpu/opencl/driver.hpp"

#include <map>

#include "gpu/opencl/api.hpp"

namespace kiln::gpu::opencl {
namespace {

using Event = std::shared_ptr<std::remove_pointer_t<cl_event>>;

template <class T, class Release>
std::shared_ptr<T> owned(T* object, const Release& release) {
  return {object, [&release](T* dropped) {
            if (!is_forked()) release.unchecked(dropped);
          }};
}

class OpenClDriver;

/// Those that have been opened, so that a queue finds its device again.
struct Opened {
  std::mutex mutex;
  std::vector<const OpenClDriver*> drivers;
};
Opened& opened() {
  static auto* const one = new Opened;
  return *one;
}

class OpenClDriver final : public Driver {
 public:
  explicit OpenClDriver(cl_command_queue queue)
      : queue_(queue),
        context_(info<cl_context>(api().queue_info, queue, CL_QUEUE_CONTEXT)),
        id_(info<cl_device_id>(api().queue_info, queue, CL_QUEUE_DEVICE)) {
    check_queue(queue);
    side_queue_ = api().queue.make(context_, id_, CL_QUEUE_PROFILING_ENABLE);
    api().retain_queue(queue);
    describe();
  }

  std::shared_ptr<void> allocate(int64_t bytes, bool) const override {
    // Some drivers would promise it, and fail at its first use.
    if (bytes > capabilities.memory_bytes)
      fail(Error::Kind::out_of_memory, "out of memory: {} bytes are more than '{}' has", bytes, device.name());
    // Whole texels, so that an image of the buffer reaches its last element.
    cl_mem buffer = api().buffer.make(context_, CL_MEM_READ_WRITE, round_up(bytes + (bytes == 0), 16), nullptr);
    return {buffer, [this](cl_mem dropped) {
              if (is_forked()) return;
              const std::scoped_lock lock(launching_);
              images_.erase(dropped);
              api().release_memory.unchecked(dropped);
            }};
  }

  void write(Address to, const void* from, int64_t bytes, void* queue) const override {
    api().write(chosen(queue), static_cast<cl_mem>(to.buffer), CL_TRUE, to.offset, bytes, from, 0, nullptr, nullptr);
    finish(queue);
  }

  void read(void* to, Address from, int64_t bytes, void* queue) const override {
    api().read(chosen(queue), static_cast<cl_mem>(from.buffer), CL_TRUE, from.offset, bytes, to, 0, nullptr, nullptr);
  }

  void finish(void* queue) const override { api().finish(chosen(queue)); }
  void* own_queue() const override { return queue_; }
  void* side_queue() const override { return side_queue_; }

  std::shared_ptr<void> load(const Kernel& kernel, std::string& binary) const override {
    const char* source = kernel.source.c_str();
    const auto* bytes = reinterpret_cast<const unsigned char*>(binary.data());
    const size_t size = binary.size();
    const auto program = owned(size ? api().program_from_binary.make(context_, 1, &id_, &size, &bytes, nullptr)
                                    : api().program_from_source.make(context_, 1, &source, nullptr),
                               api().release_program);
    const int status = api().build.unchecked(program.get(), 1, &id_, options_.c_str(), nullptr, nullptr);
    if (status == CL_BUILD_PROGRAM_FAILURE)
      unsupported("OpenCL could not compile a kernel: {}",
                  info_text(api().build_info, program.get(), id_, CL_PROGRAM_BUILD_LOG));
    check(status, api().build.name);
    if (binary.empty()) binary = binary_of(program.get());
    return owned(api().kernel.make(program.get(), kernel.name.c_str()), api().release_kernel);
  }

  void launch(Commands commands, void* queue) const override {
    for (const Command& command : commands) enqueue(command, chosen(queue), nullptr);
    api().flush(chosen(queue));
  }

  double time(Commands commands) const override {
    std::vector<Event> events;
    for (const Command& command : commands) {
      cl_event event = nullptr;
      enqueue(command, side_queue_, &event);
      events.push_back(owned(event, api().release_event));
    }
    finish(side_queue_);
    cl_ulong nanoseconds = 0;
    for (const Event& event : events)
      nanoseconds += info<cl_ulong>(api().event_time, event.get(), CL_PROFILING_COMMAND_END) -
                     info<cl_ulong>(api().event_time, event.get(), CL_PROFILING_COMMAND_START);
    return static_cast<double>(nanoseconds) * 1e-9;
  }

  std::unique_ptr<Timeline> make_timeline() const override { return std::make_unique<Marks>(*this); }

  uint64_t check_queue(void* queue) const override {
    if (!queue) return 0;
    require(serves(chosen(queue)), "the queue is not of the context and device of '{}'; see opencl_device_of",
            device.name());
    if (info<cl_command_queue_properties>(api().queue_info, chosen(queue), CL_QUEUE_PROPERTIES) &
        CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
      unsupported("the queue runs its commands out of order, expected an in-order one");
    return 0;
  }

  std::optional<int64_t> buffer_bytes(void* buffer) const override {
    auto* memory = static_cast<cl_mem>(buffer);
    require(info<cl_context>(api().memory_info, memory, CL_MEM_CONTEXT) == context_,
            "its cl_mem is not of the context of '{}'; see opencl_device_of", device.name());
    return info<size_t>(api().memory_info, memory, CL_MEM_SIZE);
  }

  bool serves(cl_command_queue queue) const {
    return info<cl_context>(api().queue_info, queue, CL_QUEUE_CONTEXT) == context_ &&
           info<cl_device_id>(api().queue_info, queue, CL_QUEUE_DEVICE) == id_;
  }

 private:
  class Marks final : public Timeline {
   public:
    explicit Marks(const OpenClDriver& driver) : driver_(driver) {}

    bool is_idle() const override {
      return !last_run_ || info<cl_int>(api().event_info, last_run_.get(), CL_EVENT_COMMAND_EXECUTION_STATUS) <= 0;
    }

    void submit(const std::shared_ptr<const void>&, Commands commands, void* given) override {
      cl_command_queue queue = driver_.chosen(given);
      cl_event event = last_run_.get();
      if (event && info<cl_command_queue>(api().event_info, event, CL_EVENT_COMMAND_QUEUE) != queue)
        api().wait_for(queue, 1, &event, nullptr);
      for (const Command& command : commands) driver_.enqueue(command, queue, nullptr);
      api().mark(queue, 0, nullptr, &event);
      last_run_ = owned(event, api().release_event);
      api().flush(queue);
    }

   private:
    const OpenClDriver& driver_;
    Event last_run_;
  };

  cl_command_queue chosen(void* queue) const { return queue ? static_cast<cl_command_queue>(queue) : queue_; }

  template <class T>
  T property(cl_device_info name) const {
    return info<T>(api().device_info, id_, name);
  }

  void describe() {
    const auto words = [&](cl_device_info name) { return info_text(api().device_info, id_, name); };
    const std::string extensions = words(CL_DEVICE_EXTENSIONS) + " ", version = words(CL_DEVICE_VERSION);
    const auto has = [&](const char* extension) { return extensions.find(extension) != std::string::npos; };
    const bool has_sub_groups = has("cl_khr_subgroups ") && version >= "OpenCL 2";
    options_ = !has_sub_groups ? "-w -cl-std=CL1.2" : version >= "OpenCL 3" ? "-w -cl-std=CL3.0" : "-w -cl-std=CL2.0";
    if (property<cl_device_fp_config>(CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT)
      options_ += " -cl-fp32-correctly-rounded-divide-sqrt";
    const bool has_images = property<cl_bool>(CL_DEVICE_IMAGE_SUPPORT);
    capabilities = {
        .name = words(CL_DEVICE_NAME),
        .identity = text("{}, {}, driver {} {}", words(CL_DEVICE_NAME), version, words(CL_DRIVER_VERSION), options_),
        .units = static_cast<int>(property<cl_uint>(CL_DEVICE_MAX_COMPUTE_UNITS)),
        // A kernel with many registers may be refused more, which shows only once it is compiled.
        .max_threads = static_cast<int>(std::min<size_t>(property<size_t>(CL_DEVICE_MAX_WORK_GROUP_SIZE), 256)),
        .local_bytes = static_cast<int64_t>(std::min<cl_ulong>(property<cl_ulong>(CL_DEVICE_LOCAL_MEM_SIZE), 47 << 10)),
        .memory_bytes = static_cast<int64_t>(property<cl_ulong>(CL_DEVICE_GLOBAL_MEM_SIZE)),
        .image_bytes = has_images ? 16 * static_cast<int64_t>(property<size_t>(CL_DEVICE_IMAGE_MAX_BUFFER_SIZE)) : 0,
        .is_cpu = (property<cl_device_type>(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU) != 0,
        .has_f64 = has("cl_khr_fp64 "),
        .has_sub_groups = has_sub_groups};
  }

  /// A program has a binary for each device of its context.
  std::string binary_of(cl_program program) const {
    const auto count = info<cl_uint>(api().program_info, program, CL_PROGRAM_NUM_DEVICES);
    std::vector<size_t> sizes(count);
    api().program_info(program, CL_PROGRAM_BINARY_SIZES, count * sizeof(size_t), sizes.data(), nullptr);
    const auto ours = std::ranges::max_element(sizes);
    std::string binary(*ours, '\0');
    std::vector<char*> places(count);
    places[ours - sizes.begin()] = binary.data();
    api().program_info(program, CL_PROGRAM_BINARIES, count * sizeof(char*), places.data(), nullptr);
    return binary;
  }

  cl_mem image_of(cl_mem buffer) const {
    auto& image = images_[buffer];
    if (image) return image.get();
    const cl_image_format format{CL_RGBA, CL_UNSIGNED_INT32};
    cl_image_desc shape{.image_type = CL_MEM_OBJECT_IMAGE1D_BUFFER,
                        .image_width = info<size_t>(api().memory_info, buffer, CL_MEM_SIZE) / 16};
    shape.buffer = buffer;
    image = owned(api().image.make(context_, CL_MEM_READ_ONLY, &format, &shape, nullptr), api().release_memory);
    return image.get();
  }

  void enqueue(const Command& command, cl_command_queue queue, cl_event* event) const {
    auto* kernel = static_cast<cl_kernel>(command.launch->kernel->handle());
    const std::scoped_lock lock(launching_);
    cl_uint next = 0;
    const auto set = [&]<class T>(T value) {
      api().set_argument(kernel, next++, sizeof(T), &value);  // NOLINT(bugprone-sizeof-expression): T may be a handle.
    };
    for (const auto& [kind, operand, value] : command.launch->parameters) {
      const auto& [buffer, offset] = command.operands[operand];
      using Kind = Parameter::Kind;
      if (kind == Kind::image) set(image_of(static_cast<cl_mem>(buffer)));
      if (kind == Kind::memory) set(buffer);
      if (kind == Kind::memory || kind == Kind::position) set(offset + value);
      if (kind == Kind::int32) set(static_cast<int32_t>(value));
      if (kind == Kind::int64) set(value);
    }
    const size_t threads = command.launch->threads, total = threads * command.launch->blocks;
    api().launch(queue, kernel, 1, nullptr, &total, &threads, 0, nullptr, event);
  }

  cl_command_queue queue_, side_queue_ = nullptr;
  cl_context context_;
  cl_device_id id_;
  std::string options_;
  mutable std::mutex launching_;  ///< A kernel holds its arguments until it is queued.
  mutable std::map<cl_mem, std::shared_ptr<std::remove_pointer_t<cl_mem>>> images_;
};

std::unique_ptr<Driver> open_on(cl_command_queue queue) {
  auto driver = std::make_unique<OpenClDriver>(queue);
  const std::scoped_lock lock(opened().mutex);
  opened().drivers.push_back(driver.get());
  return driver;
}

}  // namespace

int device_count() { return static_cast<int>(system_devices().size()); }

std::unique_ptr<Driver> open(int index) {
  cl_device_id id = system_devices()[index];
  const cl_context_properties platform[] = {CL_CONTEXT_PLATFORM,
                                            info<cl_context_properties>(api().device_info, id, CL_DEVICE_PLATFORM), 0};
  return open_on(api().queue.make(api().context.make(platform, 1, &id, nullptr, nullptr), id, 0));
}

Device device_of(void* queue) {
  require(queue != nullptr, "opencl_device_of: the queue is null");
  static std::mutex adding;
  const std::scoped_lock one_at_a_time(adding);
  auto* given = static_cast<cl_command_queue>(queue);
  {
    const std::scoped_lock lock(opened().mutex);
    for (const OpenClDriver* driver : opened().drivers)
      if (driver->serves(given)) return driver->device;
  }
  return add_driver(Device::Kind::opencl, open_on(given));
}

}  // namespace kiln::gpu::opencl

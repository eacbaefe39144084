// What the GPU back end asks of CUDA and OpenCL.
#pragma once

#include <atomic>
#include <mutex>

#include "base/cache.hpp"
#include "graph/plan.hpp"

namespace kiln::gpu {

using graph::Address;

struct Capabilities {
  std::string name;
  std::string identity;  ///< All that a compiled kernel depends on but its source: device, driver, compiler, options.
  int architecture = 0;  ///< CUDA's compute capability, such as 90; 0 on OpenCL.
  int units = 1, max_threads = 1;
  int64_t local_bytes = 0, memory_bytes = 0;
  int64_t image_bytes = 0;  ///< The largest buffer that can be read as an image.
  bool is_cpu = false, has_f64 = true, has_sub_groups = false;

  bool is_cuda() const { return architecture > 0; }
  /// How many blocks can share their local memory.
  int max_cluster() const { return architecture >= 90 ? 8 : 1; }
};

class Driver;

/// A kernel's source, which is compiled, or found on disk, when it is first needed.
class Kernel {
 public:
  Kernel(const Driver& driver, std::string name, std::string source, int dynamic_bytes)
      : name(std::move(name)), source(std::move(source)), dynamic_bytes(dynamic_bytes), driver_(driver) {}

  bool is_loaded() const { return is_loaded_; }
  void* handle() const;
  size_t bytes() const { return 4 * source.size(); }

  const std::string name, source;
  const int dynamic_bytes;  ///< The local memory that it asks for at launch.

 private:
  const Driver& driver_;
  mutable std::mutex loading_;
  mutable std::shared_ptr<void> handle_;
  mutable std::atomic<bool> is_loaded_ = false;
};

/// How CUDA's copy engine sees an operand. Each list starts with the contiguous axis, and strides are in bytes.
struct TensorMap {
  int element_bytes = 2;
  Dims sizes, strides, box;
  int swizzle_bytes = 128;
  /// For the windows of a convolution: how far their corner stays from each side of the image, and its steps.
  Dims lower_corner = {}, upper_corner = {}, steps = {};
  int64_t start = 0;  ///< In bytes, from the operand's address.
};

struct Parameter {
  enum class Kind : uint8_t {
    memory,      ///< The operand's address, `value` bytes on.
    image,       ///< The operand's whole buffer, as an image of 16-byte texels.
    tensor_map,  ///< The operand, through the launch's map number `value`.
    position,    ///< The number that stands for an operand with no memory.
    int32,
    int64,
  };
  Kind kind;
  int operand = 0;
  int64_t value = 0;
};

struct Launch {
  std::shared_ptr<const Kernel> kernel;
  std::vector<Parameter> parameters;
  std::vector<TensorMap> tensor_maps;
  int64_t blocks = 1;
  int threads = 1, cluster = 1;
};

struct Command {
  const Launch* launch;
  std::span<const Address> operands;
};
using Commands = std::span<const Command>;

/// Keeps the runs that share one workspace in order, whichever queues they go to.
class Timeline {
 public:
  virtual ~Timeline() = default;
  virtual bool is_idle() const = 0;
  /// For as long as `plan` lives, its commands differ only in their addresses.
  virtual void submit(const std::shared_ptr<const void>& plan, Commands commands, void* queue) = 0;
};

/// One device. A null queue is the device's own. Every failure is an Error, after which the device is still usable.
class Driver {
 public:
  virtual ~Driver() = default;

  /// The memory outlives all the work that was queued before it is dropped. With `on_own_queue`, which is quicker,
  /// only the work on the device's own queue.
  virtual std::shared_ptr<void> allocate(int64_t bytes, bool on_own_queue = false) const = 0;
  /// These follow the queue's work, and have ended on return.
  virtual void write(Address to, const void* from, int64_t bytes, void* queue) const = 0;
  virtual void read(void* to, Address from, int64_t bytes, void* queue) const = 0;
  virtual void finish(void* queue) const = 0;
  virtual void* own_queue() const { return nullptr; }
  /// A queue that waits for none of the caller's work.
  virtual void* side_queue() const = 0;

  /// Loads `binary`; if that is empty, compiles the source and leaves its binary there.
  virtual std::shared_ptr<void> load(const Kernel& kernel, std::string& binary) const = 0;
  virtual void launch(Commands commands, void* queue) const = 0;
  /// Runs the commands on the side queue, and gives the seconds that the device took.
  virtual double time(Commands commands) const = 0;
  virtual std::unique_ptr<Timeline> make_timeline() const = 0;

  /// Throws if the queue can't take this device's work. Gives the number of the graph that it is capturing, or 0.
  virtual uint64_t check_queue(void* queue) const = 0;
  /// The size of the caller's buffer, where the driver can tell.
  virtual std::optional<int64_t> buffer_bytes(void* /*buffer*/) const { return std::nullopt; }

  std::shared_ptr<const Kernel> kernel(const std::string& name, const std::string& source, int dynamic_bytes) const;

  Capabilities capabilities;
  Device device;

 private:
  mutable Cache<Kernel> kernels_{256 << 20};
};

/// Throws if the device is missing, and says why.
const Driver& driver_of(Device device);
/// The devices of one kind, counted without opening them. Throws if there is none, and says why.
int device_count(Device::Kind kind);
/// Makes a further device, numbered after those that the system has.
Device add_driver(Device::Kind kind, std::unique_ptr<Driver> driver);

/// Neither CUDA nor OpenCL survives a fork, so a child that inherits them must not call them.
bool is_forked();

}  // namespace kiln::gpu

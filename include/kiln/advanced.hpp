// For frameworks that embed Kiln.
#pragma once

#include <kiln/device.hpp>

namespace kiln {

/// A source of threads. Tasks never wait for each other, so they may run in any order, on any number of threads.
class KILN_API Executor {
 public:
  /// A borrowed callable. It does not throw.
  struct Task {
    void (*function)(const void* state, int index);
    const void* state;
    void operator()(int index) const { function(state, index); }
  };

  virtual ~Executor() = default;
  /// How many tasks are worth offering at once.
  virtual int concurrency() const = 0;
  /// Calls task(0) to task(count - 1) and returns when all have finished.
  virtual void run(int count, Task task) = 0;
};

/// The device that stands for a cl_command_queue's own device and context, so that programs work on that context's
/// buffers. The first queue given for a context becomes the device's own, and both are kept until the process ends.
KILN_API Device opencl_device_of(void* queue);

/// Where a device's work goes when no queue is given: an in-order cl_command_queue, from which its context can be had,
/// or CUDA's null stream.
KILN_API void* default_queue(Device device);

}  // namespace kiln

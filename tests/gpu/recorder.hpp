#pragma once

#include <cstring>
#include <set>

#include "gpu/driver.hpp"

namespace kiln::test {

/// A device that runs nothing, and keeps the source of each kernel that it is asked to launch. Whatever it
/// times is quicker than all before.
class Recorder {
 public:
  explicit Recorder(gpu::Capabilities capabilities, const std::string& identity = "a recorder") {
    const auto kind = capabilities.is_cuda() ? Device::Kind::cuda : Device::Kind::opencl;
    auto driver = std::make_unique<Idle>();
    driver->capabilities = std::move(capabilities);
    driver->capabilities.identity = identity;
    driver_ = driver.get();
    device = gpu::add_driver(kind, std::move(driver));
  }

  const std::set<std::string>& sources() const { return driver_->sources; }

  Device device;

 private:
  struct Idle final : gpu::Driver {
    struct Immediate final : gpu::Timeline {
      explicit Immediate(const Idle& driver) : driver(driver) {}
      bool is_idle() const override { return true; }
      void submit(const std::shared_ptr<const void>&, gpu::Commands commands, void* queue) override {
        driver.launch(commands, queue);
      }
      const Idle& driver;
    };

    /// Addresses with nothing behind them.
    std::shared_ptr<void> allocate(int64_t bytes, bool) const override {
      return {reinterpret_cast<void*>(next_address.fetch_add((bytes / 256 + 1) * 256)), [](void*) {}};
    }
    void write(gpu::Address, const void*, int64_t, void*) const override {}
    void read(void* to, gpu::Address, int64_t bytes, void*) const override { std::memset(to, 0, bytes); }
    void finish(void*) const override {}
    void* side_queue() const override { return nullptr; }
    std::shared_ptr<void> load(const gpu::Kernel&, std::string&) const override { return std::make_shared<int>(); }
    void launch(gpu::Commands commands, void*) const override {
      for (const gpu::Command& command : commands) sources.insert(command.launch->kernel->source);
    }
    double time(gpu::Commands) const override { return seconds /= 2; }
    std::unique_ptr<gpu::Timeline> make_timeline() const override { return std::make_unique<Immediate>(*this); }
    uint64_t check_queue(void*) const override { return 0; }

    mutable std::atomic<intptr_t> next_address = 1 << 20;
    mutable std::set<std::string> sources;
    mutable double seconds = 1;
  };

  const Idle* driver_;
};

}  // namespace kiln::test

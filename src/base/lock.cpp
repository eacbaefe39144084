#include "base/lock.hpp"

#include <pthread.h>

#include <array>
#include <cstdint>

namespace kiln {
namespace {

struct alignas(64) Stripe {
  std::mutex mutex;
};
constinit std::array<Stripe, 31> stripes;

void lock_all() {
  for (Stripe& stripe : stripes) stripe.mutex.lock();
}
void unlock_all() {
  for (Stripe& stripe : stripes) stripe.mutex.unlock();
}
[[maybe_unused]] const int registered = pthread_atfork(lock_all, unlock_all, unlock_all);

}  // namespace

std::unique_lock<std::mutex> lock_for(const void* object) {
  return std::unique_lock(stripes[reinterpret_cast<uintptr_t>(object) / 16 % stripes.size()].mutex);
}

}  // namespace kiln

#pragma once

#include <mutex>

namespace kiln {

/// Locks the mutex that guards `object`. The mutexes are a shared few that fork() waits for, so a child never
/// inherits one locked. Hold one at a time, briefly, and run no destructor that locks while you hold it.
std::unique_lock<std::mutex> lock_for(const void* object);

}  // namespace kiln

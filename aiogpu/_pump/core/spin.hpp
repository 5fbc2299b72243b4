// Waiting for things that take less time than going to sleep does.
#pragma once

#include <mutex>

namespace aiogpu {

using Lock = std::unique_lock<std::mutex>;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline void acquire(Lock& lock) {
  for (int attempt = 0; attempt < 200; ++attempt) {
    if (lock.try_lock()) return;
    relax();
    relax();
  }
  lock.lock();
}

inline Lock acquired(std::mutex& mutex) {
  Lock lock(mutex, std::defer_lock);
  acquire(lock);
  return lock;
}

}  // namespace aiogpu

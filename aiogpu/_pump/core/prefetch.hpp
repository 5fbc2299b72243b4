// Fetches memory that another core touched last, before it is needed.
#pragma once

#include <cstddef>

namespace aiogpu {

inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  // The builtin asks only to read, unless the whole build is for newer processors.
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

inline void prefetch_to_write(const void* address, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += 64)
    prefetch_to_write(static_cast<const char*>(address) + at);
}

}  // namespace aiogpu

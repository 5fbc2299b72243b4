// Address space set aside for when the host runs out of memory.
//
// The pump allocates on threads that have nobody to tell, and in the middle of changes that cannot
// be undone. So a failed `new` is given a piece of this reserve, and no more work is taken until
// the reserve is whole again. Its pages are never touched, so it costs no physical memory.
#pragma once

#include <atomic>
#include <cstddef>
#include <new>

namespace aiogpu {

class MemoryReserve {
 public:
  // Whether the reserve is whole, or could be made so.
  static bool whole() { return pieces_.load(std::memory_order_relaxed) == kPieces || refill(); }

  // Before work is taken. Python sees a MemoryError.
  static void require() {
    if (!whole()) throw Exhausted();
  }

 private:
  struct Exhausted : std::bad_alloc {
    const char* what() const noexcept override {
      return "The host is out of memory, so nothing was queued. Wait for pending work, or lower "
             "max_pending.";
    }
  };

  static constexpr std::size_t kPieces = 32;

  static bool refill();
  static void release_piece();

  static inline std::atomic<std::size_t> pieces_{0};
  static inline std::atomic<void*> blocks_[kPieces] = {};
};

}  // namespace aiogpu

// The memory a host thread needs to run kernels, and suspending a kernel's thread in it.
//
// All of a block's threads run on one stack, and one that waits has the part it used (typically a
// few hundred bytes) copied aside. CUDA forbids reading another thread's locals, so none can tell.
// A guarded stack for each would take 2,048 mappings a stream, and Linux allows about 65,000.
#pragma once

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "context.hpp"

// Memory between two inaccessible regions, so that running off an end crashes and corrupts nothing.
class GuardedMemory {
 public:
  explicit GuardedMemory(size_t size) : size_(size) {
    void* mapping = mmap(nullptr, size + 2 * kGuard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return;
    mapping_ = static_cast<char*>(mapping);
    usable_ = mprotect(begin(), size, PROT_READ | PROT_WRITE) == 0;
  }
  GuardedMemory(const GuardedMemory&) = delete;
  ~GuardedMemory() {
    if (mapping_) munmap(mapping_, size_ + 2 * kGuard);
  }

  bool usable() const { return usable_; }
  char* begin() const { return mapping_ + kGuard; }
  char* end() const { return begin() + size_; }

 private:
  static constexpr size_t kGuard = 1 << 20;  // wider than any frame that a GPU would accept
  size_t size_;
  char* mapping_ = nullptr;
  bool usable_ = false;
};

// A suspended thread.
class Fiber {
 public:
  Fiber() = default;
  Fiber(const Fiber&) = delete;
  ~Fiber() { free(copy_); }

  Context context;

  // False if there is no memory for the copy.
  bool save(const GuardedMemory& stack) {
    const size_t used = stack.end() - context.lowest;
    if (used > capacity_) {
      free(copy_);
      copy_ = malloc(used);
      capacity_ = copy_ ? used : 0;
      if (!copy_) return false;
    }
    memcpy(copy_, context.lowest, used);
    return true;
  }

  void restore(const GuardedMemory& stack) const {
    memcpy(context.lowest, copy_, stack.end() - context.lowest);
  }

  // Keeps a small copy for the next launch; 1,024 large ones would be too much to hold on to.
  void trim() {
    if (capacity_ <= 4096) return;
    free(copy_);
    copy_ = nullptr;
    capacity_ = 0;
  }

 private:
  void* copy_ = nullptr;
  size_t capacity_ = 0;
};

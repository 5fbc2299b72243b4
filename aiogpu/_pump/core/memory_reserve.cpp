// There is no lock here, because any thread may run out of memory at any time, and may fork.
#include "memory_reserve.hpp"

#include <sys/mman.h>

namespace aiogpu {
namespace {

// Small pieces, since other allocators may take whatever is released.
constexpr std::size_t kPieceBytes = 2 << 20;

std::atomic<std::new_handler> earlier_handler{nullptr};

}  // namespace

bool MemoryReserve::refill() {
  static std::atomic<bool> installed{false};
  if (!installed.exchange(true)) earlier_handler = std::set_new_handler(release_piece);
  for (auto& block : blocks_) {
    if (block) continue;
    void* piece =
        mmap(nullptr, kPieceBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (piece == MAP_FAILED) return false;
    void* none = nullptr;
    if (block.compare_exchange_strong(none, piece)) {
      ++pieces_;
    } else {
      munmap(piece, kPieceBytes);
    }
  }
  return true;
}

// `new` calls this, and tries again, for as long as it fails.
void MemoryReserve::release_piece() {
  for (auto& block : blocks_) {
    if (void* piece = block.exchange(nullptr)) {
      --pieces_;
      munmap(piece, kPieceBytes);
      return;
    }
  }
  const std::new_handler handler = earlier_handler;
  if (!handler) throw std::bad_alloc();
  handler();
}

}  // namespace aiogpu

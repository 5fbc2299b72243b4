// Operations on their way from the pump's lead to its helpers, and back once they are issued.
//
// Helpers that took the pump's lock would pull the scheduler's memory from core to core, which
// costs more than the driver calls that they take off the lead.
#pragma once

#include <array>
#include <atomic>

#include "core/issuing/issuer.hpp"

namespace aiogpu {

struct IssueResult {
  Operation* operation = nullptr;
  Issued outcome = Issued::kOnDevice;
  Status fatal = kOk;
};

class Handover {
 public:
  // For the lead.

  std::size_t outstanding() const { return outstanding_; }
  bool has_room() const { return !ring_[offers_ % kSize].in_use; }

  void offer(Operation& operation) {
    Entry& entry = ring_[offers_ % kSize];
    entry.in_use = true;
    entry.result.operation = &operation;
    ++outstanding_;
    offered_.store(++offers_, std::memory_order_release);
  }

  // Returns whether there were any.
  template <class Receive>
  bool take_back(Receive receive) {
    const std::size_t before = outstanding_;
    for (std::uint64_t index = oldest_; index < offers_; ++index) {
      Entry& entry = ring_[index % kSize];
      if (!entry.issued.load(std::memory_order_acquire)) continue;
      entry.issued.store(false, std::memory_order_relaxed);
      entry.in_use = false;
      --outstanding_;
      receive(entry.result);
    }
    while (oldest_ < offers_ && !ring_[oldest_ % kSize].in_use) ++oldest_;
    return outstanding_ < before;
  }

  // Drops the offers that no helper has taken.
  void withdraw() { taken_ = offers_; }

  // For helpers.

  bool has_offers() const { return taken_ < offered_.load(std::memory_order_acquire); }

  // Returns whether there was an offer.
  template <class Issue>
  bool serve(Issue issue) {
    std::uint64_t index = taken_;
    do {
      if (index >= offered_.load(std::memory_order_acquire)) return false;
    } while (!taken_.compare_exchange_weak(index, index + 1));
    Entry& entry = ring_[index % kSize];
    entry.result = issue(*entry.result.operation);
    entry.issued.store(true, std::memory_order_release);
    return true;
  }

 private:
  static constexpr std::size_t kSize = 32;

  struct alignas(64) Entry {
    IssueResult result;
    bool in_use = false;
    std::atomic<bool> issued{false};
  };

  std::array<Entry, kSize> ring_;
  std::uint64_t oldest_ = 0, offers_ = 0;
  std::size_t outstanding_ = 0;
  alignas(64) std::atomic<std::uint64_t> offered_{0};
  alignas(64) std::atomic<std::uint64_t> taken_{0};
};

}  // namespace aiogpu

// Submissions on their way from the loop's thread to the scheduler.
//
// Taking the pump's lock for each would pull the scheduler's memory from core to core, which costs
// several times the work itself. One thread posts; whoever holds the pump's lock takes.
#pragma once

#include <array>
#include <atomic>

#include "core/prefetch.hpp"
#include "core/scheduling/scheduler.hpp"

namespace aiogpu {

class Inbox {
 public:
  struct alignas(64) Entry : Submission {
    // Not 0 if it waits for the default stream. It need not, if a check at that stream which was
    // asked for no earlier than this found it idle.
    std::uint64_t check = 0;
  };

  // Asks for a check at the default stream. Asking before the work is ready lets the two overlap.
  std::uint64_t request_check() {
    asked_.store(++writer_.asked, std::memory_order_release);
    return writer_.asked;
  }

  // Null if the inbox is full.
  Entry* draft() {
    if (writer_.posted - writer_.taken == kSize) writer_.taken = taken_;
    return writer_.posted - writer_.taken == kSize ? nullptr : &entries_[writer_.posted % kSize];
  }

  void post() {
    posted_ = ++writer_.posted;
    if (writer_.posted - writer_.taken < kSize - 1) fetch_from(writer_.posted, true);
  }

  std::uint64_t checks_requested() const { return asked_.load(std::memory_order_acquire); }
  std::size_t size() const { return posted_ - taken_.load(std::memory_order_relaxed); }
  Entry& front() { return entries_[taken_.load(std::memory_order_relaxed) % kSize]; }
  bool has_only_requests() const {
    for (std::uint64_t i = taken_.load(std::memory_order_relaxed), end = posted_; i < end; ++i) {
      if (entries_[i % kSize].work.kind != WorkKind::kRequest) return false;
    }
    return true;
  }
  // `known` is how many entries the caller knows to be there, this one included.
  void pop(std::size_t known) {
    const std::uint64_t taken = taken_.load(std::memory_order_relaxed) + 1;
    taken_.store(taken, std::memory_order_release);
    if (known > 2) fetch_from(taken, false);
  }

 private:
  static constexpr std::size_t kSize = 512;

  // Entries and their buffers were last touched on another core. This fetches the buffers of one
  // entry, which must be the caller's, and the entry after it, which says where the next are.
  void fetch_from(std::uint64_t index, bool to_write) const {
    const Work& work = entries_[index % kSize].work;
    const void* buffers[] = {work.commands.data(), work.accesses.data(), work.parameters.data(),
                             work.uploads.data(), work.downloads.data()};
    for (const void* buffer : buffers) {
      if (buffer) to_write ? prefetch_to_write(buffer) : __builtin_prefetch(buffer);
    }
    prefetch_to_write(&entries_[(index + 1) % kSize], sizeof(Entry));
  }

  std::array<Entry, kSize> entries_;
  struct alignas(64) {
    std::uint64_t asked = 0, posted = 0, taken = 0;
  } writer_;
  alignas(64) std::atomic<std::uint64_t> posted_{0};
  std::atomic<std::uint64_t> asked_{0};
  alignas(64) std::atomic<std::uint64_t> taken_{0};
};

}  // namespace aiogpu

// Messages on their way to the loop's thread, and the descriptor that wakes that thread.
//
// The descriptor is written once, and then not until the messages have been taken, so one wake
// serves however many completions there have been meanwhile.
#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <system_error>
#include <utility>

#include "core/client_record.hpp"
#include "core/prefetch.hpp"
#include "core/scheduling/scheduler.hpp"
#include "core/spin.hpp"

namespace aiogpu {

struct Message {
  Notification::Kind kind;
  ClientRecord* record;
  Stream stream;  // that was granted
};

class Outbox {
 public:
  Outbox() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  ~Outbox() { close_descriptor(); }

  // Returns whether the caller must call wake(), which it can do once it holds no lock.
  bool post(const std::vector<Message>& messages, bool halted) {
    const Lock lock = acquired(mutex_);
    posted_.insert(posted_.end(), messages.begin(), messages.end());
    unfetched_.store(posted_.size(), std::memory_order_relaxed);
    halted_ = halted;
    has_messages_.store(true, std::memory_order_release);
    return std::exchange(reader_may_sleep_, false);
  }

  void wake() {
    const std::lock_guard lock(descriptor_mutex_);
    wakes_.fetch_add(1, std::memory_order_relaxed);
    if (descriptor_ >= 0) eventfd_write(descriptor_, 1);
  }

  // Has the loop collect although there is no message. Many alerts share one wake.
  void alert() {
    Lock lock = acquired(mutex_);
    if (!std::exchange(reader_may_sleep_, false)) return;
    has_messages_.store(true, std::memory_order_release);
    lock.unlock();
    wake();
  }

  // Keeps the loop's thread in a light sleep, from which it wakes quickly. Adding zero wakes the
  // thread inside the kernel, where it finds nothing to read and sleeps again without running any
  // Python.
  void nudge() {
    const std::lock_guard lock(descriptor_mutex_);
    if (descriptor_ >= 0) eventfd_write(descriptor_, 0);
  }

  std::size_t unfetched() const { return unfetched_.load(std::memory_order_relaxed); }

  // The rest is for the loop's thread.

  // Takes up to `limit` messages, and returns whether the pump has halted.
  bool take(std::vector<Message>& taken, std::size_t limit) {
    Lock lock = fetch_posted();
    const bool halted = halted_, more = unread_.size() > limit;
    has_messages_.store(more, std::memory_order_relaxed);
    reader_may_sleep_ = !more;
    lock.unlock();
    hand_over(taken, unread_.begin() + std::min(limit, unread_.size()));
    if (more) wake();
    return halted;
  }

  // Takes the oldest messages for as long as they are wanted. The wake that they caused still
  // comes.
  template <class Wanted>
  void take_while(std::vector<Message>& taken, std::size_t limit, Wanted wanted) {
    fetch_posted().unlock();
    const auto last = unread_.begin() + std::min(limit, unread_.size());
    for (auto it = unread_.begin(); it != last; ++it) prefetch_to_write(it->record);
    hand_over(taken, std::find_if_not(unread_.begin(), last, wanted));
  }

  // Spins for messages, which spares both threads a system call. If any came, `take` must follow.
  bool spin(Nanoseconds deadline) {
    const auto expect_wake = [this](bool expected) {
      const Lock lock = acquired(mutex_);
      reader_may_sleep_ = expected && !has_messages_;
      return has_messages_.load();
    };
    if (expect_wake(false)) return true;
    while (!has_messages()) {
      if (now() >= deadline) return expect_wake(true);
      relax();
    }
    return true;
  }

  bool has_messages() const { return has_messages_.load(std::memory_order_acquire); }
  int descriptor() const { return descriptor_; }
  std::uint64_t wakes() const { return wakes_; }

  void clear_descriptor() const {
    eventfd_t count;
    eventfd_read(descriptor_, &count);
  }

  void close_descriptor() {
    const std::lock_guard lock(descriptor_mutex_);
    if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
  }

 private:
  Lock fetch_posted() {
    Lock lock = acquired(mutex_);
    unread_.insert(unread_.end(), posted_.begin(), posted_.end());
    posted_.clear();
    unfetched_.store(0, std::memory_order_relaxed);
    return lock;
  }

  void hand_over(std::vector<Message>& taken, std::deque<Message>::iterator end) {
    taken.assign(unread_.begin(), end);
    unread_.erase(unread_.begin(), end);
  }

  alignas(64) std::mutex mutex_;
  bool reader_may_sleep_ = true;
  bool halted_ = false;
  std::vector<Message> posted_;
  std::atomic<std::size_t> unfetched_{0};
  alignas(64) std::atomic<bool> has_messages_{false};
  alignas(64) std::deque<Message> unread_;
  alignas(64) std::mutex descriptor_mutex_;
  int descriptor_;
  std::atomic<std::uint64_t> wakes_{0};
};

}  // namespace aiogpu

// Operations that wait only for a stream: by priority, then tag by tag in turn, then first come,
// first served. Operations that are ready cannot conflict, so any order among them is right.
#pragma once

#include <algorithm>
#include <deque>
#include <string>
#include <unordered_map>
#include <utility>

#include "core/operation.hpp"

namespace aiogpu {

// The operations of one priority. Untagged work is one share.
class FairQueue {
 public:
  FairQueue() = default;
  FairQueue(const FairQueue&) = delete;

  void push(Operation& operation) {
    Share& share = operation.tag ? tagged_[*operation.tag] : untagged_;
    if (share.operations.empty()) {
      if (operation.tag) share.tag = *operation.tag;
      // Ahead of the share that has just had its turn.
      const bool ahead = !turns_.empty() && turns_.back() == last_served_;
      turns_.insert(turns_.end() - ahead, &share);
    }
    share.operations.push_back(operation.ref());
    ++size_;
  }

  // Counts dropped operations until they reach the front.
  std::size_t size() const { return size_; }

  Operation* front() {
    while (size_ > 0 && stale(turns_.front()->operations.front())) remove_front();
    return size_ > 0 ? turns_.front()->operations.front().operation : nullptr;
  }

  Operation* pop() {
    Operation* operation = front();
    if (!operation) return nullptr;
    last_served_ = turns_.front();
    if (remove_front() && turns_.size() > 1) {
      turns_.push_back(last_served_);
      turns_.pop_front();
    }
    return operation;
  }

  bool has_other_share(const std::string* tag) {
    return front() && (turns_.size() > 1 || turns_.front()->tag != (tag ? *tag : ""));
  }

  void purge() {
    size_ = 0;
    for (Share* share : std::exchange(turns_, {})) {
      auto& queue = share->operations;
      queue.erase(std::remove_if(queue.begin(), queue.end(), stale), queue.end());
      size_ += queue.size();
      queue.empty() ? forget(*share) : turns_.push_back(share);
    }
  }

 private:
  struct Share {
    std::string tag;
    std::deque<Ref> operations;
  };

  static bool stale(Ref ref) { return !ref.get() || ref.operation->has_left_queue(); }

  // Returns whether its share has more.
  bool remove_front() {
    Share& share = *turns_.front();
    share.operations.pop_front();
    --size_;
    if (!share.operations.empty()) return true;
    turns_.pop_front();
    forget(share);
    return false;
  }

  void forget(Share& share) {
    if (&share == &untagged_) return;
    if (last_served_ == &share) last_served_ = nullptr;
    tagged_.erase(tagged_.find(share.tag));
  }

  Share untagged_;
  std::unordered_map<std::string, Share> tagged_;  // only those with operations
  std::deque<Share*> turns_;                       // likewise
  Share* last_served_ = nullptr;
  std::size_t size_ = 0;
};

class ReadyQueue {
 public:
  // How often waiting work may be passed over for more urgent work before it has a turn.
  static constexpr int kMaxSkips = 16;

  struct Choice {
    Operation* operation;
    bool overdue;  // chosen ahead of its priority
  };

  void push(Operation& operation) { queues_[operation.priority].push(operation); }
  Operation* front(int priority) { return queues_[priority].front(); }
  Operation* pop(int priority) { return queues_[priority].pop(); }

  std::size_t size() const {
    return queues_[kHigh].size() + queues_[kNormal].size() + queues_[kLow].size();
  }

  // What `take` would give.
  Choice next() {
    Choice choice{nullptr, false};
    for (int priority = 0; priority < kPriorities; ++priority) {
      Operation* operation = front(priority);
      if (operation && (!choice.operation || skips_[priority] >= kMaxSkips)) {
        choice = {operation, choice.operation != nullptr};
      }
    }
    return choice;
  }

  Choice take() {
    const Choice choice = next();
    if (!choice.operation) return choice;
    bool more_urgent_waits = false;
    for (int priority = 0; priority < kPriorities; ++priority) {
      if (queues_[priority].size() > 0) skips_[priority] += std::exchange(more_urgent_waits, true);
    }
    skips_[choice.operation->priority] = 0;
    pop(choice.operation->priority);
    return choice;
  }

  // Whether something is waiting that is more urgent, was submitted earlier or has another tag.
  bool has_rival(const Operation& operation) {
    for (int priority = 0; priority < kPriorities; ++priority) {
      const Operation* rival = front(priority);
      if (rival && (priority < operation.priority || rival->id < operation.id)) return true;
    }
    return queues_[operation.priority].has_other_share(operation.tag);
  }

  // Dropped operations pile up behind one that cannot start.
  void purge_beyond(std::size_t unsettled) {
    constexpr std::size_t kTolerated = 1024;
    if (size() > kTolerated + 2 * unsettled) purge();
  }

  void purge() {
    for (FairQueue& queue : queues_) queue.purge();
  }

 private:
  FairQueue queues_[kPriorities];
  int skips_[kPriorities] = {};
};

}  // namespace aiogpu

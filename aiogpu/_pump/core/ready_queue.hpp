// Operations that wait only for a stream: by priority, then first come, first served.
#pragma once

#include <algorithm>
#include <deque>

#include "operation.hpp"

namespace aiogpu {

class ReadyQueue {
 public:
  // How often waiting work may be passed over for more urgent work before it has a turn.
  static constexpr int kMaxSkips = 16;
  // Queues for the leases that the pool cannot serve yet, where they hold up nothing else.
  static constexpr int kParkedHigh = kPriorities, kParked = kPriorities + 1;

  struct Choice {
    Operation* operation;
    bool overdue;  // chosen ahead of its priority
  };

  void push(Operation& operation) { queues_[operation.priority].push_back(operation.ref()); }

  void park(Operation& lease) {
    queues_[lease.priority == kHigh ? kParkedHigh : kParked].push_back(lease.ref());
  }

  void unpark() {
    for (const int parked : {kParkedHigh, kParked}) {
      for (auto& queue = queues_[parked]; !queue.empty(); queue.pop_back()) {
        const Ref ref = queue.back();
        if (!stale(ref)) queues_[ref.operation->priority].push_front(ref);
      }
    }
  }

  // Counts dropped operations until they reach the front, and no parked ones.
  std::size_t size() const {
    return queues_[kHigh].size() + queues_[kNormal].size() + queues_[kLow].size();
  }

  Operation* front(int priority) {
    auto& queue = queues_[priority];
    while (!queue.empty() && stale(queue.front())) queue.pop_front();
    return queue.empty() ? nullptr : queue.front().operation;
  }

  Operation* pop(int priority) {
    Operation* operation = front(priority);
    if (operation) queues_[priority].pop_front();
    return operation;
  }

  Choice choose() {
    int first = -1, chosen = -1;
    for (int priority = 0; priority < kPriorities; ++priority) {
      if (!front(priority)) continue;
      if (first < 0) {
        first = chosen = priority;
      } else if (++passed_over_[priority] > kMaxSkips) {
        chosen = priority;
      }
    }
    if (chosen < 0) return {nullptr, false};
    passed_over_[chosen] = 0;
    return {pop(chosen), chosen != first};
  }

  // Whether something more urgent, or submitted earlier, is waiting.
  bool has_rival(const Operation& operation) {
    for (int priority = 0; priority < kPriorities; ++priority) {
      const Operation* rival = front(priority);
      if (rival && (priority < operation.priority || rival->id < operation.id)) return true;
    }
    return false;
  }

  void purge() {
    for (auto& queue : queues_) {
      queue.erase(std::remove_if(queue.begin(), queue.end(), stale), queue.end());
    }
  }

 private:
  static bool stale(Ref ref) { return !ref.get() || ref.operation->settled(); }

  std::deque<Ref> queues_[kParked + 1];
  int passed_over_[kPriorities] = {};
};

}  // namespace aiogpu

// Every operation that is in use, oldest first. Their memory is reused and never freed; see Ref.
#pragma once

#include <deque>
#include <vector>

#include "core/operation.hpp"
#include "core/prefetch.hpp"

namespace aiogpu {

class OperationList {
 public:
  // The new operation sits just before `position`, or is the newest if that is null.
  Operation& insert(Operation* position) {
    static std::atomic<std::uint64_t> next_id{1};
    if (unused_.empty()) unused_.push_back(&storage_.emplace_back());
    Operation& operation = *unused_.back();
    unused_.pop_back();
    if (!unused_.empty()) prefetch_to_write(unused_.back(), sizeof(Operation));
    operation.id = next_id.fetch_add(1, std::memory_order_relaxed);
    operation.newer = position;
    operation.older = position ? position->older : newest_;
    (operation.older ? operation.older->newer : oldest_) = &operation;
    (position ? position->older : newest_) = &operation;
    return operation;
  }

  void erase(Operation& operation) {
    (operation.older ? operation.older->newer : oldest_) = operation.newer;
    (operation.newer ? operation.newer->older : newest_) = operation.older;
    static_cast<OperationFields&>(operation) = {};
    operation.work.clear();
    reset(operation.successors);
    reset(operation.predecessors);
    reset(operation.needs);
    reset(operation.members);
    operation.cancelled.store(false, std::memory_order_relaxed);
    unused_.push_back(&operation);
  }

  Operation* oldest() const { return oldest_; }
  std::size_t size() const { return storage_.size() - unused_.size(); }

 private:
  // Keeps a small buffer for the next operation.
  template <class T>
  static void reset(std::vector<T>& items) {
    if (items.capacity() > 16) items = std::vector<T>();
    items.clear();
  }

  std::deque<Operation> storage_;
  std::vector<Operation*> unused_;
  Operation* oldest_ = nullptr;
  Operation* newest_ = nullptr;
};

}  // namespace aiogpu

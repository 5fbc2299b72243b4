// The graph of operations: who waits for whom, and how a failure spreads.
//
// An operation that is dropped or fails stays in the graph until everything before it has
// retired, because later operations are ordered after those only through it.
#pragma once

#include <deque>
#include <vector>

#include "hazards.hpp"
#include "operation.hpp"

namespace aiogpu {

// The most operations queued on one stream. A driver blocks its caller at about a thousand.
inline constexpr std::size_t kMaxDepth = 32;

class Dependencies {
 public:
  Dependencies() = default;
  Dependencies(const Dependencies&) = delete;

  // The new operation is the newest, or sits just before `position` in submission order.
  Operation& create(Operation* position = nullptr);
  // Orders the operation after what it needs and after all it conflicts with.
  void connect(Operation& operation);
  void link(Operation& before, Operation& after, Link link);
  // Turns each launch of the operation into a member with an order of its own.
  void spread(Operation& group);

  void review(Operation& operation) { to_review_.push_back(operation.ref()); }
  void open(Operation& operation);
  void settle(Operation& operation, State state);
  void fail(Operation& operation, Failure failure);
  void reap(Operation& operation);
  // Works out every edge again, leaving out dropped operations.
  void rebuild();
  // Follows the changes above through the graph, filling `runnable` and `settled`.
  void propagate();

  Operation* oldest() const { return oldest_; }
  std::size_t size() const { return size_; }
  // From now on operations are not reused, because other threads may still be looking at them.
  void freeze() { frozen_ = true; }

  std::vector<Ref> runnable;  // free to start, or perhaps to queue behind a predecessor
  std::vector<Operation*> settled;

 private:
  Ref join(const std::vector<Edge>& edges);
  void pass_on(Operation& before, Operation& after, Link link);
  void report_to_group(const Operation& member, Operation& group);
  void examine(Operation& operation);
  void retire(Operation& operation);
  void recycle(Operation& operation);

  std::deque<Operation> storage_;
  std::vector<Operation*> unused_;
  Operation* oldest_ = nullptr;
  Operation* newest_ = nullptr;
  std::size_t size_ = 0;
  bool failure_hidden_ = false;
  bool frozen_ = false;
  Hazards hazards_{[this](const std::vector<Edge>& edges) { return join(edges); }};
  Operation* connecting_ = nullptr;
  std::vector<Edge> earlier_;
  std::vector<Ref> to_fail_;
  std::vector<Ref> to_review_;
};

}  // namespace aiogpu

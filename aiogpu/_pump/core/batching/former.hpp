// Forms batches from the requests that are free to run, with no timer.
//
// While any request waits, an empty batch asks for a stream like other work, and takes its rows
// only when it has one. So a lone request goes at once, and batches grow with the load. One that is
// not full waits for a burst of requests to end, or for callers that are about to return.
#pragma once

#include "batch.hpp"
#include "core/ordering/dependencies.hpp"

namespace aiogpu {

class BatchFormer {
 public:
  explicit BatchFormer(Dependencies& dependencies) : dependencies_(dependencies) {}

  void add(Operation& request);
  // Whether it is a step that waits only for its slot's earlier steps, which are on the device.
  bool may_follow(const Operation& operation) const;
  // Whether `open_batches` has anything new to look at.
  bool has_news() const { return has_news_; }
  // Adds an empty batch to the dependencies for each queue that can use one.
  void open_batches();
  // Whether requests wait for others to arrive. If so, `advance_to` must be called soon.
  bool awaits_burst() const { return awaits_burst_; }
  // Whether that burst is about to end, and an idle replica waits for it.
  bool is_batch_imminent() const { return is_batch_imminent_; }
  // No earlier request than this is still on its way.
  void advance_to(Nanoseconds time) { known_until_ = time, has_news_ = true; }

  // The batch has its stream.
  void fill(Operation& operation);
  // It is wholly on the device.
  void issued(Operation& operation);
  void ended(Operation& operation);
  // For each of `to_unpack`, once its rows have been handed out.
  void unpacked(const BatchRef& ref);

  std::vector<BatchRef> to_unpack;

 private:
  void watch(const std::shared_ptr<BatchQueue>& queue);
  void open_batch(const std::shared_ptr<BatchQueue>& queue);
  void take_from_bucket(Operation& operation);
  void take_rows(Operation& operation, Operation& request, std::size_t most);
  void end_request(Operation& request);

  Dependencies& dependencies_;
  std::vector<std::shared_ptr<BatchQueue>> watched_;  // those that may have requests
  Nanoseconds known_until_ = 0;
  bool has_news_ = false, awaits_burst_ = false, is_batch_imminent_ = false;
};

}  // namespace aiogpu

// When a batch that is not full starts, played on the scheduler alone with given times.
#pragma once

#include "check.hpp"
#include "core/batching/batch.hpp"
#include "core/scheduling/scheduler.hpp"

namespace aiogpu::testing {

// A function of three replicas and up to four rows. Its batches start, and never end.
class Burst {
 public:
  explicit Burst(std::size_t earlier_callers = 0) {
    bucket_->queue = std::make_shared<BatchQueue>(&label_, 3);
    bucket_->queue->callers = earlier_callers;
    bucket_->max_rows = 4;
    bucket_->replica_count = 3;
    for (int i = 0; i < 3; ++i) bucket_->replicas.emplace_back().graphs.emplace_back().rows = 4;
  }

  void call_at(Nanoseconds microseconds, Priority priority = kNormal) {
    Submission call;
    call.work.kind = WorkKind::kRequest;
    call.work.request = {bucket_, 1, 1, {}};
    call.client = this;
    call.priority = priority;
    call.submitted_at = microseconds * kMicrosecond;
    scheduler_.submit(call);
  }

  // Those of the batch that starts then, or 0.
  std::size_t rows_at(Nanoseconds microseconds) {
    scheduler_.advance_batches(microseconds * kMicrosecond);
    const Operation* batch = scheduler_.next();
    return batch ? batch->work.batch.batch->rows : 0;
  }

 private:
  const Label label_{"burst", 0};
  const std::shared_ptr<Bucket> bucket_ = std::make_shared<Bucket>();
  Scheduler scheduler_{4};
};

inline void check_bursts() {
  context = "a burst that ends";
  Burst ending;
  ending.call_at(100);
  CHECK(ending.rows_at(100) == 1);
  for (Nanoseconds time : {105, 120, 135}) {
    ending.call_at(time);
    CHECK(ending.rows_at(time + 10) == 0);
  }
  CHECK(ending.rows_at(170) == 3);
  ending.call_at(200);
  CHECK(ending.rows_at(235) == 0);  // two are running now
  CHECK(ending.rows_at(260) == 1);

  context = "a burst that goes on";
  Burst lasting;
  lasting.call_at(100);
  CHECK(lasting.rows_at(100) == 1);
  for (Nanoseconds time : {101, 102, 103, 104}) lasting.call_at(time);
  CHECK(lasting.rows_at(104) == 4);
  lasting.call_at(105);
  lasting.call_at(106, kHigh);
  CHECK(lasting.rows_at(106) == 2);

  context = "a burst of half the callers";
  Burst half(6);
  half.call_at(100);
  CHECK(half.rows_at(100) == 1);
  for (Nanoseconds time : {101, 102}) half.call_at(time);
  CHECK(half.rows_at(102) == 0);
  half.call_at(103);
  CHECK(half.rows_at(103) == 3);
}

}  // namespace aiogpu::testing

// When a batch that is not full starts, played on the scheduler alone with given times.
#pragma once

#include "check.hpp"
#include "core/batching/captured.hpp"
#include "core/scheduling/scheduler.hpp"

namespace aiogpu::testing {

// A function of three copies and up to four rows. Its batches start, and never end.
class Burst {
 public:
  Burst() {
    set_->function = std::make_shared<CapturedFunction>(&label_, 3);
    set_->copies = std::vector<GraphSet::Copy>(3);
    for (GraphSet::Copy& copy : set_->copies) copy.graphs.emplace_back().rows = 4;
  }

  void call_at(Nanoseconds microseconds, Priority priority = kNormal) {
    Submission call;
    call.work.kind = WorkKind::kRows;
    call.work.graphs = set_;
    call.work.rows = 1;
    call.client = this;
    call.priority = priority;
    call.submitted_at = microseconds * kMicrosecond;
    scheduler_.submit(call);
  }

  // Those of the batch that starts then, or 0.
  std::size_t rows_at(Nanoseconds microseconds) {
    scheduler_.end_bursts(microseconds * kMicrosecond);
    const Operation* batch = scheduler_.next();
    return batch ? batch->work.batch.batch->rows : 0;
  }

 private:
  const Label label_{"burst", 0};
  const std::shared_ptr<GraphSet> set_ = std::make_shared<GraphSet>();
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
}

}  // namespace aiogpu::testing

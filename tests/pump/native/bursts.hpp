// When a batch that is not full starts, played on the scheduler alone with given times.
#pragma once

#include "check.hpp"
#include "core/batching/batch.hpp"
#include "core/scheduling/scheduler.hpp"

namespace aiogpu::testing {

// A function of three replicas. Times count from the last batch's end, if one has ended.
class Burst {
 public:
  explicit Burst(std::size_t most_rows = 4) {
    const auto queue = std::make_shared<BatchQueue>(&label_, 3);
    for (Bucket* bucket : {bucket_.get(), other_bucket_.get()}) {
      bucket->queue = queue;
      bucket->max_rows = most_rows;
      bucket->replica_count = 3;
      for (int i = 0; i < 3; ++i)
        bucket->replicas.emplace_back().graphs.emplace_back().rows = most_rows;
    }
  }

  void call_at(Nanoseconds microseconds, Priority priority = kNormal, bool is_returning = false) {
    Submission call;
    call.work.kind = WorkKind::kRequest;
    call.work.request = {bucket_, 1, 1, {}, {}, is_returning};
    call.client = this;
    call.priority = priority;
    call.submitted_at = origin_ + microseconds * kMicrosecond;
    scheduler_.submit(call);
  }

  void call_to_other_bucket_at(Nanoseconds microseconds) {
    std::swap(bucket_, other_bucket_);
    call_at(microseconds);
    std::swap(bucket_, other_bucket_);
  }

  // Those of the batch that starts then, or 0.
  std::size_t rows_at(Nanoseconds microseconds) {
    scheduler_.advance_batches(origin_ + microseconds * kMicrosecond);
    Operation* batch = scheduler_.next();
    if (!batch) return 0;
    running_.push_back(batch);
    return batch->work.batch.batch->rows;
  }

  // Ends the oldest batch, and returns its rows.
  std::size_t end_after(Nanoseconds microseconds) {
    Operation& batch = *running_.front();
    running_.pop_front();
    const std::size_t rows = batch.work.batch.batch->rows;
    while (now() < origin_ + kMillisecond) continue;  // past all the times that were given
    batch.started_at = now() - microseconds * kMicrosecond;
    batch.run.step = Step::kEnd;
    scheduler_.issued(batch, Issued::kDone);
    origin_ = now();
    for (const Operation* other : running_) {
      for (const BatchPart& part : other->work.batch.batch->parts)
        part.request->started_at = origin_;
    }
    return rows;
  }

 private:
  const Label label_{"burst", 0};
  std::shared_ptr<Bucket> bucket_ = std::make_shared<Bucket>();
  std::shared_ptr<Bucket> other_bucket_ = std::make_shared<Bucket>();
  Scheduler scheduler_{4};
  std::deque<Operation*> running_;
  Nanoseconds origin_ = now();
};

// The sizes in which callers that begin as two uneven groups come to be served.
inline std::vector<std::size_t> groups_of(std::size_t callers, std::size_t most_rows,
                                          Nanoseconds replay_time, bool are_returning = true) {
  Burst burst(most_rows);
  std::vector<std::size_t> sizes;
  const auto call = [&](std::size_t count) {
    for (std::size_t i = 1; i <= count + 20; ++i) {
      if (i <= count) burst.call_at(5 * i, kNormal, are_returning);
      if (const std::size_t rows = burst.rows_at(5 * i + 1)) sizes.push_back(rows);
    }
  };
  call(callers);
  for (int round = 0; round < 40; ++round) call(burst.end_after(replay_time));
  return {sizes.end() - 4, sizes.end()};
}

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

  using Sizes = std::vector<std::size_t>;
  context = "callers that return share a batch";
  CHECK(groups_of(8, 64, 5000) == Sizes(4, 8));
  CHECK(groups_of(32, 16, 5000) == Sizes(4, 16));

  context = "they form two groups if answering them takes longer than a replay";
  CHECK(groups_of(64, 64, 100) == Sizes(4, 32));

  context = "they give up on a batch that takes far longer than the last";
  Burst late;
  late.call_at(0);
  CHECK(late.rows_at(0) == 1 && late.end_after(5000) == 1);
  late.call_at(0, kNormal, true);
  CHECK(late.rows_at(0) == 1);
  late.call_at(100, kNormal, true);
  CHECK(late.rows_at(9000) == 0 && late.rows_at(10'000'000) == 1);

  context = "one that takes longer to return than a batch would wait goes its own way";
  Burst slow;
  slow.call_at(0);
  CHECK(slow.rows_at(0) == 1 && slow.end_after(5000) == 1);
  for (Nanoseconds time : {3000, 6000}) {
    slow.call_at(time, kNormal, true);
    CHECK(slow.rows_at(time + 30) == 1);
  }

  context = "after a burst, the next request waits for followers to its own bucket";
  Burst mixed;
  mixed.call_at(0), mixed.call_at(1);
  CHECK(mixed.rows_at(1) == 2 && mixed.end_after(100) == 2);
  mixed.call_at(0), mixed.call_at(1);
  CHECK(mixed.rows_at(2) == 0);
  mixed.call_to_other_bucket_at(3);
  CHECK(mixed.rows_at(4) == 2);

  context = "other callers wait for no running batch";
  const Sizes apart = groups_of(8, 64, 5000, false);
  CHECK(apart[0] + apart[1] == 8);
}

}  // namespace aiogpu::testing

// Exact cases, played on the scheduler alone: no threads and no device.
#pragma once

#include "check.hpp"
#include "core/graph_cache.hpp"
#include "core/scheduler.hpp"
#include "kernels.hpp"

namespace aiogpu::testing {

class Stage {
 public:
  Operation& submit(std::vector<Access> accesses, std::vector<Ref> needs = {}, bool held = false) {
    Submission submission;
    submission.work.commands.push_back(Prefetch{});
    submission.work.accesses = std::move(accesses);
    submission.client = this;
    submission.needs = std::move(needs);
    submission.held = held;
    return *scheduler.submit(submission).operation;
  }
  Operation& hold(std::vector<Access> accesses) { return submit(std::move(accesses), {}, true); }
  void resume(Operation& held, Verdict verdict) { scheduler.resume(held.ref(), verdict, 0, {}); }

  // Returns how many operations ran.
  std::size_t run() {
    std::size_t count = 0;
    for (; Operation* operation = scheduler.next(); ++count) {
      scheduler.issued(*operation, Issued::kDone);
    }
    return count;
  }

  void reap() {
    for (const Notification& notice : std::exchange(scheduler.notifications, {})) {
      scheduler.reap(*notice.operation);
    }
  }

  Scheduler scheduler{4};
};

inline constexpr Access kReadAll{0, 1 << 20, Mode::kRead};
inline constexpr Access kWriteAll{0, 1 << 20, Mode::kOverwrite};
inline constexpr Access kUpdateAll{0, 1 << 20, Mode::kUpdate};
inline constexpr Access kAddToAll{0, 1 << 20, Mode::kAtomic};

inline void failure_passes_work_that_never_ran() {
  for (const bool dropped_itself : {true, false}) {
    Stage stage;
    Operation& writer = stage.hold({kWriteAll});
    Operation& need = stage.hold({});
    Operation& between = stage.submit({kWriteAll}, {need.ref()});
    Operation& reader = stage.submit({kReadAll});
    stage.scheduler.cancel(dropped_itself ? between.ref() : need.ref());
    stage.resume(writer, Verdict::kFail);
    CHECK(reader.failure.cause == Cause::kDependencyFailed);
  }
}

inline void failure_reaches_exactly_its_readers() {
  Stage stage;
  std::vector<Operation*> writers, readers;
  for (Address i = 0; i < 100; ++i) writers.push_back(&stage.hold({{i, i + 1, Mode::kOverwrite}}));
  for (int i = 0; i < 3; ++i) readers.push_back(&stage.submit({kReadAll}));
  Operation& bystander = stage.submit({{7, 8, Mode::kRead}});
  for (Operation* writer : writers) {
    stage.resume(*writer, writer == writers[3] ? Verdict::kFail : Verdict::kProceed);
  }
  stage.run();
  readers.push_back(&stage.submit({kReadAll}));  // before the client has seen the failure
  for (Operation* reader : readers) CHECK(reader->failure.cause == Cause::kDependencyFailed);
  CHECK(bystander.state == State::kFinished);
  stage.reap();
  stage.submit({kReadAll});
  CHECK(stage.run() == 1);
  stage.reap();
  CHECK(stage.scheduler.size() == 0);
}

inline void failure_reaches_every_atomic_update() {
  Stage stage;
  Operation& writer = stage.hold({kWriteAll});
  stage.submit({kReadAll});
  stage.submit({kAddToAll});
  Operation& second = stage.submit({kAddToAll});
  stage.resume(writer, Verdict::kFail);
  CHECK(second.failure.cause == Cause::kDependencyFailed);
}

inline void running_work_is_not_failed_in_hindsight() {
  Stage stage;
  stage.resume(stage.hold({kWriteAll}), Verdict::kFail);
  Operation& between = stage.hold({kWriteAll});
  Operation& reader = stage.submit({kReadAll});
  stage.scheduler.cancel(between.ref());
  CHECK(stage.scheduler.next() == &reader);
  stage.scheduler.reorder();
  stage.scheduler.issued(reader, Issued::kDone);
  CHECK(reader.state == State::kFinished);
}

inline void a_halt_abandons_work_queued_behind_its_need() {
  Stage stage;
  Operation& need = stage.submit({});
  Operation& queued = stage.submit({}, {need.ref()});
  Operation& unstarted = stage.submit({}, {queued.ref()});
  for (Operation* operation : {&need, &queued}) {
    CHECK(stage.scheduler.next() == operation);
    operation->run.step = Step::kEnd;
    stage.scheduler.issued(*operation, Issued::kOnDevice);
  }
  CHECK(queued.lane == need.lane);
  stage.scheduler.halt({Cause::kFault});
  for (Operation* operation : {&need, &queued, &unstarted}) {
    CHECK(operation->state == State::kFailed && operation->failure.cause == Cause::kFault);
    CHECK(operation->abandoned == (operation != &unstarted));
  }
}

inline void failures_behind_stuck_work_do_not_pile_up() {
  Stage stage;
  stage.hold({kUpdateAll});
  for (int i = 0; i < 20'000; ++i) {
    stage.resume(stage.hold({kUpdateAll}), Verdict::kFail);
    stage.reap();
  }
  CHECK(stage.scheduler.size() < 5000);
}

inline void graph_shapes_tell_parallel_from_ordered() {
  Kernels kernels;
  Effect first, second;
  second.kernel = 1;
  Work ordered, parallel;
  parallel.batching = Batching::kParallel;
  kernels.add_launch(ordered, first);
  kernels.add_launch(parallel, second);
  CHECK(shape_of(ordered, 0, 1) != shape_of(parallel, 0, 1));
}

// Were any of these quadratic, it would take hours or run out of memory.
inline void crowds_are_linear(std::size_t count) {
  enum Ending { kRun, kCancel, kFail };
  const Access slice{0, 0, Mode::kOverwrite}, read_slice{0, 0, Mode::kRead};
  const std::pair<Access, Access> halves[] = {
      {kReadAll, kUpdateAll}, {kAddToAll, kReadAll}, {kReadAll, kAddToAll}, {slice, kReadAll},
      {slice, kUpdateAll},    {kReadAll, slice},     {kReadAll, read_slice}};
  for (const auto& [first, second] : halves) {
    for (const Ending ending : {kRun, kCancel, kFail}) {
      Stage stage;
      Operation& head = stage.hold({kWriteAll});
      std::vector<Ref> crowd;
      for (Address i = 0; i < count; ++i) {
        Access access = i < count / 2 ? first : second;
        if (access.end == 0) access = {i, i + 1, access.mode};
        crowd.push_back(stage.submit({access}, {head.ref()}).ref());
      }
      for (Ref ref : crowd) {
        if (ending == kCancel) stage.scheduler.cancel(ref);
      }
      stage.resume(head, ending == kFail ? Verdict::kFail : Verdict::kProceed);
      CHECK(stage.run() == (ending == kRun ? count + 1 : ending == kCancel ? 1 : 0));
      CHECK(stage.scheduler.notifications.size() == count + 1);
      stage.reap();
      CHECK(stage.scheduler.size() == 0);
    }
  }
}

// A failure must not cost a pass over everything just because something else was cancelled.
inline void cancels_among_failures_are_linear(std::size_t count) {
  Stage stage;
  stage.hold({kWriteAll});
  std::vector<Operation*> crowd;
  for (std::size_t i = 0; i < count; ++i) crowd.push_back(&stage.hold({kReadAll}));
  for (std::size_t i = 0; i + 1 < count; i += 2) {
    stage.scheduler.cancel(crowd[i]->ref());
    stage.resume(*crowd[i + 1], Verdict::kFail);
  }
  CHECK(stage.scheduler.notifications.size() == count);
}

inline void play_scenarios(std::size_t crowd) {
  failure_passes_work_that_never_ran();
  failure_reaches_exactly_its_readers();
  failure_reaches_every_atomic_update();
  running_work_is_not_failed_in_hindsight();
  a_halt_abandons_work_queued_behind_its_need();
  failures_behind_stuck_work_do_not_pile_up();
  graph_shapes_tell_parallel_from_ordered();
  crowds_are_linear(crowd);
  cancels_among_failures_are_linear(crowd);
}

}  // namespace aiogpu::testing

// Exact cases, played on the scheduler alone: no threads and no device.
#pragma once

#include "check.hpp"
#include "core/issuing/graph_cache.hpp"
#include "core/scheduling/scheduler.hpp"
#include "devices/devices.hpp"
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
    submission.tag = tag;
    return *scheduler.submit(submission).operation;
  }
  Operation& hold(std::vector<Access> accesses) { return submit(std::move(accesses), {}, true); }
  void resume(Operation& held, Verdict verdict) { scheduler.resume(held.ref(), verdict, 0, {}); }

  // Returns how many operations ran.
  std::size_t run() {
    std::size_t count = 0;
    for (catch_up(); Operation* operation = scheduler.next(); ++count) {
      scheduler.issued(*operation, Issued::kDone);
      catch_up();
    }
    return count;
  }

  // Returns how many slices it took.
  std::size_t catch_up() {
    std::size_t slices = 0;
    for (; scheduler.behind(); ++slices) scheduler.catch_up();
    return slices;
  }

  void reap() {
    for (const Notification& each : std::exchange(scheduler.notifications, {})) {
      scheduler.reap(*each.operation);
    }
  }

  Scheduler scheduler{4};
  const std::string* tag = nullptr;  // of what is submitted
};

inline constexpr Access kReadAll{0, 1 << 20, Mode::kRead};
inline constexpr Access kWriteAll{0, 1 << 20, Mode::kOverwrite};
inline constexpr Access kUpdateAll{0, 1 << 20, Mode::kUpdate};
inline constexpr Access kAddToAll{0, 1 << 20, Mode::kAtomic};

inline void failure_passes_work_that_never_ran() {
  for (const bool dropped_itself : {true, false}) {
    for (const bool cancel_first : {true, false}) {
      Stage stage;
      Operation& writer = stage.hold({kWriteAll});
      Operation& need = stage.hold({});
      Operation& between = stage.submit({kWriteAll}, {need.ref()});
      Operation& reader = stage.submit({kReadAll});
      const Ref cancelled = dropped_itself ? between.ref() : need.ref();
      if (cancel_first) stage.scheduler.cancel(cancelled);
      stage.resume(writer, Verdict::kFail);
      if (!cancel_first) {
        stage.reap();
        stage.scheduler.cancel(cancelled);
      }
      if (dropped_itself) stage.resume(need, Verdict::kProceed);
      stage.run();
      CHECK(reader.failure.cause == Cause::kDependencyFailed);
    }
  }
}

inline void an_overwrite_mends_just_what_it_writes() {
  Stage stage;
  Operation& writer = stage.hold({kWriteAll});
  stage.submit({{10, 20, Mode::kOverwrite}});
  Operation& inside = stage.submit({{10, 20, Mode::kRead}});
  Operation& across = stage.submit({{10, 21, Mode::kRead}});
  Operation& fills_its_input = stage.submit({{30, 40, Mode::kOverwrite}, {30, 40, Mode::kRead}});
  stage.resume(writer, Verdict::kFail);
  stage.run();
  CHECK(inside.sound() && fills_its_input.sound());
  CHECK(across.failure.cause == Cause::kDependencyFailed);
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

inline void a_serial_scheduler_runs_one_at_a_time() {
  Stage stage{Scheduler(4, true)};
  Operation& first = stage.submit({kWriteAll});
  stage.submit({kWriteAll});
  stage.submit({});
  CHECK(stage.scheduler.next() == &first);
  stage.scheduler.issued(first, Issued::kGranted);
  CHECK(!stage.scheduler.can_issue() && !stage.scheduler.next());
  stage.resume(first, Verdict::kProceed);
  CHECK(stage.scheduler.can_issue() && stage.scheduler.next() == &first);
  first.run.step = Step::kEnd;
  stage.scheduler.issued(first, Issued::kOnDevice);
  CHECK(!stage.scheduler.can_issue() && !stage.scheduler.next());
  stage.scheduler.completed(first, now());
  CHECK(stage.run() == 2);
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
  parallel.issue_mode = IssueMode::kParallel;
  kernels.add_launch(ordered, first);
  kernels.add_launch(parallel, second);
  const auto shape = [](const Work& work) {
    return shape_of(work.commands, work.issue_mode,
                    [](const Command& each) { return std::get<Launch>(each).kernel; });
  };
  CHECK(shape(ordered) != shape(parallel));
}

inline void graphs_are_made_only_when_allowed_and_go_before_their_code() {
  Resources resources(open_cpu_device(false));
  Kernels kernels;
  Effect effect;
  Work work;
  work.issue_mode = IssueMode::kWhole;
  kernels.add_launch(work, effect);
  const auto cache = resources.new_graph_cache();
  const Launch& launch = *work.lone_launch();
  const KernelCall call{launch.kernel, &launch.geometry, work.parameters.data()};
  const auto has_graph = [&](bool may_build) {
    CachedGraph* entry = cache->acquire({call}, work.issue_mode, nullptr, may_build);
    if (entry) cache->release(*entry);
    return entry != nullptr;
  };
  CHECK(!has_graph(false) && has_graph(true) && has_graph(false));
  resources.forget_kernels();
  CHECK(!has_graph(false));
}

inline void no_graph_is_made_beside_long_work() {
  for (const Nanoseconds expected : {kMillisecond, kUnknownDuration}) {
    Stage stage;
    Operation& other = stage.submit({});
    CHECK(stage.scheduler.next() == &other);
    other.run.step = Step::kEnd;
    other.run.expected = expected;
    stage.scheduler.issued(other, Issued::kOnDevice);
    other.lane->head_since += 1000 * kMillisecond;  // however slow this host is
    Submission batch;
    batch.work.commands = {Prefetch{}, Prefetch{}};
    stage.scheduler.submit(batch);
    CHECK(stage.scheduler.next()->run.may_build_graph == (expected == kMillisecond));
  }
}

inline void with_tags_a_chain_of_long_work_waits_on_the_host() {
  const std::string name = "tenant";
  for (const bool tagged : {false, true}) {
    for (const Nanoseconds expected : {kLongWork / 2, 2 * kLongWork}) {
      Stage stage;
      stage.tag = tagged ? &name : nullptr;
      Operation& first = stage.submit({kUpdateAll});
      stage.submit({kUpdateAll});
      CHECK(stage.scheduler.next() == &first);
      first.run.step = Step::kEnd;
      first.run.expected = expected;
      stage.scheduler.issued(first, Issued::kOnDevice);
      CHECK((stage.scheduler.next() == nullptr) == (tagged && expected > kLongWork));
    }
  }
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
  stage.catch_up();
  CHECK(stage.scheduler.notifications.size() == count);
}

inline void play_scenarios(std::size_t crowd) {
  failure_passes_work_that_never_ran();
  failure_reaches_exactly_its_readers();
  failure_reaches_every_atomic_update();
  an_overwrite_mends_just_what_it_writes();
  a_halt_abandons_work_queued_behind_its_need();
  a_serial_scheduler_runs_one_at_a_time();
  failures_behind_stuck_work_do_not_pile_up();
  graph_shapes_tell_parallel_from_ordered();
  graphs_are_made_only_when_allowed_and_go_before_their_code();
  no_graph_is_made_beside_long_work();
  with_tags_a_chain_of_long_work_waits_on_the_host();
  crowds_are_linear(crowd);
  cancels_among_failures_are_linear(crowd);
}

}  // namespace aiogpu::testing

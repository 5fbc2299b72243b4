// The scheduler as the pump's threads see it: what runs next, where, and what follows its end.
#include <algorithm>

#include "scheduler.hpp"

namespace aiogpu {
namespace {

// Work queued behind a long kernel blocks one of the GPU's eight hardware queues for every stream
// that shares it. Past this many deep lanes, the next link of a chain waits on the host instead.
constexpr int kMaxBlockedQueues = 4;
// Bounds the staging memory at this many blocks a lane.
constexpr std::size_t kMaxStagingDepth = 4;
// A flag saves the pump's time at the device's expense, so it is for when the pump is behind.
constexpr std::size_t kBacklogForFlags = 4;
// The most that making a graph may make other launches wait.
constexpr Nanoseconds kQuiet = 10 * kMillisecond;

Operation* pop(std::deque<Ref>& queue) {
  const Ref ref = queue.front();
  queue.pop_front();
  Operation* operation = ref.get();
  return operation && !operation->settled() && !operation->claimed ? operation : nullptr;
}

bool has_next_step(const Operation& operation) { return operation.enqueued && !operation.held; }

}  // namespace

bool Scheduler::can_issue() {
  if (halted_) return false;
  if (behind() || fences_.any_due()) return true;
  if (running_alone_) return has_next_step(*running_alone_);
  return !placed_.empty() || !stackable_.empty() || (pool_is_open() && ready_.size() > 0) ||
         (lanes_.available(true) && (ready_.front(kHigh) || leases_.front(kHigh)));
}

Operation* Scheduler::next() {
  Operation* operation = halted_ ? nullptr : pick();
  for (; pauses_ > 0 && operation && operation->lane; operation = pick()) {
    if (operation->priority == kHigh) break;
    operation->enqueued = false;
    operation->claimed = true;
    parked_.push_back(operation->ref());
  }
  if (operation) {
    operation->enqueued = false;
    operation->claimed = true;
    // A fence that was added with its grant has failed.
    if (operation->failure) operation->run.failure = operation->failure;
    if (operation->work.kind == WorkKind::kBatch && operation->run.step == Step::kStart) {
      former_.fill(*operation);
    }
    const bool has_several = operation->work.commands.size() > 1 || operation->run.is_bundled;
    operation->run.may_build_graph = has_several && device_is_quiet(operation->run.is_bundled);
  }
  return operation;
}

void Scheduler::unpause() {
  if (--pauses_ > 0 || halted_) return;
  for (Ref ref : std::exchange(parked_, {})) {
    ref.operation->claimed = false;
    ref.operation->enqueued = true;
    placed_.push_back(ref);
  }
}

bool Scheduler::has_paused() {
  // Calls begin on the client's threads whatever we do, so later work is not waited for.
  const auto is_busy = [this](const Lane& lane) {
    const Operation* head = lane.in_flight.empty() ? nullptr : lane.in_flight.front();
    return head && head->priority != kHigh && head->started_at <= paused_at_;
  };
  return halted_ || std::none_of(lanes().begin(), lanes().end(), is_busy);
}

// Making a graph now and then waits for every running kernel, and holds up all launches meanwhile.
// A bundle's launches must not wait for a slow kernel, so there a quick past is not enough.
bool Scheduler::device_is_quiet(bool for_bundle) {
  const Nanoseconds time = now();
  const auto unknown = [for_bundle](const Operation* each) {
    return for_bundle ? !may_be_bundled(*each) : each->work.borrows_stream();
  };
  return std::all_of(lanes().begin(), lanes().end(), [&](const Lane& lane) {
    if (lane.in_flight.empty()) return true;
    const Nanoseconds expected = lane.expected();
    return expected < kQuiet && time - lane.head_since < 2 * expected + kLongWork &&
           std::none_of(lane.in_flight.begin(), lane.in_flight.end(), unknown);
  });
}

Operation* Scheduler::pick() {
  if (fences_.any_due()) return &fences_.take_due();
  if (running_alone_) return has_next_step(*running_alone_) ? running_alone_ : nullptr;

  const auto start_afresh = [this](Operation& operation, bool reserved, Priority priority) {
    Lane& lane = lanes_.take(reserved);
    lane.priority = priority;
    lane.leased = operation.work.kind == WorkKind::kLease;
    operation.run.drained = true;
    operation.run.wants_flag = priority != kHigh && keeping_up && ready_.size() >= kBacklogForFlags;
    return start(operation, lane);
  };
  if (Operation* operation = pick_for_reserved_lane()) return start_afresh(*operation, true, kHigh);
  while (!placed_.empty()) {
    if (Operation* operation = pop(placed_)) {
      return operation->lane ? operation : start(*operation, *operation->leased_lane);
    }
  }
  while (!stackable_.empty()) {
    Operation* operation = pop(stackable_);
    if (Lane* lane = operation ? lane_behind_predecessors(*operation) : nullptr) {
      return start(*operation, *lane);
    }
  }
  if (!pool_is_open()) return nullptr;
  const auto [operation, overdue] = ready_.take();
  if (!operation) return nullptr;
  // On a low stream, work that has waited this long would go on starving on the device.
  const Priority priority = overdue ? kNormal : operation->priority;
  start_afresh(*operation, false, priority);
  if (makes_bundles && keeping_up && !overdue) extend_to_bundle(*operation);
  return operation;
}

// With the operations whose turn it is anyway, so priorities and tags are served as without.
void Scheduler::extend_to_bundle(Operation& first) {
  std::size_t most = kLargestBundle;
  while (most > ready_.size() + 1) most /= 2;
  if (most < kSmallestBundle || !may_be_bundled(first)) return;
  for (Operation* last = &first; --most > 0; last = last->run.next_in_bundle) {
    Operation* next = ready_.next().operation;
    if (!next || next->priority != first.priority || !may_be_bundled(*next)) return;
    ready_.take();
    next->enqueued = false;
    next->claimed = next->run.is_bundled = first.run.is_bundled = true;
    last->run.next_in_bundle = start(*next, *first.lane);
  }
}

Operation* Scheduler::pick_for_reserved_lane() {
  if (!lanes_.available(true)) return nullptr;
  const Operation *other = ready_.front(kHigh), *lease = leases_.front(kHigh);
  return (lease && (!other || lease->id < other->id) ? leases_ : ready_).pop(kHigh);
}

Lane* Scheduler::lane_behind_predecessors(Operation& operation) {
  const Work& work = operation.work;
  if (operation.lane || operation.held || operation.enqueued || operation.unissued > 0 ||
      work.needs_grant() || work.kind == WorkKind::kRequest || !work.fits_staging() ||
      !dependencies_.predecessors_known()) {
    return nullptr;
  }
  auto& earlier = operation.predecessors;
  const auto gone = [](Ref ref) { return !ref.get() || ref.operation->retired; };
  earlier.erase(std::remove_if(earlier.begin(), earlier.end(), gone), earlier.end());
  Lane* lane = earlier.empty() ? nullptr : earlier.front().operation->lane;
  if (!lane || lane->in_flight.empty()) return nullptr;

  const Operation* tail = lane->in_flight.back();
  if (tail->run.flag) return nullptr;  // it has no event, so its stream must speak for it alone
  bool follows_tail = false;
  for (Ref ref : earlier) {
    if (ref.operation->lane != lane) return nullptr;
    follows_tail |= ref.operation == tail;
  }
  if (!follows_tail ||
      lane->in_flight.size() >= (work.needs_staging() ? kMaxStagingDepth : kMaxDepth)) {
    return nullptr;
  }
  if (operation.leased_lane) return operation.leased_lane == lane ? lane : nullptr;
  if (lane->holds > 0) return nullptr;
  if (work.kind == WorkKind::kSignal)
    return lane;  // it puts nothing there that could be in anyone's way
  return may_queue_behind(*lane, operation) ? lane : nullptr;
}

// Whether the next link of a chain can go on its lane now without being in others' way.
bool Scheduler::may_queue_behind(const Lane& lane, const Operation& operation) {
  const Operation& tail = *lane.in_flight.back();
  if (tail.priority != operation.priority) return false;
  if (lane.reserved && leases_.front(kHigh)) return false;
  if (has_tags_ && large_.waiting.size() > 0 && large_.part_of_device(operation) > 0) return false;
  const bool pool_is_full = !lane.reserved && !lanes_.available(false);
  // A chain must not keep its lane for ever while others wait for one.
  if (pool_is_full && ready_.has_rival(operation)) return false;
  // Another tag's work, should it come, could not pass a long chain on the device, and even an idle
  // lane may share its hardware queue. Batches are never more than two deep.
  const bool is_shallow = operation.work.kind == WorkKind::kBatch && !pool_is_full;
  if (has_tags_ && lane.expected() > kLongWork && !is_shallow) return false;
  if (tail.run.expected <= kLongWork || lane.in_flight.size() > 1) return true;
  const auto deep = [](const Lane& other) { return other.in_flight.size() > 1; };
  return std::count_if(lanes().begin(), lanes().end(), deep) < kMaxBlockedQueues;
}

Operation* Scheduler::start(Operation& operation, Lane& lane) {
  if (serial_ && operation.work.kind != WorkKind::kLease) running_alone_ = &operation;
  ++lane.holds;
  ++lane.operations;
  operation.lane = &lane;
  operation.run.lane_index = lane.index;
  operation.run.stream_priority = lane.priority;
  operation.state = State::kRunning;
  operation.started_at = now();
  Operation* group = operation.group.get();
  if (group && group->state == State::kQueued) {
    group->state = State::kRunning;
    group->started_at = operation.started_at;
    group->run.lane_index = lane.index;  // a trace shows a batch where its first launch ran
  }
  return &operation;
}

void Scheduler::issued(Operation& operation, Issued outcome) {
  if (halted_) return;
  needs_polling |= outcome == Issued::kOnDevice;
  if (outcome == Issued::kDone) {
    for (Operation *each = &operation, *next; each; each = next) {
      next = each->run.next_in_bundle;
      if (each->lane) --each->lane->holds;
      conclude(*each, now());
    }
  } else if (outcome == Issued::kGranted) {
    operation.claimed = false;
    operation.held = true;
    notifications.push_back({Notification::kGranted, &operation});
  } else if (outcome == Issued::kContinue) {
    operation.claimed = false;
    dependencies_.review(operation);
  } else if (operation.fence) {
    operation.started_at = now();
    fences_.watch(operation);
  } else {
    for (Operation* each = &operation; each; each = each->run.next_in_bundle) follow_on_lane(*each);
  }
  absorb();
}

void Scheduler::follow_on_lane(Operation& operation) {
  Lane& lane = *operation.lane;
  if (lane.in_flight.empty()) lane.head_since = now();
  lane.in_flight.push_back(&operation);
  if (operation.run.step != Step::kEnd) return;
  --lane.holds;
  const bool sound = !operation.run.failure && !operation.run.cut_short;
  // Nothing but calls may be queued on their stream.
  const bool host_has_part =
      operation.work.interruptible() || (operation.work.is_call() && operation.work.host_arguments);
  if (sound && !host_has_part && !lane.for_calls) dependencies_.open(operation);
  if (operation.open && operation.work.kind == WorkKind::kBatch) former_.issued(operation);
}

void Scheduler::list_queries(std::vector<Query>& queries) {
  queries.clear();
  if (halted_) return;
  for (Operation* fence : fences_.watched()) {
    queries.push_back({fence, nullptr, fence->started_at});
  }
  for (Lane& lane : lanes()) {
    for (Operation* each : lane.in_flight) queries.push_back({each, &lane, lane.head_since});
  }
}

void Scheduler::completed(Operation& operation, Nanoseconds time) {
  if (Lane* lane = operation.lane) {
    lane->in_flight.pop_front();
    lane->head_since = time;
    // A chain that was held back by the lane's depth can move up.
    if (!lane->in_flight.empty() && !lane->in_flight.back()->successors.empty()) {
      if (Operation* after = lane->in_flight.back()->successors.front().to.get()) {
        dependencies_.review(*after);
      }
    }
  }
  if (operation.run.step == Step::kEnd) {
    conclude(operation, time);
  } else {
    operation.claimed = false;
    operation.run.drained = true;
    dependencies_.review(operation);
  }
  absorb();
}

void Scheduler::conclude(Operation& operation, Nanoseconds time) {
  if (running_alone_ == &operation) running_alone_ = nullptr;
  if (operation.fence) fences_.passed(operation);
  if (operation.work.kind == WorkKind::kLease) operation.lane->leased = false;
  if (operation.lane) lanes_.give_if_idle(*operation.lane, time);
  call_grants_left_ += std::exchange(operation.has_call_grant, false);
  operation.work.batch.batch ? former_.ended(operation) : dependencies_.conclude(operation);
}

void Scheduler::report_overdue(Operation& operation) {
  if (halted_ || operation.reported_overdue) return;
  operation.reported_overdue = true;
  Operation* reported = operation.group.get() ? operation.group.operation : &operation;
  if (const Batch* batch = operation.work.batch.batch) {
    if (batch->parts.empty()) return;
    reported = batch->parts.front().request;
  }
  notifications.push_back({Notification::kOverdue, reported});
}

}  // namespace aiogpu

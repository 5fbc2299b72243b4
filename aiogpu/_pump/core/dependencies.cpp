#include "dependencies.hpp"

#include "prefetch.hpp"

namespace aiogpu {
namespace {

std::atomic<std::uint64_t> next_id{1};

template <class T>
void reset(std::vector<T>& items) {
  if (items.capacity() > 16) items = std::vector<T>();
  items.clear();
}

}  // namespace

Operation& Dependencies::create(Operation* position) {
  if (unused_.empty()) unused_.push_back(&storage_.emplace_back());
  Operation& operation = *unused_.back();
  unused_.pop_back();
  if (!unused_.empty()) prefetch_to_write(unused_.back(), sizeof(Operation));
  operation.id = next_id.fetch_add(1, std::memory_order_relaxed);
  operation.newer = position;
  operation.older = position ? position->older : newest_;
  (operation.older ? operation.older->newer : oldest_) = &operation;
  (position ? position->older : newest_) = &operation;
  ++size_;
  return operation;
}

void Dependencies::connect(Operation& operation) {
  connecting_ = &operation;
  earlier_.clear();
  for (Ref ref : operation.needs) earlier_.push_back({ref, Link::kNeeds});
  for (const Access& access : operation.work.accesses) {
    hazards_.record(operation.ref(), access, earlier_);
  }
  if (operation.retired) return;
  for (const Edge& edge : earlier_) {
    if (Operation* before = edge.to.get()) link(*before, operation, edge.link);
  }
  review(operation);
}

Ref Dependencies::join(const std::vector<Edge>& edges) {
  Operation& junction = create(connecting_);
  junction.junction = true;
  for (const Edge& edge : edges) {
    if (Operation* before = edge.to.get()) link(*before, junction, edge.link);
  }
  review(junction);
  return junction.ref();
}

void Dependencies::link(Operation& before, Operation& after, Link link) {
  if (&before == &after) return;
  if (before.settled()) pass_on(before, after, link);
  if (before.retired) return;
  if (!before.successors.empty() && before.successors.back().to.id == after.id) {
    before.successors.back().link = std::max(before.successors.back().link, link);
    return;
  }
  before.successors.push_back({after.ref(), link});
  after.predecessors.push_back(before.ref());
  ++after.waiting;
  if (!before.open) ++after.unissued;
}

void Dependencies::spread(Operation& group) {
  Work& work = group.work;
  for (std::size_t i = 0; i < work.commands.size(); ++i) {
    const auto& launch = std::get<Launch>(work.commands[i]);
    const std::size_t end = i + 1 < work.commands.size()
                                ? std::get<Launch>(work.commands[i + 1]).first_access
                                : work.accesses.size();
    Operation& member = create(&group);
    member.work.label = launch.kernel->label;
    member.work.append(work, launch);
    member.work.accesses.insert(member.work.accesses.end(),
                                work.accesses.begin() + launch.first_access,
                                work.accesses.begin() + end);
    member.priority = group.priority;
    member.needs = group.needs;
    member.held = group.held;
    member.group = group.ref();
    group.members.push_back(member.ref());
    ++group.members_left;
  }
  work.accesses.clear();
  group.needs.clear();
}

void Dependencies::open(Operation& operation) {
  operation.open = true;
  for (const Edge& edge : operation.successors) {
    Operation* after = edge.to.get();
    if (after && --after->unissued == 0) review(*after);
  }
}

void Dependencies::fail(Operation& operation, Failure failure) {
  operation.failure = failure;
  settle(operation, State::kFailed);
}

void Dependencies::settle(Operation& operation, State state) {
  operation.state = state;
  operation.settled_at = now();
  if (state != State::kFinished || operation.incomplete) {
    for (const Edge& edge : operation.successors) {
      Operation* after = edge.to.get();
      if (!after) continue;
      pass_on(operation, *after, edge.link);
      // An operation in between that never ran hides who really reads this one's output.
      failure_hidden_ |= operation.spoils_readers() && after->settled() && !after->spoils_readers();
    }
  }
  if (Operation* group = operation.group.get()) {
    report_to_group(operation, *group);
  } else if (operation.client) {
    settled.push_back(&operation);
  } else if (!operation.junction || state != State::kFailed) {
    operation.reaped = true;
  }
  review(operation);
}

void Dependencies::pass_on(Operation& before, Operation& after, Link link) {
  if (after.settled() || after.failure) return;
  if (after.lane && link != Link::kNeeds) return;  // found by a rebuild, too late to stop it
  const bool failed =
      before.state == State::kFailed && before.failure.cause != Cause::kDependencyDropped;
  const bool spoiled = before.state != State::kFinished || before.incomplete;
  if (link == Link::kNeeds ? spoiled : link == Link::kReadsOutput && before.spoils_readers()) {
    const Cause cause = failed ? Cause::kDependencyFailed : Cause::kDependencyDropped;
    const Label* culprit = before.junction ? before.failure.culprit : before.work.label;
    after.failure = {cause, before.failure.status, culprit};
    if (after.junction) before.members.push_back(after.ref());
    to_fail_.push_back(after.ref());
  }
}

void Dependencies::report_to_group(const Operation& member, Operation& group) {
  if (member.state == State::kDropped) group.run.cut_short = true;
  if (member.incomplete) group.incomplete = true;
  if (!group.run.failure) group.run.failure = member.failure;
  if (--group.members_left == 0) review(group);
}

void Dependencies::propagate() {
  // Failures first, so that nothing starts on the output of an operation that merely retired.
  std::size_t failed = 0, reviewed = 0;
  while (failed < to_fail_.size() || reviewed < to_review_.size()) {
    if (failed < to_fail_.size()) {
      Operation* operation = to_fail_[failed++].get();
      // One that has a stream is failed by the scheduler, once the stream is given back.
      if (operation && !operation->settled() && !operation->lane) {
        settle(*operation, State::kFailed);
      }
    } else if (failure_hidden_ && !frozen_) {
      rebuild();
    } else if (Operation* operation = to_review_[reviewed++].get()) {
      examine(*operation);
    }
  }
  to_fail_.clear();
  to_review_.clear();
}

void Dependencies::examine(Operation& operation) {
  if (operation.settled()) {
    if (operation.waiting == 0 && !operation.retired) retire(operation);
    return;
  }
  if (operation.held || operation.claimed || operation.enqueued || operation.fence) return;
  if (operation.work.needs_stream()) {
    if (operation.unissued == 0 && operation.waiting <= kMaxDepth) {
      runnable.push_back(operation.ref());
    }
  } else if (operation.waiting == 0 && operation.members_left == 0) {
    operation.failure = operation.run.failure;
    settle(operation, operation.failure         ? State::kFailed
                      : operation.run.cut_short ? State::kDropped
                                                : State::kFinished);
  }
}

void Dependencies::retire(Operation& operation) {
  operation.retired = true;
  for (const Edge& edge : operation.successors) {
    Operation* after = edge.to.get();
    if (!after) continue;
    --after->waiting;
    if (!operation.open) --after->unissued;
    if (after->unissued == 0) review(*after);
  }
  operation.successors.clear();
  if (operation.reaped) recycle(operation);
}

void Dependencies::reap(Operation& operation) {
  for (Ref ref : operation.members) {
    if (Operation* member = ref.get()) reap(*member);
  }
  operation.reaped = true;
  if (operation.retired) recycle(operation);
}

void Dependencies::recycle(Operation& operation) {
  if (frozen_) return;
  (operation.older ? operation.older->newer : oldest_) = operation.newer;
  (operation.newer ? operation.newer->older : newest_) = operation.older;
  --size_;
  static_cast<OperationFields&>(operation) = {};
  operation.work.clear();
  reset(operation.successors);
  reset(operation.predecessors);
  reset(operation.needs);
  reset(operation.members);
  operation.cancelled.store(false, std::memory_order_relaxed);
  unused_.push_back(&operation);
}

void Dependencies::rebuild() {
  failure_hidden_ = false;
  hazards_.clear();
  for (Operation* operation = oldest_; operation; operation = operation->newer) {
    operation->successors.clear();
    operation->predecessors.clear();
    operation->waiting = operation->unissued = 0;
    // A batch that was amended since the last time.
    if (operation->work.batching == Batching::kSpread && operation->members.empty() &&
        !operation->settled()) {
      spread(*operation);
    }
  }
  for (Operation *operation = oldest_, *next; operation; operation = next) {
    next = operation->newer;
    if (!operation->settled() || operation->spoils_readers()) {
      connect(*operation);
    } else if (!operation->retired) {
      retire(*operation);
    }
  }
}

}  // namespace aiogpu

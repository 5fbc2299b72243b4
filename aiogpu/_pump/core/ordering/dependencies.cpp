// Edges, and what follows an operation's end.
#include "dependencies.hpp"

namespace aiogpu {
namespace {

// Further successors wait behind a chain of junctions, so that no operation's end takes long.
constexpr std::size_t kMaxSuccessors = 256;

}  // namespace

void Dependencies::require(Operation& operation, Ref need) {
  if (!need.get()) return;
  operation.needs.push_back(need);
  link(*need.operation, operation, Link::kNeeds);
}

void Dependencies::link(Operation& before, Operation& after, Link link) {
  if (&before == &after) return;
  if (link == Link::kNeeds && before.settled()) pass_on_failure(before, after);
  if (before.retired) return;
  const auto& edges = before.successors;
  const bool has_room = edges.size() < kMaxSuccessors || edges.back().to.id == after.id;
  add_edge(has_room ? before : relay_of(before), after, link);
}

void Dependencies::add_edge(Operation& before, Operation& after, Link link) {
  ++effort_;
  if (after.predecessors.empty() || after.predecessors.back().id != before.id) {
    after.predecessors.push_back(before.ref());
  }
  auto& edges = before.successors;
  if (!edges.empty() && edges.back().to.id == after.id) {
    edges.back() = {after.ref(), std::max(edges.back().link, link), generation_};
    return;
  }
  edges.push_back({after.ref(), link, generation_});
  ++after.waiting;
  if (!before.open) ++after.unissued;
}

void Dependencies::remove_edge(const Operation& before, Operation& after) {
  ++effort_;
  --after.waiting;
  if (!before.open) --after.unissued;
  if (after.unissued == 0) review(after);
}

Operation& Dependencies::new_junction() {
  Operation& junction = operations_.insert(oldest());
  junction.junction = junction.ordered = true;
  junction.generation = generation_;
  return junction;
}

// The junction that takes the next successor of an operation that has too many.
Operation& Dependencies::relay_of(Operation& before) {
  Operation* last = before.relay.get();
  if (!last || last->generation != generation_) last = &before;
  if (last->successors.size() < kMaxSuccessors) return *last;
  Operation& relay = new_junction();
  add_edge(*last, relay, Link::kNeeds);
  before.relay = relay.ref();
  return relay;
}

Ref Dependencies::join(const std::vector<Ref>& operations) {
  Operation& junction = new_junction();
  for (Ref ref : operations) link(*ref.operation, junction, Link::kOrder);
  if (junction.waiting == 0) review(junction);
  return junction.ref();
}

void Dependencies::open(Operation& operation) {
  operation.open = true;
  spoiled_.succeeded(operation);
  unwritten_.succeeded(operation);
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
  if (!operation.junction) {
    operation.settled_at = now();
    if (operation.sound() && !operation.open) spoiled_.succeeded(operation);
    spoiled_.settled(operation);
    if (const auto& slot = operation.work.request.slot; slot && !operation.sound())
      slot->lose(operation.id);
    // Only a cancel token stops a kernel halfway.
    if (state != State::kFinished || (operation.incomplete && !operation.work.tokens.empty())) {
      unwritten_.lost(operation);
    } else if (!operation.open) {
      unwritten_.succeeded(operation);
    }
  }
  if (!operation.sound()) {
    for (const Edge& edge : operation.successors) {
      if (edge.link == Link::kNeeds && edge.to.get())
        pass_on_failure(operation, *edge.to.operation);
    }
  }
  Operation* group = operation.group.get();
  if (group) report_to_group(operation, *group);
  if (operation.client) {
    settled.push_back(&operation);
  } else if (!group || group->reaped || !operation.spoiled_output) {
    reap(operation);  // whereas a member's failure is reported with its batch
  }
  review(operation);
}

void Dependencies::conclude(Operation& operation) {
  operation.abandoned = operation.run.untracked;
  operation.incomplete = operation.cancelled && operation.work.interruptible();
  if (operation.failure || operation.run.failure) {
    fail(operation, operation.failure ? operation.failure : operation.run.failure);
  } else {
    settle(operation, operation.run.cut_short ? State::kDropped : State::kFinished);
  }
}

void Dependencies::pass_on_failure(const Operation& before, Operation& after) {
  if (before.sound() || after.settled() || after.failure) return;
  const bool failed = before.failure && before.failure.cause != Cause::kDependencyDropped;
  after.failure = {failed ? Cause::kDependencyFailed : Cause::kDependencyDropped,
                   before.failure.status,
                   before.junction ? before.failure.culprit : before.work.label};
  review(after);
}

void Dependencies::report_to_group(const Operation& member, Operation& group) {
  if (member.state == State::kDropped) group.run.cut_short = true;
  if (member.incomplete) group.incomplete = true;
  if (!group.run.failure) group.run.failure = member.failure;
  if (--group.members_left == 0) review(group);
}

Failure Dependencies::check_inputs(const Operation& operation) {
  const SlotUse* slot = operation.work.request.slot.get();
  if (slot && slot->first_lost < operation.id) return {Cause::kStepLost};
  const Failure spoiled = spoiled_.check(operation);
  return spoiled ? spoiled : unwritten_.check(operation);
}

void Dependencies::examine(Operation& operation) {
  if (operation.settled()) {
    if (operation.ordered && operation.waiting == 0 && !operation.retired) retire(operation);
    return;
  }
  // One that has a stream is failed by the scheduler, once the stream is given back.
  // A placeholder must first learn what it writes, or it would spoil its inputs for other readers.
  const bool is_guess = operation.held && operation.failure.cause == Cause::kDependencyFailed;
  if (operation.failure && !operation.lane && !is_guess) return settle(operation, State::kFailed);
  if (!operation.ordered || operation.held || operation.claimed || operation.enqueued ||
      operation.fence) {
    return;
  }
  const bool needs_stream = operation.work.needs_stream();
  if (needs_stream ? operation.unissued > 0 || operation.waiting > kMaxDepth
                   : operation.waiting > 0 || operation.members_left > 0 || operation.spreading()) {
    return;
  }
  if (const Failure failure = operation.lane ? Failure{} : check_inputs(operation)) {
    fail(operation, failure);
  } else if (needs_stream) {
    runnable.push_back(operation.ref());
  } else if (operation.run.failure) {
    fail(operation, operation.run.failure);
  } else {
    settle(operation, operation.run.cut_short ? State::kDropped : State::kFinished);
  }
}

void Dependencies::retire(Operation& operation) {
  operation.retired = true;
  spoiled_.retired(operation);
  for (const Edge& edge : operation.successors) {
    if (Operation* after = edge.to.get()) remove_edge(operation, *after);
  }
  operation.successors.clear();
  if (operation.reaped) recycle(operation);
}

void Dependencies::reap(Operation& operation) {
  for (Ref ref : operation.members) {
    Operation* member = ref.get();
    if (member && member->settled() && !member->reaped) reap(*member);
  }
  operation.reaped = true;
  spoiled_.reported(operation);
  if (operation.retired) recycle(operation);
}

void Dependencies::recycle(Operation& operation) {
  if (frozen_) return;
  if (rebuilt_.next == &operation) rebuilt_.move_to(operation.newer);
  operations_.erase(operation);
}

}  // namespace aiogpu

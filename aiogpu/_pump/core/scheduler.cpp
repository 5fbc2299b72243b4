// The scheduler as the client sees it: taking work in, and ending it early.
#include "scheduler.hpp"

namespace aiogpu {

Ref Scheduler::submit(Submission& submission) {
  Operation& operation = dependencies_.create();
  const Ref ref = operation.ref();
  std::swap(operation.work, submission.work);
  operation.client = submission.client;
  operation.priority = submission.priority;
  operation.held = submission.held;
  operation.needs = submission.needs;
  operation.submitted_at = submission.submitted_at;
  if (const Operation* lease = submission.lease.get()) operation.leased_lane = lease->lane;

  if (halted_ || submission.failure) {
    operation.failure = halted_ ? halted_ : submission.failure;
    dependencies_.connect(operation);
    dependencies_.settle(operation, State::kFailed);
  } else {
    for (External external : submission.external) {
      operation.needs.push_back(fences_.fence_for(external, dependencies_).ref());
    }
    if (operation.work.batching == Batching::kSpread) dependencies_.spread(operation);
    for (Ref member : operation.members) dependencies_.connect(*member.operation);
    dependencies_.connect(operation);
  }
  absorb();
  return ref;
}

void Scheduler::amend(Ref ref, Work& work) {
  Operation* operation = ref.get();
  if (!operation || operation->state != State::kQueued || !operation->held) return;
  std::swap(operation->work, work);
}

void Scheduler::reorder() {
  if (halted_) return;
  stale_count_ = 0;
  dependencies_.rebuild();
  ready_.purge();
  absorb();
}

void Scheduler::resume(Ref ref, Verdict verdict, Address scratch,
                       const std::vector<External>& external) {
  Operation* operation = ref.get();
  if (!operation || operation->settled() || !operation->held) return;
  const Failure failure{verdict == Verdict::kFail ? Cause::kClient : Cause::kNone};
  if (operation->lane) {
    // It may have put work on its stream, so it ends through the device whatever the verdict.
    operation->run.scratch = scratch;
    operation->run.failure = failure;
    operation->run.cut_short = verdict == Verdict::kDrop;
  }
  const auto let_go = [&](Operation& each) {
    each.held = false;
    if (each.settled()) return;
    if (verdict == Verdict::kProceed) {
      add_fences(each, external);
    } else if (!each.lane) {
      failure ? dependencies_.fail(each, failure) : drop(each);
    }
    dependencies_.review(each);
  };
  for (Ref member : operation->members) let_go(*member.operation);
  let_go(*operation);
  absorb();
}

void Scheduler::add_fences(Operation& operation, const std::vector<External>& external) {
  for (External source : external) {
    Operation& fence = fences_.fence_for(source, dependencies_);
    operation.needs.push_back(fence.ref());
    dependencies_.link(fence, operation, Link::kNeeds);
  }
}

void Scheduler::cancel(Ref ref) {
  Operation* operation = ref.get();
  if (!operation || operation->settled()) return;
  for (Ref member : operation->members) drop(*member.operation);
  if (operation->members.empty() || operation->held) drop(*operation);
  absorb();
  rebuild_if_stale();
}

void Scheduler::reap(Operation& operation) {
  // A member that ended out of turn lingers even if its batch does not.
  const bool lingers = operation.state != State::kFinished;
  if (lingers) stale_count_ += 1 + operation.members.size();
  dependencies_.reap(operation);
  if (lingers) rebuild_if_stale();
}

// Operations that never ran leave entries behind while the work before them is stuck.
void Scheduler::rebuild_if_stale() {
  constexpr std::size_t kTolerated = 1024;
  if (stale_count_ > kTolerated + dependencies_.size() / 2) reorder();
}

void Scheduler::drop(Operation& operation) {
  if (operation.settled()) return;
  if (operation.lane) {
    needs_polling = true;
    return operation.interrupt();
  }
  ++stale_count_;
  dependencies_.settle(operation, State::kDropped);
}

void Scheduler::absorb() {
  dependencies_.propagate();
  for (Ref ref : dependencies_.runnable) {
    Operation* operation = ref.get();
    if (!operation || operation->settled() || operation->enqueued) continue;
    if (operation->waiting > 0) {
      stackable_.push_back(ref);
      continue;
    }
    operation->enqueued = true;
    if (operation->lane || operation->leased_lane) {
      placed_.push_back(ref);
    } else {
      ready_.push(*operation);
    }
  }
  dependencies_.runnable.clear();
  for (Operation* operation : dependencies_.settled) {
    notifications.push_back({Notification::kSettled, operation});
  }
  dependencies_.settled.clear();
}

void Scheduler::halt(Failure failure) {
  if (halted_) return;
  halted_ = failure;
  dependencies_.freeze();
  for (Operation* operation = dependencies_.oldest(); operation; operation = operation->newer) {
    if (operation->settled()) continue;
    operation->failure = failure;
    operation->interrupt();
    if (operation->lane) running_at_halt_.push_back(operation->work.label);
  }
  // Even one that a thread has in hand: that thread may be stuck in the driver.
  for (Operation* operation = dependencies_.oldest(); operation; operation = operation->newer) {
    if (operation->settled()) continue;
    operation->abandoned = operation->state == State::kRunning;
    dependencies_.settle(*operation, State::kFailed);
  }
  absorb();
}

}  // namespace aiogpu

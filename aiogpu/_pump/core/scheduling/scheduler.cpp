// The scheduler as the client sees it: taking work in, and ending it early.
#include "scheduler.hpp"

namespace aiogpu {
namespace {

// The effort of one slice of catching up, which takes about 0.2 ms.
constexpr std::size_t kSlice = 1024;
// While the pump catches up, other calls only do enough that they cannot outrun it.
constexpr std::size_t kShareOfSlice = 16;

bool follows_queued_work(const Operation& lease) {
  for (const Operation* each = lease.older; each && !each->junction; each = each->older) {
    if (each->state == State::kQueued && each->work.kind != WorkKind::kLease) return true;
  }
  return false;
}

}  // namespace

Ref Scheduler::submit(Submission& submission) {
  Operation& operation = dependencies_.add();
  const Ref ref = operation.ref();
  std::swap(operation.work, submission.work);
  operation.client = submission.client;
  operation.priority = submission.priority;
  operation.tag = submission.tag;
  operation.held = submission.held;
  operation.submitted_at = submission.submitted_at;
  if (const Operation* lease = submission.lease.get()) operation.leased_lane = lease->lane;
  has_tags_ |= submission.tag != nullptr;

  if (halted_) {
    dependencies_.fail(operation, halted_);
  } else if (submission.failure) {
    operation.failure = submission.failure;
    dependencies_.review(operation);
  } else {
    for (Ref need : submission.needs) dependencies_.require(operation, need);
    add_fences(operation, submission.external);
  }
  absorb();
  return ref;
}

void Scheduler::amend(Ref ref, Work& work) {
  Operation* operation = ref.get();
  if (!operation || operation->state != State::kQueued || !operation->held) return;
  dependencies_.amend(*operation, work);
}

void Scheduler::reorder() {
  dependencies_.rebuild();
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
  const auto release = [&](Operation& each) {
    each.held = false;
    if (each.settled()) return;
    if (verdict == Verdict::kProceed) {
      add_fences(each, external);
    } else if (!each.lane) {
      failure ? dependencies_.fail(each, failure) : drop(each);
    }
    dependencies_.review(each);
  };
  for (Ref member : operation->members) {
    if (member.get()) release(*member.operation);
  }
  release(*operation);
  absorb();
}

void Scheduler::add_fences(Operation& operation, const std::vector<External>& external) {
  for (External source : external) {
    dependencies_.require(operation, fences_.fence_for(source, dependencies_).ref());
  }
}

void Scheduler::cancel(Ref ref) {
  Operation* operation = ref.get();
  if (!operation || operation->settled()) return;
  for (Ref member : operation->members) {
    if (member.get()) drop(*member.operation);
  }
  if (operation->members.empty() || operation->held) {
    drop(*operation);
  } else if (operation->spreading()) {
    operation->run.cut_short = true;
    dependencies_.review(*operation);
  }
  absorb();
}

void Scheduler::drop(Operation& operation) {
  if (operation.settled()) return;
  if (operation.lane) {
    needs_polling = true;
    return operation.interrupt();
  }
  operation.failure = {};  // of a need, if the scheduler has not got round to it
  dependencies_.settle(operation, State::kDropped);
}

void Scheduler::catch_up(bool briefly) {
  was_behind_ = briefly;
  absorb();
}

void Scheduler::absorb() {
  dependencies_.catch_up(was_behind_ ? kShareOfSlice : kSlice);
  was_behind_ = behind();
  for (Ref ref : dependencies_.runnable) {
    Operation* operation = ref.get();
    if (operation && !operation->settled() && !operation->enqueued) enqueue(*operation);
  }
  dependencies_.runnable.clear();
  if (leases_.size() > 0) admit_leases();
  if (has_tags_ && large_.waiting.size() > 0) large_.admit_to(ready_);
  for (Operation* operation : dependencies_.settled) {
    notifications.push_back({Notification::kSettled, operation});
    call_grants_left_ += operation->has_call_grant;
    if (running_alone_ == operation) running_alone_ = nullptr;
  }
  dependencies_.settled.clear();
  if (halted_) return;
  if (calls_.size() > 0) grant_calls();
  if (!former_.has_news()) return;
  const bool awaited_burst = former_.awaits_burst();
  former_.open_batches();
  needs_polling |= former_.awaits_burst() && !awaited_burst;  // so that the lead comes round
  absorb();
}

void Scheduler::advance_batches(Nanoseconds known_until) {
  former_.advance_to(known_until);
  absorb();
}

void Scheduler::batch_unpacked(const BatchRef& ref) {
  if (halted_) return;
  former_.unpacked(ref);
  absorb();
}

void Scheduler::enqueue(Operation& operation) {
  if (operation.waiting > 0 && !operation.lane && !former_.may_follow(operation))
    return stackable_.push_back(operation.ref());
  operation.enqueued = true;
  if (operation.work.is_call()) return enqueue_call(operation);
  if (operation.work.kind == WorkKind::kRequest) return former_.add(operation);
  if (operation.lane || operation.leased_lane) return placed_.push_back(operation.ref());
  const bool large = has_tags_ && large_.part_of_device(operation) > 0;
  ReadyQueue& queue = large                                     ? large_.waiting
                      : operation.work.kind == WorkKind::kLease ? leases_
                                                                : ready_;
  queue.purge_beyond(dependencies_.unsettled());
  queue.push(operation);
}

// Lets as many leases join the other work in `ready_` as the pool could serve.
void Scheduler::admit_leases() {
  auto& admitted = admitted_leases_;
  const auto gone = [](Ref ref) { return !ref.get() || ref.operation->state != State::kQueued; };
  admitted.erase(std::remove_if(admitted.begin(), admitted.end(), gone), admitted.end());
  while (admitted.size() < lanes_.leasable()) {
    Operation* lease = leases_.next().operation;
    // The holder of the only lane would wait for ever for earlier work that has yet to use it.
    if (!lease || (lanes_.pool_has_one_lane() && follows_queued_work(*lease))) return;
    leases_.take();
    admitted.push_back(lease->ref());
    ready_.push(*lease);
  }
}

void Scheduler::halt(Failure failure) {
  if (halted_) return;
  halted_ = failure;
  dependencies_.freeze();
  for (Operation* operation = dependencies_.oldest(); operation; operation = operation->newer) {
    if (operation->settled()) continue;
    operation->failure = failure;
    operation->interrupt();
    if (operation->lane && operation->work.kind != WorkKind::kRequest) {
      running_at_halt_.push_back(operation->work.label);
    }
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

// Calls: operations whose commands a thread of the client's puts on the stream by itself.
//
// The scheduler grants a call once its predecessors have ended, but it stays queued until its
// thread is free and begins it. That thread also records its event, so that it follows no later
// call.
#include "core/batching/packing.hpp"
#include "pump.hpp"

namespace aiogpu {
namespace {

// Most calls return within this time, and then the lead need not be woken to poll for them.
constexpr Nanoseconds kCallLinger = 200 * kMicrosecond;

}  // namespace

void Scheduler::enqueue_call(Operation& call) {
  const bool limited = serial_ || (!call.work.batch.batch && !call.leased_lane);
  if (!limited) return grant_call(call);
  calls_.purge_beyond(dependencies_.unsettled());
  calls_.push(call);
}

// The limit keeps the call stream shallow, and the rest of the calls in a fair order.
void Scheduler::grant_calls() {
  while (call_grants_left_ > 0 && !running_alone_) {
    Operation* call = calls_.take().operation;
    if (!call) return;
    --call_grants_left_;
    call->has_call_grant = true;
    if (serial_) running_alone_ = call;
    grant_call(*call);
  }
}

void Scheduler::grant_call(Operation& call) {
  call.held = true;
  const auto& queue = call.work.batch.queue;
  if (!queue) return notifications.push_back({Notification::kGranted, &call});
  Operation* request = queue->requests.next().operation;
  request ? notifications.push_back({Notification::kBatchGranted, request}) : conclude(call, now());
}

Operation* Scheduler::start_call(Ref ref) {
  Operation* call = ref.get();
  if (halted_ || !call || call->state != State::kQueued) return nullptr;
  call->held = call->enqueued = false;
  call->claimed = true;
  start(*call, call->leased_lane ? *call->leased_lane : lanes_.take_for_call());
  if (call->work.batch.batch) former_.fill(*call);
  absorb();
  return call;
}

// A call needs nothing of the pump's threads before it begins, so this spares it a turn of the
// loop.
bool Pump::post_call() {
  Inbox::Entry& entry = *inbox_.draft();
  const void* record = entry.client;
  entry.submitted_at = now();
  const Visit visit(*this);
  inbox_.post();
  admit(true);
  // It must not overtake an earlier grant that is still on its way.
  auto& news = scheduler_.notifications;
  if (news.size() != 1 || outbox.has_messages() || news.front().kind != Notification::kGranted ||
      news.front().operation->client != record) {
    return false;
  }
  news.clear();
  lead_awake_until_ = std::max(lead_awake_until_, now() + kCallLinger);
  return true;
}

Operation* Pump::begin_call(const std::function<Ref()>& find) {
  Operation* call = with_scheduler([&](Scheduler& scheduler) {
    lead_awake_until_ = std::max(lead_awake_until_, now() + kCallLinger);
    scheduler.needs_polling = true;
    return scheduler.start_call(find());
  });
  if (!call) return nullptr;
  ++resources_->running_calls;
  return advance_call(*call) ? call : nullptr;
}

bool Pump::begin_call(const ClientRecord& record) {
  return begin_call([&] { return record.ref; });
}

Operation* Pump::begin_batch(const BatchQueue& queue) {
  return begin_call([&] {
    const auto is_granted = [](const Batch& each) {
      return each.stage == Batch::Stage::kQueued && each.operation.operation->held;
    };
    const auto found = std::find_if(queue.batches.begin(), queue.batches.end(), is_granted);
    return found == queue.batches.end() ? Ref{} : found->operation;
  });
}

Status Pump::upload_rows(const Operation& call, const BatchRows& rows) {
  Work copies;
  describe_inputs(rows, copies);
  pack_inputs(rows);
  return issuer_->issue_for_call(call, copies);
}

void Pump::end_call(Operation& call, bool failed) {
  if (failed) call.run.failure = {Cause::kClient};
  advance_call(call);
}

// Returns whether the client has the next move.
bool Pump::advance_call(Operation& call) {
  // Polling counts on a lane's operations being in the order of their events.
  std::unique_lock in_turn(call_lane_mutex_, std::defer_lock);
  if (call.lane->for_calls) in_turn.lock();
  Status fatal = kOk;
  const Issued outcome = issuer_->advance(call, fatal);
  if (outcome == Issued::kGranted) return true;
  const Visit visit(*this);
  if (fatal != kOk) halt({Cause::kFault, fatal});
  if (outcome == Issued::kDone) issuer_->release(call);
  scheduler_.issued(call, outcome);
  return false;
}

// PyTorch gives out memory that was freed during a call as soon as the default stream could use it.
// That stream follows the calls by itself, but ours must be told to.
void Pump::order_after_calls(Submission& submission) const {
  auto& all = submission.external;
  if (submission.work.follows_calls) all.push_back({kCallStream, false});
  // The call stream follows itself, and the default stream.
  const bool on_call_stream = submission.work.is_call() && !submission.lease.operation;
  const bool any_running = resources_ && resources_->running_calls > 0;
  const auto needless = [&](External each) {
    return each.handle == kCallStream ? on_call_stream || !any_running
                                      : on_call_stream && !each.handle;
  };
  all.erase(std::remove_if(all.begin(), all.end(), needless), all.end());
}

}  // namespace aiogpu

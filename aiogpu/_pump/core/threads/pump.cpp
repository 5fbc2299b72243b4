// The pump's dealings with its client: work in, messages out, starting and stopping.
#include "pump.hpp"

#include "core/memory_reserve.hpp"

namespace aiogpu {

void Pump::start(std::shared_ptr<StreamStock> streams) {
  streams_ = std::move(streams);
  with_scheduler([&](Scheduler&) { resources_ = streams_->resources; });
  issuer_.emplace(*streams_, options_.timed);
  const int copy_threads = std::clamp((options_.cores - 1) / 2, 1, 8);
  uploader_.emplace(*resources_, copy_threads);
  downloader_.emplace(*resources_, copy_threads);
  if (!threads_.spawn("aiogpu-pump", [self = shared_from_this()] { self->lead(); })) {
    throw std::runtime_error("the system refused to start the pump's thread");
  }
}

Inbox::Entry& Pump::draft() {
  MemoryReserve::require();
  if (!inbox_.draft()) flush();
  Inbox::Entry& entry = *inbox_.draft();
  entry.work.clear();
  entry.priority = kNormal;
  entry.held = false;
  entry.tag = nullptr;
  entry.lease = {};
  entry.failure = {};
  entry.needs.clear();
  entry.external.clear();
  entry.check = 0;
  return entry;
}

bool Pump::post() {
  Inbox::Entry& entry = *inbox_.draft();
  entry.submitted_at = now();
  const bool urgent = entry.priority == kHigh;
  const bool joins_batch = entry.work.kind == WorkKind::kRequest;
  inbox_.post();
  // Both this and the post are sequentially consistent, as is the lead's going to sleep.
  const bool unwatched = inbox_unwatched_;
  if (urgent) {
    flush();
  } else if (unwatched && !(joins_batch && gathering_requests_)) {
    keep_awake(0);
  }
  return unwatched;
}

void Pump::keep_awake(Nanoseconds duration) {
  Lock lock = lock_for_client();
  if (scheduler_.halted()) admit(true);
  lead_awake_until_ = std::max(lead_awake_until_, now() + duration);
  scheduler_.needs_polling = true;
  announce(lock);
}

Lock Pump::lock_for_client() {
  Lock lock(mutex_, std::try_to_lock);
  if (lock) return lock;
  ++clients_waiting_;
  acquire(lock);
  --clients_waiting_;
  return lock;
}

void Pump::admit(bool all) {
  for (std::size_t count = inbox_.size(); count > 0; --count) {
    Inbox::Entry& entry = inbox_.front();
    if (entry.check > last_check_ && !all) return;
    // While earlier work waits at a fence, going round it would break first come, first served.
    if (entry.check > last_idle_check_ || (entry.check && scheduler_.uses_external(nullptr))) {
      entry.external.push_back({nullptr, false});
    }
    order_after_calls(entry);
    auto* record = static_cast<ClientRecord*>(entry.client);
    record->ref = scheduler_.submit(entry);
    inbox_.pop(count);
  }
}

bool Pump::publish() {
  if (!scheduler_.to_unpack().empty()) start_unpacking();
  const bool halted = static_cast<bool>(scheduler_.halted());
  if (scheduler_.notifications.empty() && halted == halt_published_) return false;
  halt_published_ = halted;
  messages_.clear();
  for (const auto& [kind, operation] : scheduler_.notifications) {
    auto* record = static_cast<ClientRecord*>(operation->client);
    messages_.push_back(
        {kind, record, kind == Notification::kGranted ? operation->run.stream : nullptr});
    if (kind != Notification::kSettled) continue;
    record->outcome = Progress::of(*operation);
    record->failure = operation->failure;
    record->incomplete = operation->incomplete;
    record->abandoned = operation->abandoned;
    counters.add(operation->work, *record);
    trace.add(operation->work, *record);
  }
  const bool must_wake = outbox.post(messages_, halted);
  // After the post, so that the client does not wait for it. The records may be gone already.
  while (!scheduler_.notifications.empty()) {
    const auto [kind, operation] = scheduler_.notifications.front();
    scheduler_.notifications.pop_front();
    if (kind == Notification::kSettled && operation->sound()) {
      scheduler_.reap(*operation);
    }
  }
  return must_wake;
}

void Pump::publish_and_wake(Lock& lock) {
  if (!publish()) return;
  lock.unlock();
  outbox.wake();
  acquire(lock);
}

void Pump::announce(Lock& lock) {
  const bool loop_due = publish();
  const bool changed = scheduler_.can_issue() || scheduler_.needs_polling;
  const bool lead_due = changed && std::exchange(lead_asleep_, false);
  if (lead_due) inbox_unwatched_ = static_cast<bool>(scheduler_.halted());
  lock.unlock();
  if (changed) changes_.fetch_add(1, std::memory_order_release);
  if (lead_due) lead_wake_.notify_one();
  if (loop_due) outbox.wake();
}

void Pump::halt(Failure failure) {
  inbox_unwatched_ = true;
  admit(true);
  scheduler_.halt(failure);
  lead_wake_.notify_one();
}

bool Pump::check_health() {
  const Status status = resources_ ? resources_->device().health() : kOk;
  if (status == kOk || !resources_->device().is_fatal(status)) return true;
  const Visit visit(*this);
  halt({Cause::kFault, status});
  return false;
}

void Pump::stop() {
  const Visit visit(*this);
  halt({Cause::kClosed});
}

bool Pump::join(Nanoseconds timeout) {
  if (!resources_) return true;
  return threads_.join(timeout) && uploader_->join(timeout) && downloader_->join(timeout) &&
         resources_->device().shut_down(timeout);
}

}  // namespace aiogpu

// The pump's dealings with its client: work in, news out, starting and stopping.
#include "pump.hpp"

namespace aiogpu {

void Pump::start(std::shared_ptr<StreamStock> streams) {
  streams_ = std::move(streams);
  resources_ = streams_->resources;
  issuer_.emplace(*streams_, options_.timed);
  const auto copied = [this](Operation& operation, Status status) {
    const Visit visit(*this);
    if (status != kOk) operation.run.failure = {Cause::kRefused, status};
    if (resources_->device().is_fatal(status)) halt({Cause::kFault, status});
    scheduler_.issued(operation, Issued::kContinue);
  };
  const int copy_threads = std::clamp((options_.cores - 1) / 2, 1, 8);
  uploader_.emplace(*resources_, Direction::kToDevice, copy_threads, copied);
  downloader_.emplace(*resources_, Direction::kToHost, copy_threads, copied);
  if (!threads_.spawn("aiogpu-pump", [self = shared_from_this()] { self->lead(); })) {
    throw std::runtime_error("the system refused to start the pump's thread");
  }
}

Inbox::Letter& Pump::draft() {
  if (!inbox_.draft()) flush();
  Inbox::Letter& letter = *inbox_.draft();
  letter.work.clear();
  letter.priority = kNormal;
  letter.held = false;
  letter.lease = {};
  letter.failure = {};
  letter.needs.clear();
  letter.foreign.clear();
  letter.look = 0;
  return letter;
}

bool Pump::post() {
  Inbox::Letter& letter = *inbox_.draft();
  letter.submitted_at = now();
  const bool urgent = letter.priority == kHigh;
  inbox_.post();
  // Both this and the post are sequentially consistent, as is the lead's going to sleep.
  const bool unwatched = inbox_unwatched_;
  if (urgent) {
    flush();
  } else if (unwatched) {
    rouse(0);
  }
  return unwatched;
}

void Pump::rouse(Nanoseconds duration) {
  Lock lock = acquired(mutex_);
  if (scheduler_.halted()) admit(true);
  lead_awake_until_ = std::max(lead_awake_until_, now() + duration);
  scheduler_.needs_polling = true;
  announce(lock);
}

void Pump::admit(bool all) {
  for (std::size_t count = inbox_.size(); count > 0; --count) {
    Inbox::Letter& letter = inbox_.front();
    if (letter.look > last_look_ && !all) return;
    // While earlier work waits at a fence, going round it would break first come, first served.
    if (letter.look > last_idle_look_ || (letter.look && scheduler_.uses_foreign(nullptr))) {
      letter.foreign.push_back({nullptr, false});
    }
    auto* receipt = static_cast<Receipt*>(letter.client);
    receipt->ref = scheduler_.submit(letter);
    inbox_.pop(count);
  }
}

bool Pump::publish() {
  const bool halted = static_cast<bool>(scheduler_.halted());
  if (scheduler_.notices.empty() && halted == halt_published_) return false;
  halt_published_ = halted;
  news_.clear();
  for (const auto& [kind, operation] : scheduler_.notices) {
    auto* receipt = static_cast<Receipt*>(operation->client);
    news_.push_back({kind, receipt, kind == Notice::kGranted ? operation->run.stream : nullptr});
    if (kind != Notice::kSettled) continue;
    receipt->outcome = Progress::of(*operation);
    receipt->failure = operation->failure;
    receipt->incomplete = operation->incomplete;
    receipt->abandoned = operation->abandoned;
    counters.add(operation->work, *receipt);
    trace.add(operation->work, *receipt);
  }
  const bool must_wake = outbox.post(news_, halted);
  // After the post, so that the client does not wait for it. The receipts may be gone already.
  while (!scheduler_.notices.empty()) {
    const auto [kind, operation] = scheduler_.notices.front();
    scheduler_.notices.pop_front();
    if (kind == Notice::kSettled && operation->state == State::kFinished &&
        !operation->incomplete) {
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

void Pump::stop() {
  const Visit visit(*this);
  halt({Cause::kClosed});
}

bool Pump::join(Nanoseconds patience) {
  if (!resources_) return true;
  return threads_.join(patience) && uploader_->join(patience) && downloader_->join(patience) &&
         resources_->device().shut_down(patience);
}

}  // namespace aiogpu

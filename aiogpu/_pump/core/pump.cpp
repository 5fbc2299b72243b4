#include "pump.hpp"

#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <system_error>
#include <utility>

#include "pacing.hpp"

namespace aiogpu {
namespace {

// A task that has just been woken tends to launch again within this time.
constexpr Nanoseconds kLinger = 50 * kMicrosecond;
// Issued between polls, so that a burst of launches does not delay the completions among them.
constexpr int kIssuesPerPoll = 6;
constexpr std::size_t kBacklogPerHelper = 24;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Pump::Pump(const PumpOptions& options)
    : options_(options),
      scheduler_(options.max_streams),
      descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
}

void Pump::start(std::shared_ptr<Resources> resources) {
  resources_ = std::move(resources);
  issuer_.emplace(*resources_, options_.timed);
  copier_.emplace(*resources_, std::clamp(options_.cores / 2, 1, 8),
                  [this](Operation& operation, Status status) { copied(operation, status); });
  if (!threads_.spawn("aiogpu-pump", [self = shared_from_this()] { self->lead(); })) {
    throw std::runtime_error("the system refused to start the pump's thread");
  }
}

// The lock is held for far less time than it takes to sleep on it.
void Pump::acquire(Lock& lock) {
  for (int attempt = 0; attempt < 200; ++attempt) {
    if (lock.try_lock()) return;
    relax();
    relax();
  }
  lock.lock();
}

bool Pump::claim_wake() {
  if (scheduler_.notices.empty() && !fault_unseen_) return false;
  has_notices_.store(true, std::memory_order_release);
  return loop_may_sleep_.load(std::memory_order_relaxed) && loop_may_sleep_.exchange(false);
}

void Pump::wake_loop() {
  ++wakes_;
  std::lock_guard lock(descriptor_mutex_);
  if (descriptor_ >= 0) eventfd_write(descriptor_, 1);
}

void Pump::wake_loop_if_due(Lock& lock) {
  if (!claim_wake()) return;
  lock.unlock();
  wake_loop();
  acquire(lock);
}

void Pump::announce(Lock& lock) {
  const bool loop_due = claim_wake();
  const bool news = scheduler_.can_issue() || scheduler_.needs_polling;
  const bool lead_due = news && std::exchange(lead_asleep_, false);
  lock.unlock();
  if (news) news_.fetch_add(1, std::memory_order_release);
  if (lead_due) lead_wake_.notify_one();
  if (loop_due) wake_loop();
}

bool Pump::take_notices(std::vector<Notice>& taken, std::size_t limit) {
  const Visit visit(*this);
  auto& notices = scheduler_.notices;
  const auto end = notices.begin() + std::min(limit, notices.size());
  taken.assign(notices.begin(), end);
  notices.erase(notices.begin(), end);
  fault_unseen_ = false;
  has_notices_.store(false, std::memory_order_relaxed);
  loop_may_sleep_ = true;
  return static_cast<bool>(scheduler_.halted());
}

void Pump::clear_descriptor() const {
  eventfd_t count;
  eventfd_read(descriptor_, &count);
}

bool Pump::peek(Nanoseconds patience) {
  loop_may_sleep_ = false;
  const Nanoseconds deadline = now() + patience;
  while (!has_notices_.load(std::memory_order_acquire) && now() < deadline) relax();
  return has_notices_;
}

void Pump::lead() {
  resources_->device().enter_thread();
  prctl(PR_SET_TIMERSLACK, kMicrosecond);  // the default would add 50 us to every nap
  std::vector<Probe> probes;
  Nanoseconds last_progress = 0;
  Lock lock(mutex_);
  while (!scheduler_.halted()) {
    bool progress = false;
    for (int i = 0; i < kIssuesPerPoll && issue_one(lock); ++i) progress = true;
    recruit();
    Nanoseconds nap = 0;
    scheduler_.needs_polling = false;
    progress |= poll(lock, probes, nap);
    if (progress) last_progress = now();
    if (progress || scheduler_.can_issue() || scheduler_.needs_polling || scheduler_.halted()) {
      continue;
    }

    const Nanoseconds linger = last_progress + kLinger - now();
    if (probes.empty() ? linger > 0 : nap == 0) {
      spin(lock, probes.empty() ? linger : 0);
    } else {
      lead_asleep_ = true;
      if (probes.empty()) {
        lead_wake_.wait(lock);
      } else {
        lead_wake_.wait_for(lock, std::chrono::nanoseconds(nap));
      }
      lead_asleep_ = false;
    }
  }
  wind_down(lock);
}

void Pump::help() {
  resources_->device().enter_thread();
  Nanoseconds last_progress = now();
  Lock lock(mutex_);
  while (!scheduler_.halted()) {
    // Light traffic is left to the lead, so that this thread gets back to sleep.
    if (scheduler_.backlog() > 1 && issue_one(lock)) {
      last_progress = now();
      if (std::exchange(lead_asleep_, false)) lead_wake_.notify_one();
    } else if (const Nanoseconds linger = last_progress + kLinger - now(); linger > 0) {
      spin(lock, linger);
    } else {
      ++helpers_asleep_;
      helper_wake_.wait(lock);
      --helpers_asleep_;
      last_progress = now();
    }
  }
}

void Pump::recruit() {
  const auto max_helpers = static_cast<std::size_t>(std::min(options_.cores / 4, 3));
  const auto wanted =
      static_cast<int>(std::min(scheduler_.backlog() / kBacklogPerHelper, max_helpers));
  if (wanted <= helpers_ - helpers_asleep_ || !scheduler_.can_issue()) return;
  if (helpers_asleep_ > 0) {
    helper_wake_.notify_one();
  } else if (threads_.spawn("aiogpu-issue", [self = shared_from_this()] { self->help(); })) {
    ++helpers_;
  }
}

bool Pump::issue_one(Lock& lock) {
  Operation* operation = scheduler_.next();
  if (!operation) return false;
  lock.unlock();

  Status fatal = kOk;
  const Issued outcome = issuer_->advance(*operation, fatal);
  if (outcome == Issued::kCopying) {
    const bool last = operation->run.step == Step::kEnd;
    copier_->add(*operation, last ? Direction::kToHost : Direction::kToDevice, shared_from_this());
  }

  acquire(lock);
  if (fatal != kOk) fault(fatal);
  if (outcome == Issued::kDone) issuer_->release(*operation);
  if (outcome != Issued::kCopying) scheduler_.issued(*operation, outcome);
  news_.fetch_add(1, std::memory_order_release);
  wake_loop_if_due(lock);
  return true;
}

bool Pump::poll(Lock& lock, std::vector<Probe>& probes, Nanoseconds& nap) {
  scheduler_.list_probes(probes);
  if (probes.empty()) return false;
  lock.unlock();

  Device& device = resources_->device();
  Status fatal = kOk;
  bool progress = false;
  const Lane* busy_lane = nullptr;
  Operation* overdue = nullptr;
  nap = kUnknownDuration;
  for (Probe& probe : probes) {
    if (probe.lane && probe.lane == busy_lane) continue;
    Operation& operation = *probe.operation;
    Run& run = operation.run;
    const Status status = device.query(run.event ? run.event : operation.fence->handle);
    const Nanoseconds age = probe.since ? now() - probe.since : 0;
    if (status == kNotReady) {
      busy_lane = probe.lane;
      nap = std::min(nap, nap_length(run, age));
      // A kernel that has been told to stop is about to end, whatever its habits.
      if (operation.cancelled && !operation.work.tokens.empty()) nap = std::min(nap, kLinger);
      const bool late = options_.watchdog && probe.lane && age > options_.watchdog;
      if (late && !operation.reported_overdue) overdue = &operation;
    } else if (status == kOk || (operation.fence && !device.is_fatal(status))) {
      if (status != kOk) run.failure = {Cause::kRefused, status};
      issuer_->finish_step(operation, probe.since ? age : -1);
      progress = probe.done = true;
    } else {
      fatal = status;
      break;
    }
  }

  const Nanoseconds time = now();
  acquire(lock);
  for (const Probe& probe : probes) {
    if (!probe.done || scheduler_.halted()) continue;
    if (probe.operation->run.step == Step::kEnd) issuer_->release(*probe.operation);
    scheduler_.completed(*probe.operation, time);
  }
  if (overdue) scheduler_.report_overdue(*overdue);
  if (fatal != kOk) fault(fatal);
  if (progress) news_.fetch_add(1, std::memory_order_release);
  wake_loop_if_due(lock);
  return progress;
}

void Pump::spin(Lock& lock, Nanoseconds patience) {
  const std::uint64_t seen = news_.load(std::memory_order_acquire);
  lock.unlock();
  const Nanoseconds deadline = patience ? now() + patience : 0;
  do {
    // With few cores, whoever we are waiting for may need this one.
    options_.cores <= 2 ? std::this_thread::yield() : relax();
  } while (news_.load(std::memory_order_acquire) == seen && deadline && now() < deadline);
  acquire(lock);
}

void Pump::copied(Operation& operation, Status status) {
  const Visit visit(*this);
  if (status != kOk) {
    operation.run.failure = {Cause::kRefused, status};
    if (resources_->device().is_fatal(status)) fault(status);
  }
  scheduler_.issued(operation, Issued::kContinue);
}

void Pump::fault(Status status) {
  if (scheduler_.halted()) return;
  scheduler_.halt({Cause::kFault, status});
  fault_unseen_ = true;
  lead_wake_.notify_one();
}

void Pump::stop() {
  const Visit visit(*this);
  scheduler_.halt({Cause::kClosed});
  lead_wake_.notify_one();
}

void Pump::wind_down(Lock& lock) {
  helper_wake_.notify_all();
  // A stream that may still be running something is never handed to another runtime.
  for (Lane& lane : scheduler_.lanes()) {
    for (Priority priority : {kHigh, kNormal, kLow}) {
      if (lane.idle() && lane.streams[priority]) {
        resources_->give_stream(priority, lane.streams[priority]);
      }
    }
  }
  const bool faulted = scheduler_.halted().cause == Cause::kFault;
  lock.unlock();
  copier_->stop();
  if (!faulted) issuer_->close();
  // Nobody may be left to call join, as when the loop was closed first.
  resources_->device().shut_down(0);
}

bool Pump::join(Nanoseconds patience) {
  if (!resources_) return true;
  return threads_.join(patience) && copier_->join(patience) &&
         resources_->device().shut_down(patience);
}

void Pump::close_descriptor() {
  std::lock_guard lock(descriptor_mutex_);
  if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
}

}  // namespace aiogpu

// What the pump's threads do.
#include <sys/prctl.h>

#include <cstdlib>

#include "core/issuing/pacing.hpp"
#include "core/issuing/poller.hpp"
#include "pump.hpp"

namespace aiogpu {
namespace {

// Launches come in bursts, so after one submission the lead spins this long for the next.
constexpr Nanoseconds kBurstGap = 15 * kMicrosecond;
// A client that borrows a stream usually gives it back within this time.
constexpr Nanoseconds kGrantLinger = 300 * kMicrosecond;
constexpr Nanoseconds kHelperLinger = 50 * kMicrosecond;
constexpr Nanoseconds kAlwaysSpinLinger = 10 * kMillisecond;
// How long a burst of launches may put off the poll, which would slow it down.
constexpr Nanoseconds kPollPeriod = 70 * kMicrosecond;
// A client that has waited for the lock, as for a cancel, may have thousands more to do. For this
// long the lead catches up in small steps, or each of those would wait for a whole slice.
constexpr Nanoseconds kClientGap = 200 * kMicrosecond;
// While requests can only wait for a batch, the lead reads them in groups, this far apart. Spinning
// for each would take a core, and would pull the inbox out of the loop's cache each time.
constexpr Nanoseconds kGatheringNap = 50 * kMicrosecond;
// While the loop has this many results to read, no launch is urgent. So the lead leaves the inbox
// alone for a while, which makes larger bundles and keeps that memory in the loop's cache.
constexpr std::size_t kResultsToGather = 16;
constexpr Nanoseconds kBundlePeriod = 50 * kMicrosecond;
constexpr int kIssuesPerRound = 8;
constexpr std::size_t kBacklogPerHelper = 16;
constexpr std::size_t kOffersPerHelper = 6;
// Checking the default stream costs half a launch, and serves every submission before it. So while
// there is other work, submissions wait until there are this many, or for this many rounds.
constexpr std::size_t kEntriesPerCheck = 32;
constexpr int kRoundsPerCheck = 4;

// glibc puts off merging the small blocks that a thread frees until it next asks for a large one.
// After a backlog of 100,000 that took over 20 ms, under the pump's lock.
void merge_freed_blocks() {
  void* volatile block = std::malloc(4096);
  std::free(block);
}

}  // namespace

void Pump::lead() {
  resources_->device().enter_thread();
  prctl(PR_SET_TIMERSLACK, kMicrosecond);  // the default would add 50 us to every nap
  std::vector<Query> queries;
  Nanoseconds polled_at = 0;
  int rounds_since_inbox = 0;
  Lock lock(mutex_);
  inbox_unwatched_ = static_cast<bool>(scheduler_.halted());
  while (!scheduler_.halted()) {
    const bool gathers = bundling_ && now() < inbox_read_at_ + kBundlePeriod;
    if (!gathers && has_submissions() &&
        (scheduler_.backlog() == 0 || inbox_.size() >= kEntriesPerCheck ||
         ++rounds_since_inbox >= kRoundsPerCheck)) {
      read_inbox(lock);
      rounds_since_inbox = 0;
    }
    if (scheduler_.behind()) catch_up(lock);
    make_way_for_client(lock);
    if (scheduler_.awaits_burst()) advance_batches(lock);
    bool progress = issue_some(lock);
    const bool more_to_issue = progress && (scheduler_.can_issue() || inbox_.size() > 0);
    if (more_to_issue && now() - polled_at < kPollPeriod) continue;
    polled_at = now();
    Nanoseconds nap = 0;
    scheduler_.needs_polling = false;
    progress |= poll(lock, queries, nap);
    if (progress || scheduler_.can_issue() || scheduler_.needs_polling) continue;
    if (gathers) {
      spin(lock, 0);
    } else if (scheduler_.awaits_burst()) {
      gather_requests(lock, queries.empty() ? kGatheringNap : std::min(nap, kGatheringNap));
    } else if (has_submissions()) {
      continue;
    } else if (handover_.outstanding() > 0) {
      // A helper that takes this long is held up in the driver.
      rest(lock, now() - offered_at_ < kLightSleep ? 0 : kLightSleep);
    } else {
      rest(lock, queries.empty() ? std::nullopt : std::optional(nap));
    }
  }
  wind_down(lock);
}

// Waits for `nap` at most, or without one for as long as nothing happens.
void Pump::rest(Lock& lock, std::optional<Nanoseconds> nap) {
  const Nanoseconds awake_for =
      lead_awake_until_ + (options_.always_spin ? kAlwaysSpinLinger : 0) - now();
  if (nap && (*nap == 0 || awake_for > 0 || options_.always_spin)) return spin(lock, 0);
  awake_for > 0 ? spin(lock, awake_for) : sleep(lock, nap);
}

void Pump::help() {
  resources_->device().enter_thread();
  while (true) {
    for (Nanoseconds busy_at = now(); now() - busy_at < kHelperLinger; relax()) {
      while (handover_.serve([this](Operation& operation) { return issue(operation); })) {
        busy_at = now();
      }
    }
    Lock lock = acquired(mutex_);
    if (scheduler_.halted()) return;
    if (handover_.has_offers()) continue;
    ++helpers_asleep_;
    helper_wake_.wait(lock);
    --helpers_asleep_;
  }
}

void Pump::recruit(std::size_t backlog) {
  const auto most = static_cast<std::size_t>(std::min(options_.cores / 4, 3));
  const auto wanted = static_cast<int>(std::min(backlog / kBacklogPerHelper, most));
  if (wanted <= helpers_ - helpers_asleep_ || !scheduler_.can_issue()) return;
  if (helpers_asleep_ > 0) {
    helper_wake_.notify_one();
  } else if (threads_.spawn("aiogpu-issue", [self = shared_from_this()] { self->help(); })) {
    ++helpers_;
  }
}

void Pump::read_inbox(Lock& lock) {
  inbox_read_at_ = loop_awake_at_ = now();
  bundling_ = false;
  lead_awake_until_ = std::max(lead_awake_until_, loop_awake_at_ + kBurstGap);
  if (const std::uint64_t check = inbox_.checks_requested(); check > last_check_) {
    lock.unlock();
    const bool idle = resources_->device().query_external(nullptr) == kOk;
    acquire(lock);
    last_check_ = check;
    if (idle) last_idle_check_ = check;
  }
  if (inbox_.size() > 0) linger.note_submission(inbox_.front().submitted_at);
  admit(false);
  publish_and_wake(lock);
}

void Pump::catch_up(Lock& lock) {
  scheduler_.catch_up(now() - client_waited_at_ < kClientGap);
  merge_freed_blocks();
  publish_and_wake(lock);
}

void Pump::advance_batches(Lock& lock) {
  scheduler_.advance_batches(inbox_.size() > 0 ? inbox_.front().submitted_at : now());
  publish_and_wake(lock);
}

// A mutex is not fair: this thread would have it again before the client had woken up.
void Pump::make_way_for_client(Lock& lock) {
  if (clients_waiting_ == 0) return;
  lock.unlock();
  while (clients_waiting_ > 0) std::this_thread::yield();
  acquire(lock);
  client_waited_at_ = now();
}

// Returns whether anything was issued, or handed to a helper.
bool Pump::issue_some(Lock& lock) {
  bool progress = handover_.take_back([this](const IssueResult& result) { note_issued(result); });
  for (int i = 0; i < kIssuesPerRound; ++i) {
    Operation* operation = scheduler_.next();
    if (!operation) break;
    progress = true;
    bundling_ = may_be_bundled(*operation) && outbox.unfetched() >= kResultsToGather;
    // Light traffic is left to the lead, so that the helpers get back to sleep.
    const std::size_t backlog =
        scheduler_.backlog() / (operation->run.is_bundled ? kLargestBundle : 1);
    recruit(backlog);
    const std::size_t helping = backlog > 0 ? helpers_ - helpers_asleep_ : 0;
    const bool helpers_free =
        handover_.outstanding() < helping * kOffersPerHelper && handover_.has_room();
    if (helpers_free && operation->priority != kHigh) {
      handover_.offer(*operation);
      offered_at_ = now();
      continue;
    }
    lock.unlock();
    const IssueResult result = issue(*operation);
    acquire(lock);
    note_issued(result);
    publish_and_wake(lock);
    if (helping > 0) break;  // they may have room again
  }
  publish_and_wake(lock);
  return progress;
}

// Without the lock.
IssueResult Pump::issue(Operation& operation) {
  IssueResult result{&operation};
  result.outcome = issuer_->advance(operation, result.fatal);
  if (result.outcome == Issued::kCopying) start_copying(operation);
  return result;
}

void Pump::note_issued(const IssueResult& result) {
  const auto [operation, outcome, fatal] = result;
  if (fatal != kOk) halt({Cause::kFault, fatal});
  if (outcome == Issued::kGranted) lead_awake_until_ = now() + kGrantLinger;
  for (auto* each = operation; each && outcome == Issued::kDone; each = each->run.next_in_bundle) {
    issuer_->release(*each);
  }
  if (outcome != Issued::kCopying) scheduler_.issued(*operation, outcome);
}

bool Pump::poll(Lock& lock, std::vector<Query>& queries, Nanoseconds& nap) {
  scheduler_.list_queries(queries);
  if (queries.empty()) return false;
  lock.unlock();
  const Sweep found = sweep(queries, resources_->device(), *issuer_, options_.watchdog);
  const Nanoseconds time = now();
  // The lead sleeps lightly when work may end soon, and then so should the loop. If the end is
  // foreseen, the loop even takes a turn, which brings its code back into the processor's caches.
  const bool nudge = !options_.always_spin && found.nap <= kLightSleep &&
                     time + found.nap - loop_awake_at_ > kLightSleep;
  if (nudge && !found.progress) found.end_is_near ? outbox.wake() : outbox.nudge();
  if (nudge || found.progress) loop_awake_at_ = time;
  acquire(lock);

  nap = found.nap;
  scheduler_.keeping_up = found.keeping_up;
  if (found.progress) {
    lead_awake_until_ = std::max(lead_awake_until_, linger.after_completion(time));
  }
  for (const Query& query : queries) {
    if (!query.done || scheduler_.halted()) continue;
    if (query.operation->run.step == Step::kEnd) issuer_->release(*query.operation);
    scheduler_.completed(*query.operation, time);
  }
  if (found.overdue) scheduler_.report_overdue(*found.overdue);
  if (found.fatal != kOk) halt({Cause::kFault, found.fatal});
  publish_and_wake(lock);
  return found.progress;
}

void Pump::spin(Lock& lock, Nanoseconds timeout) {
  const std::uint64_t seen = changes_.load(std::memory_order_acquire), checks = last_check_;
  const auto quiet = [&] {
    return changes_.load(std::memory_order_acquire) == seen &&
           inbox_.checks_requested() <= checks && inbox_.size() == 0;
  };
  lock.unlock();
  const Nanoseconds deadline = timeout ? now() + timeout : 0;
  do {
    options_.cores <= 2 ? share_core() : relax();
  } while (deadline && quiet() && now() < deadline);
  acquire(lock);
}

// With few cores, whoever we are waiting for may need this one. Yielding is the quickest way, but
// gives a busy thread its whole time slice, whereas a thread that wakes from a nap goes first.
void Pump::share_core() {
  const Nanoseconds start = now();
  if (start < crowded_until_) return std::this_thread::sleep_for(std::chrono::microseconds(20));
  std::this_thread::yield();
  if (now() - start < 2 * kMillisecond) return;
  // Nap for a while, and for longer each time that the core turns out to be busy still.
  const bool still = start - crowded_until_ < 10 * kMillisecond;
  crowded_for_ = still ? std::min(4 * crowded_for_, 1000 * kMillisecond) : 4 * kMillisecond;
  crowded_until_ = now() + crowded_for_;
}

void Pump::sleep(Lock& lock, std::optional<Nanoseconds> nap) {
  inbox_unwatched_ = lead_asleep_ = true;
  const bool may_sleep = gathering_requests_ ? inbox_.has_only_requests() : inbox_.size() == 0;
  if (may_sleep && !scheduler_.halted()) {
    if (nap) {
      lead_wake_.wait_for(lock, std::chrono::nanoseconds(*nap));
    } else {
      lead_wake_.wait(lock);
    }
  }
  lead_asleep_ = false;
  inbox_unwatched_ = static_cast<bool>(scheduler_.halted());
}

void Pump::gather_requests(Lock& lock, Nanoseconds nap) {
  const bool may_nap = nap > 0 && !options_.always_spin && !scheduler_.is_batch_imminent();
  if (!may_nap || handover_.outstanding() > 0) return spin(lock, 0);
  gathering_requests_ = true;
  sleep(lock, nap);
  gathering_requests_ = false;
  if (!scheduler_.halted()) return;
  // Whoever posted since the halt has left it to this thread to fail the request.
  admit(true);
  publish_and_wake(lock);
}

void Pump::wind_down(Lock& lock) {
  handover_.withdraw();
  helper_wake_.notify_all();
  // A stream that may still be running something is never handed to another runtime.
  for (Lane& lane : scheduler_.lanes()) {
    for (Priority priority : {kHigh, kNormal, kLow}) {
      if (lane.idle() && lane.streams[priority]) {
        resources_->give_stream(priority, lane.streams[priority]);
      }
    }
  }
  streams_->give_back();
  const bool faulted = scheduler_.halted().cause == Cause::kFault;
  lock.unlock();
  uploader_->stop();
  downloader_->stop();
  if (!faulted) issuer_->close();
  // Nobody may be left to call join, as when the loop was closed first.
  resources_->device().shut_down(0);
}

}  // namespace aiogpu

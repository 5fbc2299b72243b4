// Drives a pump as the event loop does, with one seed's random choices.
#pragma once

#include <poll.h>

#include <functional>
#include <map>

#include "core/threads/pump.hpp"
#include "flaky_device.hpp"
#include "workload.hpp"

namespace aiogpu::testing {

// How often each thing happened, to show that a run was not vacuous.
using Tally = std::map<std::string, std::size_t>;

class Client {
 public:
  Client(std::uint64_t seed, Tally& tally) : seed_(seed), load_(seed), tally_(tally) {
    const FlakyDevice::Odds odds{load_.one_in(2) ? 0u : 200u, seed % 2 ? 10u : 0u};
    device_ = std::make_shared<FlakyDevice>(seed, odds);
    constexpr std::size_t kStreams[] = {1, 2, 4, 12};
    options_.max_streams = kStreams[load_.below(4)];
    options_.cores = load_.one_in(4) ? 2 : 16;
    options_.timed = load_.one_in(4);
    options_.watchdog = kMillisecond;
    pump_ = std::make_shared<Pump>(options_);
    // So few that every launch counts as large.
    if (seed % 4 == 1) pump_->with_scheduler([](Scheduler& each) { each.set_resident_threads(2); });
    CHECK(device_->real->create_stream(kNormal, external_stream_) == kOk);
  }

  void run(std::size_t count) {
    // Work that piles up before the start gives the helpers a backlog.
    const std::size_t start_at = load_.below(count / 2);
    const std::size_t halt_at = seed_ % 3 == 0 ? start_at + load_.below(count / 2) : count;
    const std::size_t burst = std::size_t{2} << load_.below(7);
    for (std::size_t i = 0; i < count && !halted_; ++i) {
      if (i == start_at) start();
      if (i == halt_at) seed_ % 4 == 0 ? pump_->stop() : submit_fault();
      act();
      if (i > start_at && load_.one_in(burst)) load_.one_in(3) ? make_progress() : spin();
    }
    while (pending_ > 0) make_progress();
    if (!halted_) {
      const auto idle = [](const Lane& lane) { return lane.idle(); };
      pump_->with_scheduler([&](Scheduler& scheduler) {
        CHECK(std::all_of(scheduler.lanes().begin(), scheduler.lanes().end(), idle));
      });
    }
    pump_->stop();
    CHECK(pump_->join(kDeadline));
    load_.check(halted_);
    tally_["graph launches"] += device_->graph_launches;
    tally_["helper threads"] += device_->helpers;
    tally_["flags"] += device_->flags;
    tally_["copier threads"] += device_->copiers;
    tally_["stalls"] += device_->stalls;
  }

 private:
  static constexpr Nanoseconds kDeadline = 20'000 * kMillisecond;

  void start() {
    auto resources = std::make_shared<Resources>(device_);
    pump_->start(std::make_shared<StreamStock>(resources, load_.below(3)));
  }

  void act() {
    if (!lease_ && options_.max_streams > 1 && load_.one_in(40)) {
      submit(*(lease_ = &load_.add(Kind::kLease)));
    } else {
      Job& job = load_.add(load_.pick_kind());
      job.leased = lease_open_ && load_.one_in(2);
      submit(job);
    }
    if (load_.one_in(8)) cancel(recent());
    if (load_.one_in(300)) {
      for (int i = 0; i < 40; ++i) cancel(recent());
    }
    if (load_.one_in(150)) pause();
    if (!chores_.empty() && load_.one_in(6)) do_chore();
  }

  void pause() {
    pump_->with_scheduler(std::mem_fn(&Scheduler::pause));
    chores_.push_back([this] {
      tally_["paused"] += pump_->with_scheduler(std::mem_fn(&Scheduler::has_paused));
      pump_->with_scheduler(std::mem_fn(&Scheduler::unpause));
    });
  }

  Job& recent() {
    auto& jobs = load_.jobs;
    return jobs[jobs.size() - 1 - load_.below(std::min<std::size_t>(jobs.size(), 40))];
  }

  void submit_fault() {
    Job& job = load_.add(Kind::kLaunch);
    job.effects.front().faults = true;
    submit(job);
  }

  void submit(Job& job) {
    if (job.leased) pump_->flush();
    Inbox::Entry& submission = pump_->draft();
    const bool plain = job.kind == Kind::kLease;
    submission.held = !plain && load_.one_in(20);
    submission.work = load_.work_for(job, submission.held);
    submission.client = static_cast<ClientRecord*>(&job);
    submission.priority = load_.one_in(4) ? static_cast<Priority>(load_.below(3)) : kNormal;
    if (seed_ % 2 && load_.one_in(2)) {
      job.tag = std::make_shared<const std::string>(1, 'a' + load_.below(3));
    }
    submission.tag = job.tag.get();
    if (job.leased) submission.lease = lease_->ref;
    while (!plain && load_.one_in(10)) add_need(job, recent(), submission);
    if (!plain && chained_ && load_.jobs.size() > 1 && load_.one_in(3)) {
      add_need(job, load_.jobs[load_.jobs.size() - 2], submission);
    }
    if (!plain && load_.one_in(15)) submission.external = fence(job);
    tally_["spread"] += submission.work.issue_mode == IssueMode::kSpread;
    tally_["parallel"] += submission.work.issue_mode == IssueMode::kParallel;
    tally_["leased"] += job.leased;
    if (load_.one_in(2)) submission.check = pump_->request_check();
    const bool held = submission.held;
    pump_->post();
    ++pending_;
    leased_pending_ += job.leased;
    if (held) chores_.push_back([this, &job] { amend(job); });
  }

  void add_need(Job& job, const Job& need, Submission& submission) {
    if (&need == &job || need.kind == Kind::kLease) return;
    job.needs.push_back(&need);
    for (const Effect& effect : need.effects) job.follows.push_back(&effect);
    if (!need.settled) {
      pump_->flush();
      submission.needs.push_back(need.ref);
    } else if (!need.sound()) {
      const bool failed = need.state == State::kFailed && need.cause != Cause::kDependencyDropped;
      submission.failure = {failed ? Cause::kDependencyFailed : Cause::kDependencyDropped};
    }
  }

  // Puts a kernel on somebody else's stream, which the job must not overtake.
  std::vector<External> fence(Job& job) {
    Effect& earlier = external_effects_.emplace_back();
    earlier.delay = load_.below(300) * kMicrosecond;
    load_.kernels.launch_directly(*device_->real, external_stream_, earlier);
    job.fenced = true;
    job.follows.push_back(&earlier);
    if (load_.one_in(2)) return {{external_stream_, false}};
    Event event;
    CHECK(device_->real->create_event(false, event) == kOk);
    device_->real->record(external_stream_, event);
    return {{event, true}};
  }

  void cancel(Job& job) {
    if (job.settled || job.cancelled || job.kind == Kind::kLease) return;
    if (!job.effects.empty() && job.effects.front().faults) return;
    pump_->with_scheduler([&](Scheduler& scheduler) { scheduler.cancel(job.ref); });
    job.cancelled = true;
    job.host_at_cancel = digest(job.host);
  }

  // Only a job that has started can be left incomplete, and few have at any moment.
  void cancel_running() {
    std::vector<Job*> running;
    pump_->with_scheduler([&](Scheduler&) {
      for (Job& job : load_.jobs) {
        if (!job.settled && job.ref.get() && job.ref.operation->state == State::kRunning)
          running.push_back(&job);
      }
    });
    if (!running.empty()) cancel(*running[load_.below(running.size())]);
  }

  void amend(Job& job) {
    if (job.settled) return;
    Work work = load_.work_for(job, false);
    const bool must_reorder = work.issue_mode == IssueMode::kSpread;
    pump_->with_scheduler([&](Scheduler& scheduler) { scheduler.amend(job.ref, work); });
    if (must_reorder || load_.one_in(2)) {
      pump_->with_scheduler([](Scheduler& scheduler) { scheduler.reorder(); });
    }
    ++tally_["amended"];
    chores_.push_back([this, &job] { resume(job, pick_verdict(job)); });
  }

  Verdict pick_verdict(Job& job) {
    if (job.cancelled) return Verdict::kDrop;
    if (!load_.one_in(10)) return Verdict::kProceed;
    job.failed_by_client = true;
    return Verdict::kFail;
  }

  void resume(Job& job, Verdict verdict, const std::vector<External>& external = {}) {
    if (job.settled) return;
    const auto scratch = reinterpret_cast<Address>(job.scratch.data());
    pump_->with_scheduler(
        [&](Scheduler& each) { each.resume(job.ref, verdict, scratch, external); });
  }

  void granted(Job& job, Stream stream) {
    if (job.settled) return;
    ++tally_["granted"];
    if (job.kind == Kind::kLease) {
      lease_open_ = true;
      return chores_.push_back([this] {
        lease_open_ = false;
        lease_released_ = true;
        end_lease_if_unused();
      });
    }
    const Verdict verdict = pick_verdict(job);
    if (verdict != Verdict::kProceed) return resume(job, verdict);
    if (job.kind == Kind::kCall) {
      load_.kernels.launch_directly(*device_->real, stream, job.effects.front());
      return resume(job, verdict);
    }
    job.scratch = zeros(job.host_words);
    resume(job, verdict, load_.one_in(3) ? fence(job) : std::vector<External>{});
  }

  void end_lease_if_unused() {
    if (!lease_released_ || leased_pending_ > 0 || !lease_) return;
    lease_released_ = false;
    resume(*lease_, Verdict::kProceed);
  }

  // What the real client leaves to a later turn of the loop, or to a worker thread.
  void do_chore() {
    std::swap(chores_[load_.below(chores_.size())], chores_.back());
    const auto chore = std::move(chores_.back());
    chores_.pop_back();
    chore();
  }

  // Collects only when the descriptor says so, so a lost wake-up runs into the deadline.
  void make_progress() {
    if (load_.one_in(10)) cancel_running();
    if (!chores_.empty()) return do_chore();
    if (load_.one_in(4)) count_bundles();
    if (pending_ == 0) return;
    pollfd watched{pump_->outbox.descriptor(), POLLIN, 0};
    CHECK(poll(&watched, 1, kDeadline / kMillisecond) == 1);
    pump_->outbox.clear_descriptor();
    collect();
  }

  void count_bundles() {
    pump_->with_scheduler([&](Scheduler& scheduler) {
      for (const Lane& lane : scheduler.lanes()) {
        tally_["bundles"] += !lane.in_flight.empty() && lane.in_flight.front()->run.is_bundled;
      }
    });
  }

  void spin() {
    if (pump_->outbox.spin(now() + 50 * kMicrosecond)) collect();
  }

  void collect() {
    std::vector<Message> messages;
    halted_ = pump_->outbox.take(messages, 1 + load_.below(64));
    for (const auto& [kind, record, stream] : messages) {
      Job& job = static_cast<Job&>(*record);
      CHECK(!job.settled);
      if (kind == Notification::kOverdue) {
        ++tally_["overdue"];
      } else if (kind == Notification::kGranted) {
        chores_.push_back([this, &job, stream = stream] { granted(job, stream); });
      } else {
        settle(job);
      }
    }
    end_lease_if_unused();
  }

  void settle(Job& job) {
    job.settled = true;
    job.state = job.outcome.state;
    job.cause = job.failure.cause;
    if (!job.sound()) {
      pump_->with_scheduler([&](Scheduler& scheduler) { scheduler.reap(*job.ref.operation); });
    }
    --pending_;
    leased_pending_ -= job.leased;
    if (&job == lease_) lease_ = nullptr, lease_open_ = false;

    constexpr const char* kCauses[] = {"",
                                       "refused",
                                       "client",
                                       "dependency failed",
                                       "dependency dropped",
                                       "unwritten",
                                       "host array changed",
                                       "bad value",
                                       "step lost",
                                       "fault",
                                       "closed"};
    static_assert(std::size(kCauses) == static_cast<std::size_t>(Cause::kClosed) + 1);
    const char* const end = job.state == State::kFinished ? "finished" : "dropped";
    ++tally_[job.cause == Cause::kNone ? end : kCauses[static_cast<int>(job.cause)]];
    tally_["incomplete"] += job.incomplete;
    tally_["abandoned"] += job.abandoned;
    tally_["chunked"] += job.sound() && job.host_words * sizeof(Word) > kChunkBytes;
    if (job.abandoned) return;
    for (Effect& effect : job.effects) effect.memory = nullptr;
    job.host_at_end = digest(job.host);
    job.host = Words();
    job.scratch = Words();
  }

  const std::uint64_t seed_;
  Workload load_;
  // Many jobs need the one just before, and so queue behind it on its stream.
  const bool chained_ = load_.one_in(3);
  Tally& tally_;
  PumpOptions options_;
  std::shared_ptr<FlakyDevice> device_;
  std::shared_ptr<Pump> pump_;
  Stream external_stream_ = nullptr;
  std::deque<Effect> external_effects_;
  std::vector<std::function<void()>> chores_;
  std::size_t pending_ = 0, leased_pending_ = 0;
  Job* lease_ = nullptr;
  bool lease_open_ = false, lease_released_ = false, halted_ = false;
};

}  // namespace aiogpu::testing

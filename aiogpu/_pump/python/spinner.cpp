#include "spinner.hpp"

#include "core/batching/batch.hpp"
#include "core/issuing/pacing.hpp"

namespace aiogpu {
namespace {

constexpr Nanoseconds kMargin = 25 * kMicrosecond;
constexpr Nanoseconds kPumpWake = 60 * kMicrosecond;
constexpr Nanoseconds kLongestSpin = 200 * kMicrosecond;
constexpr Nanoseconds kLongTurn = 50 * kMicrosecond;
// With more in flight, one wake serves many completions and spinning would gain nothing.
constexpr std::size_t kMostInFlight = 32;

}  // namespace

void Spinner::enable(nb::object running_loop, nb::object schedule_turn, nb::object ready_callbacks,
                     nb::object for_await) {
  loop_ = call(running_loop);
  running_loop_ = std::move(running_loop);
  schedule_turn_ = std::move(schedule_turn);
  ready_callbacks_ = std::move(ready_callbacks);
  if (!for_await.is_none()) for_await_ = std::move(for_await);
}

void Spinner::disable() {
  turn_scheduled_ = false;
  running_loop_ = loop_ = schedule_turn_ = ready_callbacks_ = for_await_ = nb::object();
}

std::optional<Nanoseconds> Spinner::time_for(const Work& work) const {
  const Bucket* bucket = work.request.bucket.get();
  // A call's thread needs the GIL.
  if (!schedule_turn_ || work.is_call() || (bucket && bucket->queue->makes_calls)) return {};
  if (always_) return 0;
  if (!has_little_in_flight() || !work.fits_staging() || !shared_.pump->linger.pays()) return {};
  Nanoseconds expected = bucket ? bucket->least_duration() : 0;
  for (const Command& command : work.commands) expected += expected_duration(command);
  if (work.issue_mode == IssueMode::kParallel) expected /= kGraphBranches;
  // A batch is allowed about the time that binding it has just taken.
  const Nanoseconds issuing = work.commands.size() * kMicrosecond;
  if (expected > kLongestSpin + issuing || issuing > 2 * kLongestSpin) return {};
  return expected + issuing;
}

void Spinner::note_submission(std::optional<Nanoseconds> spin_time, bool pump_slept) {
  if (spin_time) {
    const Nanoseconds start = now() + kMargin + (pump_slept ? kPumpWake : 0);
    // It may have to wait for what is in flight already.
    const Nanoseconds ahead =
        shared_.pending.count > 1 ? std::max<Nanoseconds>(due_ - start, 0) : 0;
    due_ = start + std::min(ahead + *spin_time, std::max(*spin_time, kLongestSpin));
  }
  if (!turn_scheduled_ && (spin_time || should_follow_busy_loop())) schedule_turn();
}

// Held work has been let go. How long it takes is unknown, but it is often short.
void Spinner::note_resumption() {
  if (schedule_turn_ && shared_.pending.count <= 1) note_submission(0, true);
}

// A lone call is often short. Its thread needs the GIL, so the loop spins for it in one piece.
void Spinner::note_call() {
  if (!for_await_ || shared_.pending.count > 1) return;
  due_ = call_due_ = now() + kLongestSpin;
  schedule_turn();
}

void Spinner::each_turn() {
  turn_scheduled_ = false;
  if (!schedule_turn_ || shared_.inherited()) return;
  if (shared_.pending.count > 0) {
    const Nanoseconds time = now();
    // Short turns need no following, and two runtimes would keep each other's callback going.
    const bool long_turn = time - turn_scheduled_at_ > kLongTurn;
    spin_until(ready_callbacks() > 0 ? 0 : std::max(time + kMargin, call_due_));
    if (shared_.pending.count > 0 && has_little_in_flight() &&
        (always_ || now() < due_ || (long_turn && should_follow_busy_loop()))) {
      schedule_turn();
    }
  }
  collector_.run_callbacks();
}

// Only if the loop has nothing to run but `each_turn`. The task keeps the loop from its sockets and
// timers meanwhile, so all such spins between two turns share one allowance.
bool Spinner::spin_in_await(const Ticket& ticket) {
  while (!ticket.reaped && !ticket.cancel_requested && turn_scheduled_ && !shared_.inherited() &&
         call(running_loop_).is(loop_) && ready_callbacks() <= 1) {
    const Nanoseconds deadline = turn_scheduled_at_ + kLongestSpin;
    if (now() >= (always_ ? deadline : std::min(due_, deadline))) break;
    spin_until(deadline);
    if (ticket.reaped) return ready_callbacks_ && ready_callbacks() > 1;
  }
  return false;
}

void Spinner::schedule_turn() {
  if (turn_scheduled_ || !schedule_turn_) return;
  turn_scheduled_at_ = now();
  call(schedule_turn_);
  turn_scheduled_ = true;
}

void Spinner::spin_until(Nanoseconds deadline) {
  Outbox& outbox = collector_.outbox();
  if (!always_) deadline = std::min(deadline, due_);
  bool found = outbox.has_messages();
  if (!found && now() < deadline) {
    const GilRelease unlocked;
    found = outbox.spin(deadline);
  }
  if (found) collector_.collect_with_callbacks();
}

bool Spinner::has_little_in_flight() const {
  return always_ || shared_.pending.count <= kMostInFlight;
}

// A busy asyncio loop runs everything else that is ready before it reads the descriptor. Checking
// the outbox from a callback in each turn delivers a result a turn sooner.
bool Spinner::should_follow_busy_loop() const {
  return for_await_ && has_little_in_flight() && ready_callbacks() > 0;
}

std::size_t Spinner::ready_callbacks() const {
  return nb::cast<std::size_t>(call(ready_callbacks_)) + collector_.callbacks_due();
}

void define_spinner(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Spinner>(module, "Spinner")
      .def("enable", &Spinner::enable, any, any, any, any)
      .def("each_turn", &Spinner::each_turn)
      .def("spin_in_await", &Spinner::spin_in_await);
}

}  // namespace aiogpu

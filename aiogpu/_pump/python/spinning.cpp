// How the loop spins for a completion. SpinPolicy decides when.
#include "frontend.hpp"

namespace aiogpu {

void Frontend::allow_spinning(nb::object schedule_turn, nb::object ready_callbacks,
                              nb::object new_spinning_future) {
  schedule_turn_ = std::move(schedule_turn);
  ready_callbacks_ = std::move(ready_callbacks);
  if (!new_spinning_future.is_none()) new_spinning_future_ = std::move(new_spinning_future);
}

void Frontend::schedule_turn() {
  if (turn_scheduled_ || !schedule_turn_) return;
  spin_policy_.begin_turn();
  call(schedule_turn_);
  turn_scheduled_ = true;
}

// A busy asyncio loop runs everything else that is ready before it reads the descriptor. Checking
// the outbox from a callback in each turn delivers a result a turn sooner.
bool Frontend::should_follow_busy_loop() const {
  return new_spinning_future_ && spin_policy_.is_light(shared->pending) && ready_callbacks() > 0;
}

void Frontend::each_turn() {
  turn_scheduled_ = false;
  if (!schedule_turn_ || shared->pending == 0 || shared->inherited()) return;
  // Short turns need no following, and two runtimes would keep each other's callback going.
  const bool long_turn = spin_policy_.turn_was_long();
  spin_until(ready_callbacks() > 0 ? 0 : spin_policy_.deadline_in_callback());
  if (shared->pending == 0 || !spin_policy_.is_light(shared->pending)) return;
  if (spin_policy_.is_due() || (long_turn && should_follow_busy_loop())) schedule_turn();
}

// Only if the loop has nothing to run but `each_turn`. It saves a turn.
void Frontend::spin_in_await(const Ticket& ticket) {
  while (!ticket.reaped && !ticket.cancel_requested && turn_scheduled_ && !shared->inherited() &&
         call(running_loop_).is(loop_) && ready_callbacks() <= 1) {
    if (!spin_until(spin_policy_.deadline_in_await())) return;
  }
}

// Returns whether there were messages.
bool Frontend::spin_until(Nanoseconds deadline) {
  Outbox& outbox = pump().outbox;
  bool found = outbox.has_messages();
  if (!found && now() < deadline) {
    const nb::gil_scoped_release unlocked;
    found = outbox.spin(deadline);
  }
  if (found) collect();
  return found;
}

std::size_t Frontend::ready_callbacks() const {
  return nb::cast<std::size_t>(call(ready_callbacks_)) + shared->batched_callbacks;
}

}  // namespace aiogpu

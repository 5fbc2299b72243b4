// Has the loop spin for a completion rather than sleep.
//
// Sleeping and being woken costs the loop about 20 us, which matters only to short work with
// little else in flight. For such work a callback keeps the loop turning until the work is due.
#pragma once

#include <optional>

#include "collector.hpp"

namespace aiogpu {

class Spinner {
 public:
  Spinner(SharedState& shared, Collector& collector, bool always)
      : shared_(shared), collector_(collector), always_(always) {}
  Spinner(const Spinner&) = delete;

  // `for_await` is `spin_in_await`, bound. It is None for a loop that does not show what is ready,
  // where not yielding could hold other tasks up.
  void enable(nb::object running_loop, nb::object schedule_turn, nb::object ready_callbacks,
              nb::object for_await);
  void disable();

  // How long to spin for work that is about to be submitted, if at all.
  std::optional<Nanoseconds> time_for(const Work& work) const;
  void note_submission(std::optional<Nanoseconds> spin_time, bool pump_slept);
  void note_resumption();
  void note_call();
  // Null if there is none.
  const nb::object& for_await() const { return for_await_; }

  void each_turn();
  // Returns whether the task must yield although its result is there, so as to overtake nobody.
  bool spin_in_await(const Ticket& ticket);

 private:
  void schedule_turn();
  void spin_until(Nanoseconds deadline);
  bool has_little_in_flight() const;
  bool should_follow_busy_loop() const;
  std::size_t ready_callbacks() const;

  SharedState& shared_;
  Collector& collector_;
  const bool always_;
  nb::object running_loop_, loop_, schedule_turn_, ready_callbacks_, for_await_;
  bool turn_scheduled_ = false;
  Nanoseconds turn_scheduled_at_ = 0;
  Nanoseconds due_ = 0;
  Nanoseconds call_due_ = 0;
};

void define_spinner(nb::module_& module);

}  // namespace aiogpu

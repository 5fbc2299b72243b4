// Turns the pump's messages into resolved futures. A result arrives in one of four ways:
//  - `Collector::on_wake`: the loop finds the descriptor readable.
//  - `Spinner::each_turn`: a callback checks the outbox, and spins if the loop is otherwise idle.
//  - `Spinner::spin_in_await`: the awaiting task spins, and need not yield at all.
//  - `Collector::note_launch`: a long run of launches resolves futures that nobody waits for yet.
//
// These are native because a signal's handler may raise between any two lines of Python, and a
// wake that was read but not acted on would never come again.
#pragma once

#include <map>

#include "callback_queue.hpp"
#include "ticket.hpp"

namespace aiogpu {

class Collector {
 public:
  // Work that simply finished needs no Python. For the rest there is on_collected(messages,
  // last_references, halted), which takes from the first list what it has handled. The second has
  // the objects that only we were keeping alive.
  Collector(SharedState& shared, nb::object loop, nb::object on_collected, bool runs_callbacks)
      : shared_(shared),
        loop_(std::move(loop)),
        on_collected_(std::move(on_collected)),
        runs_callbacks_(runs_callbacks) {}
  Collector(const Collector&) = delete;

  void on_wake();
  void note_launch();
  // Leaves the futures' callbacks to the loop.
  void collect() { collect(false); }
  // Keeps them for `run_callbacks`, which must follow by the loop's next turn.
  void collect_with_callbacks() { collect(runs_callbacks_); }
  void run_callbacks();
  std::size_t callbacks_due() const { return callbacks_.size(); }
  // Whether the caller is a task that was just woken by work of that plan or route.
  bool is_resuming_from(nb::handle plan) const { return callbacks_.running_source() == plan.ptr(); }

  // Keeps another library's stream or event alive until the pump is done with it.
  void keep_external(void* handle, nb::handle owner);
  Outbox& outbox() const { return shared_.pump->outbox; }
  void detach();

 private:
  void collect(bool take_callbacks);
  bool take_messages(bool take_callbacks);
  void resolve_early();
  bool is_outdated(Ticket& ticket);
  void deliver(Ticket& ticket, bool take_callbacks);
  void release_external();

  SharedState& shared_;
  nb::object loop_, on_collected_;  // null once detached
  const bool runs_callbacks_;       // and so each future is an `AsyncioFuture`
  CallbackQueue callbacks_;
  std::vector<Message> messages_;          // only for its buffer
  nb::list for_python_, last_references_;  // until on_collected has returned
  std::size_t resolved_early_ = 0;         // and still counted as pending
  std::uint64_t round_ = 0;                // of deliveries
  std::size_t launches_since_collect_ = 0;
  std::map<void*, nb::object> external_owners_;
};

void define_collector(nb::module_& module);

}  // namespace aiogpu

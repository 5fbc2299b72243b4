// The pump as the event loop's thread sees it. A plain launch and its completion pass through
// here without running any of aiogpu's Python; everything else is handed to _runtime.
//
// A result reaches its future in one of four ways. All but the last go through `collect`.
//  - `on_wake`: the loop finds the descriptor readable.
//  - `each_turn`: a callback checks the outbox, and spins if the loop has nothing else to do.
//  - `spin_in_await`: the awaiting task spins, and need not yield at all.
//  - `resolve_early`: a long run of launches resolves futures that nobody waits for yet.
// These are native because a signal's handler may raise between any two lines of Python, and a
// wake that was read but not acted on would never come again.
#pragma once

#include <map>

#include "callback_batch.hpp"
#include "plan.hpp"
#include "spin_policy.hpp"
#include "ticket.hpp"

namespace aiogpu {

class Frontend {
 public:
  Frontend(const PumpOptions& options, std::size_t max_pending, nb::object new_future,
           nb::object running_loop, nb::object on_collected);
  Frontend(const Frontend&) = delete;

  void start(std::shared_ptr<StreamStock> streams, nb::object device_key,
             nb::object caller_streams);

  // These two return None, having done nothing, unless all is plainly right and there is room.
  nb::object launch(nb::handle kernel, nb::handle args, nb::handle size, nb::handle grid,
                    nb::handle block, nb::handle shared, nb::handle priority);
  nb::object replay(const Work& work, nb::handle keep, nb::handle result, nb::handle priority);

  nb::object submit(Work& work, nb::handle keep, int priority, const nb::list& needs,
                    nb::handle external, bool held, const Ticket* lease);
  void amend(Ticket& ticket, Work& work);
  void resume(Ticket& ticket, Verdict verdict, Address scratch, nb::handle external);

  // In delivery.cpp. `collect` resolves the futures of work that simply finished. It then calls
  // on_collected(messages, last_references, halted), which takes from the first list what it has
  // handled. The second has the objects that only we were keeping alive.
  void collect();
  void on_wake();

  // In spinning.cpp. `new_spinning_future` is None if the loop does not show what is ready.
  void allow_spinning(nb::object schedule_turn, nb::object ready_callbacks,
                      nb::object new_spinning_future);
  void each_turn();
  void spin_in_await(const Ticket& ticket);

  nb::list tickets() const;
  const Ticket* oldest() const { return oldest_; }
  std::uint64_t oldest_id() const;
  std::uint64_t newest_id() const { return newest_ ? newest_->serial : 0; }
  // Closes the descriptor, and breaks the references that would keep the runtime alive.
  void detach();

  Pump& pump() const { return *shared->pump; }

  const std::shared_ptr<SharedState> shared;
  bool fast_path = false;

 private:
  template <class Prepare>
  Inbox::Entry* draft_fast_path(nb::handle priority, Prepare prepare);
  nb::object post(Inbox::Entry& entry, nb::handle keep, nb::handle plan);
  void address(Inbox::Entry& entry, nb::handle external, std::uint64_t check);
  void read_external(nb::handle external, std::vector<External>& handles);

  void resolve_early();
  void unlink(Ticket& ticket);
  bool take_messages();
  void deliver(Ticket& ticket, CallbackBatch* batch);
  void release_external();

  void schedule_turn();
  bool should_follow_busy_loop() const;
  bool spin_until(Nanoseconds deadline);
  std::size_t ready_callbacks() const;

  const std::size_t max_pending_;
  nb::object new_future_, running_loop_, loop_, on_collected_, device_key_, caller_streams_;
  nb::object schedule_turn_, ready_callbacks_, new_spinning_future_;
  bool turn_scheduled_ = false;
  SpinPolicy spin_policy_;
  Work spare_work_;  // only for its buffers
  std::vector<Message> messages_;
  nb::list for_python_, last_references_;  // until on_collected has returned
  std::size_t resolved_early_ = 0;         // and still counted as pending
  std::size_t launches_since_collect_ = 0;
  std::map<void*, nb::object> external_owners_;  // alive until the pump is done with their handles
  Ticket* oldest_ = nullptr;
  Ticket* newest_ = nullptr;
  std::uint64_t serial_ = 0;
  bool on_default_stream_ = false;  // the last submission was, so the next probably is
};

// In captured.cpp. `keep` begins with a call's NumPy arguments, and then the arrays of its result.
bool add_row_arrays(Work& work, nb::handle keep);

inline nb::object call(nb::handle function) {
  PyObject* result = PyObject_CallNoArgs(function.ptr());
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace aiogpu

// The pump as the event loop's thread sees it. A plain launch and its completion pass through
// here without running any of aiogpu's Python; everything else is handed to _runtime.
#pragma once

#include <map>

#include "plan.hpp"
#include "spin_policy.hpp"
#include "ticket.hpp"

namespace aiogpu {

class Frontend {
 public:
  Frontend(const PumpOptions& options, std::size_t max_pending, nb::object new_future,
           nb::object running_loop);
  Frontend(const Frontend&) = delete;

  void start(std::shared_ptr<StreamStock> streams, nb::object device_key,
             nb::object caller_streams);
  void allow_spinning(nb::object schedule_spin, nb::object new_spinning_future,
                      nb::object spin_in_await);

  // These two return None, having done nothing, unless all is plainly right and there is room.
  nb::object launch(nb::handle kernel, nb::handle args, nb::handle size, nb::handle grid,
                    nb::handle block, nb::handle shared, nb::handle priority);
  nb::object replay(const Work& work, nb::handle keep, nb::handle result, nb::handle priority);

  nb::object submit(Work& work, nb::handle keep, int priority, const nb::list& needs,
                    nb::handle external, bool held, const Ticket* lease);
  void amend(Ticket& ticket, Work& work);
  void resume(Ticket& ticket, Verdict verdict, Address scratch, nb::handle external);

  // Resolves the futures of work that simply finished. Returns None if that was all, and else the
  // messages for Python to handle with the objects that only we were keeping alive.
  nb::object collect();
  // Waits a few microseconds for work that is about to finish. If it did, `collect` must follow.
  bool spin(bool inside_await);
  bool should_spin_again() { return spin_policy_.end_turn(shared->pending); }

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
  Inbox::Entry* draft_fast_path(nb::handle priority);
  nb::object post(Inbox::Entry& entry, nb::handle keep, nb::handle plan);
  void address(Inbox::Entry& entry, nb::handle external, std::uint64_t check);
  void read_external(nb::handle external, std::vector<External>& handles);
  // In delivery.cpp, as is `collect`.
  // A future that is done before anyone waits for it spares asyncio a callback, so a long run of
  // launches resolves some as it goes. Whatever needs Python is left to `collect`.
  void resolve_early();
  void unlink(Ticket& ticket);
  void deliver(Ticket& ticket, nb::list& events, nb::list& last_references);
  void release_external(nb::list& last_references);

  const std::size_t max_pending_;
  nb::object new_future_, running_loop_, loop_, device_key_, caller_streams_;
  nb::object schedule_spin_, new_spinning_future_;
  SpinPolicy spin_policy_;
  std::vector<Message> messages_;
  nb::list early_references_;
  std::size_t early_pending_ = 0;
  std::size_t launches_since_collect_ = 0;
  std::map<void*, nb::object> external_owners_;  // alive until the pump is done with their handles
  Ticket* oldest_ = nullptr;
  Ticket* newest_ = nullptr;
  std::uint64_t serial_ = 0;
  bool on_default_stream_ = false;  // the last submission was, so the next probably is
};

}  // namespace aiogpu

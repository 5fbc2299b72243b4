// The pump as the event loop's thread sees it. A plain launch and its completion pass through
// here without running any of aiogpu's Python; everything else is handed to _scheduler.
#pragma once

#include <map>

#include "plan.hpp"
#include "statistics.hpp"
#include "ticket.hpp"

namespace aiogpu {

class Frontend {
 public:
  Frontend(const PumpOptions& options, std::size_t max_pending, std::size_t trace_capacity,
           nb::object new_future, nb::object running_loop);
  Frontend(const Frontend&) = delete;

  void start(std::shared_ptr<Resources> resources, nb::object device_key, nb::object caller_streams,
             nb::object schedule_peek);

  // Returns None, having done nothing, unless the launch is plainly right and there is room.
  nb::object launch(nb::handle kernel, nb::handle args, nb::handle size, nb::handle grid,
                    nb::handle block, nb::handle shared, nb::handle priority);
  nb::object submit(Work& work, nb::handle keep, int priority, nb::handle needs, nb::handle foreign,
                    bool held, const Ticket* lease);
  void amend(Ticket& ticket, Work& work);
  void resume(Ticket& ticket, Verdict verdict, Address scratch, nb::handle foreign);

  // Resolves the futures of work that simply finished. Returns None if that was all, and else the
  // notices for Python to handle with the objects that only we were keeping alive.
  nb::object collect();
  // Waits a few microseconds for work that is about to finish. Call `collect` after it.
  void peek();
  bool should_peek_again();

  nb::list tickets() const;
  const Ticket* oldest() const { return oldest_; }
  std::uint64_t oldest_id() const;
  std::uint64_t newest_id() const { return newest_ ? newest_->ref.id : 0; }
  // Closes the descriptor, and breaks the references that would keep the runtime alive.
  void detach();

  Pump& pump() const { return *ledger->pump; }

  const std::shared_ptr<Ledger> ledger;
  Statistics statistics;
  bool fast_path = false;

 private:
  nb::object enqueue(nb::handle keep, nb::handle plan);
  void read_foreign(nb::handle foreign);
  void add_need(const Ticket& ticket);
  void deliver(Ticket& ticket, nb::list& events, nb::list& orphans);
  void release_foreign(nb::list& orphans);

  const std::size_t max_pending_;
  nb::object new_future_, running_loop_, loop_, device_key_, caller_streams_, schedule_peek_;
  Submission submission_;
  std::vector<Notice> notices_;
  std::map<void*, nb::object> foreign_owners_;  // alive until the pump is done with their handles
  Ticket* oldest_ = nullptr;
  Ticket* newest_ = nullptr;
  Nanoseconds peek_patience_ = 0;  // not 0 while a peek is scheduled
  bool peek_paid_off_ = false;
};

}  // namespace aiogpu

// The pump as the event loop's thread sees it. A plain launch passes through here without running
// any of aiogpu's Python; everything else is prepared by _runtime and then submitted.
#pragma once

#include "futures.hpp"
#include "plan.hpp"
#include "reports.hpp"
#include "spinner.hpp"

namespace aiogpu {

class Frontend {
 public:
  Frontend(const PumpOptions& options, std::size_t max_pending, nb::object new_future,
           nb::object running_loop, nb::object on_collected, bool runs_callbacks);
  Frontend(const Frontend&) = delete;

  void start(std::shared_ptr<StreamStock> streams, nb::object device_key,
             nb::object caller_streams);
  // Closes the descriptor, and breaks the references that would keep the runtime alive.
  void detach();

  // These two return None, having done nothing, unless all is plainly right and there is room.
  nb::object launch(nb::handle kernel, nb::handle args, nb::handle size, nb::handle grid,
                    nb::handle block, nb::handle shared, nb::handle priority);
  nb::object replay(const Work& steps, nb::handle keep, nb::handle result, nb::handle priority);

  // The two halves of a fast path. No Python may run between them: it could launch in its turn, and
  // take the draft. What has to run some belongs in `bind`, which fills in the work or declines.
  template <class Bind>
  Inbox::Entry* draft_fast_path(nb::handle priority, Bind bind);
  nb::object post(Inbox::Entry& entry, nb::handle keep, nb::handle plan, nb::handle result = {},
                  nb::handle on_grant = {}, nb::handle build_result = {});

  nb::object submit(Work& work, nb::handle keep, int priority, const nb::list& needs,
                    nb::handle external, bool held, const Ticket* lease);
  void amend(Ticket& ticket, Work& work);
  void resume(Ticket& ticket, Verdict verdict, Address scratch, nb::handle external);

  Pump& pump() const { return *shared->pump; }

  const std::shared_ptr<SharedState> shared;
  FutureMaker futures;
  Collector collector;
  Spinner spinner;
  Reports reports;
  bool fast_path = false;

 private:
  bool admits_fast_path(nb::handle priority_name, Priority& priority);
  void address(Inbox::Entry& entry, nb::handle external, std::uint64_t check);
  void read_external(nb::handle external, std::vector<External>& handles);

  const std::size_t max_pending_;
  nb::object running_loop_, loop_, device_key_, caller_streams_;
  std::unique_ptr<Work> spare_work_;  // only for its buffers
  bool on_default_stream_ = false;    // the last submission was, so the next probably is
};

template <class Bind>
Inbox::Entry* Frontend::draft_fast_path(nb::handle priority_name, Bind bind) {
  Priority priority;
  if (!admits_fast_path(priority_name, priority)) return nullptr;
  const std::uint64_t check = on_default_stream_ ? pump().request_check() : 0;
  auto spare = spare_work_ ? std::move(spare_work_) : std::make_unique<Work>();
  Work& work = *spare;
  work.clear();
  Inbox::Entry* entry = nullptr;
  if (bind(work)) {
    const nb::object external = call(caller_streams_);
    entry = &pump().draft();
    entry->priority = priority;
    address(*entry, external, check);
    std::swap(entry->work, work);
  }
  work.written.reset();
  spare_work_ = std::move(spare);
  return entry;
}

}  // namespace aiogpu

// The operations that have been submitted and not yet collected, oldest first.
#pragma once

#include "common.hpp"

namespace aiogpu {

struct Ticket;

class PendingWork {
 public:
  void add(Ticket& ticket);
  void remove(Ticket& ticket);

  Ticket* oldest() const { return oldest_; }
  // These are 0 if there is none.
  std::uint64_t oldest_id() const;
  std::uint64_t newest_id() const;
  nb::list tickets() const;

  std::size_t count = 0;  // towards max_pending, which leaves out leases and cancelled work
  bool watched = false;   // a task waits for room or for a drain, so Python hears of each change

 private:
  Ticket* oldest_ = nullptr;
  Ticket* newest_ = nullptr;
  std::uint64_t last_id_ = 0;
};

void define_pending(nb::module_& module);

}  // namespace aiogpu

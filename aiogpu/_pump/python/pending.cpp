#include "pending.hpp"

#include "ticket.hpp"

namespace aiogpu {

void PendingWork::add(Ticket& ticket) {
  ticket.serial = ++last_id_;
  ticket.counted = true;
  ++count;
  ticket.older = std::exchange(newest_, &ticket);
  (ticket.older ? ticket.older->newer : oldest_) = &ticket;
}

void PendingWork::remove(Ticket& ticket) {
  ticket.reaped = true;
  (ticket.older ? ticket.older->newer : oldest_) = ticket.newer;
  (ticket.newer ? ticket.newer->older : newest_) = ticket.older;
}

// Passes over internal operations: a leased stream, for one, ends only when its user says so.
std::uint64_t PendingWork::oldest_id() const {
  const Ticket* ticket = oldest_;
  while (ticket && ticket->internal) ticket = ticket->newer;
  return ticket ? ticket->serial : 0;
}

std::uint64_t PendingWork::newest_id() const { return newest_ ? newest_->serial : 0; }

nb::list PendingWork::tickets() const {
  nb::list all;
  for (const Ticket* ticket = oldest_; ticket; ticket = ticket->newer) {
    all.append(nb::handle(ticket->object));
  }
  return all;
}

void define_pending(nb::module_& module) {
  nb::class_<PendingWork>(module, "PendingWork")
      .def("tickets", &PendingWork::tickets)
      .def("__contains__",
           [](const PendingWork& self, const Ticket& ticket) {
             return !ticket.reaped && &ticket.shared->pending == &self;
           })
      .def_prop_ro("oldest_id", &PendingWork::oldest_id)
      .def_prop_ro("newest_id", &PendingWork::newest_id)
      .def_ro("count", &PendingWork::count)
      .def_rw("watched", &PendingWork::watched);
}

}  // namespace aiogpu

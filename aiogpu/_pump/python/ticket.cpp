#include "ticket.hpp"

#include <nanobind/stl/string.h>

#include <utility>

namespace aiogpu {
namespace {

const char* name_of(State state) {
  constexpr const char* kNames[] = {"queued", "running", "finished", "dropped", "failed"};
  return kNames[static_cast<int>(state)];
}

// A property that reads as None while it is unset.
template <nb::object Ticket::* Field>
void define_optional(nb::class_<Ticket>& type, const char* name) {
  type.def_prop_rw(
      name, [](const Ticket& ticket) { return ticket.*Field ? ticket.*Field : nb::none(); },
      [](Ticket& ticket, nb::object value) { ticket.*Field = std::move(value); },
      nb::for_setter(nb::arg("value").none()));
}

}  // namespace

Progress Ticket::progress() const {
  if (reaped || shared->inherited()) return outcome;
  return shared->pump->with_scheduler([&](Scheduler&) { return progress_unlocked(); });
}

void Ticket::cancel() {
  if (reaped || shared->inherited() || std::exchange(cancel_requested, true)) return;
  lose_step();
  Pump& pump = *shared->pump;
  pump.with_scheduler([&](Scheduler& scheduler) {
    scheduler.cancel(ref);
    pump.counters.add_cancellation(label, tag);
  });
  uncount();
  if (shared->pending.watched) pump.outbox.alert();
}

void Ticket::lose_step() {
  if (slot) shared->pump->with_scheduler([&](Scheduler&) { slot->lose(ref.id); });
}

void define_ticket(nb::module_& module) {
  nb::enum_<Cause>(module, "Cause")
      .value("NONE", Cause::kNone)
      .value("REFUSED", Cause::kRefused)
      .value("CLIENT", Cause::kClient)
      .value("DEPENDENCY_FAILED", Cause::kDependencyFailed)
      .value("DEPENDENCY_DROPPED", Cause::kDependencyDropped)
      .value("UNWRITTEN", Cause::kUnwritten)
      .value("HOST_ARRAY_CHANGED", Cause::kHostArrayChanged)
      .value("BAD_VALUE", Cause::kBadValue)
      .value("STEP_LOST", Cause::kStepLost)
      .value("FAULT", Cause::kFault)
      .value("CLOSED", Cause::kClosed);

  // Reusing an instance spares two updates of nanobind's table of all instances.
  nb::class_<Ticket> type(module, "Ticket", nb::pooled(1024));
  type.def("cancel", &Ticket::cancel)
      .def("lose_step", &Ticket::lose_step)
      .def("uncount", &Ticket::uncount)
      .def_prop_ro("id", [](const Ticket& ticket) { return ticket.serial; })
      .def_prop_ro("label", [](const Ticket& ticket) { return ticket.label->text; })
      .def_prop_ro("tag", [](const Ticket& ticket) { return ticket.tag ? *ticket.tag : ""; })
      .def_prop_ro("state", [](const Ticket& ticket) { return name_of(ticket.progress().state); })
      .def_prop_ro("progress",
                   [](const Ticket& ticket) {
                     const Progress p = ticket.progress();
                     return nb::make_tuple(name_of(p.state), p.submitted_at, p.started_at,
                                           p.settled_at, p.device_time, p.lane);
                   })
      .def_ro("granted", &Ticket::granted)
      .def_ro("reaped", &Ticket::reaped)
      .def_prop_ro("cause", [](const Ticket& ticket) { return ticket.failure.cause; })
      .def_prop_ro("status", [](const Ticket& ticket) { return ticket.failure.status; })
      .def_prop_ro("culprit",
                   [](const Ticket& ticket) {
                     return (ticket.failure.culprit ? ticket.failure.culprit : ticket.label)->text;
                   })
      .def_ro("incomplete", &Ticket::incomplete)
      .def_ro("cancel_requested", &Ticket::cancel_requested)
      .def_rw("internal", &Ticket::internal)
      .def_prop_rw(
          "repeats", [](const Ticket& ticket) { return ticket.stamp.repeats; },
          [](Ticket& ticket, int count) { ticket.stamp.repeats = count; });
  define_optional<&Ticket::future>(type, "future");
  define_optional<&Ticket::keep>(type, "keep");
  define_optional<&Ticket::plan>(type, "plan");
  define_optional<&Ticket::result>(type, "result");
  define_optional<&Ticket::build_result>(type, "build_result");
  define_optional<&Ticket::error>(type, "error");
  define_optional<&Ticket::on_grant>(type, "on_grant");
  define_optional<&Ticket::listeners>(type, "listeners");
}

}  // namespace aiogpu

// Copies the pump's counters out under its lock, and turns them into tuples for Python.
#include "reports.hpp"

#include <nanobind/stl/string.h>

namespace aiogpu {
namespace {

nb::tuple counters(Reports& reports, bool reset) {
  Pump& pump = reports.pump();
  const Counters all = pump.with_scheduler(
      [&](Scheduler&) { return reset ? std::exchange(pump.counters, {}) : pump.counters; });
  const auto times = [](const Durations& each) {
    return nb::make_tuple(each.count, each.total, each.least, each.most);
  };
  const auto named = [&](const std::string& name, const Counters::Row& row) {
    return nb::make_tuple(name, row.launches, row.failures, row.cancellations, times(row.total),
                          times(row.queued), times(row.device));
  };
  nb::list rows, tags;
  for (const auto& [label, row] : all.rows) rows.append(named(label->text, row));
  for (const auto& [tag, row] : all.tags) tags.append(named(tag, row));
  return nb::make_tuple(rows, tags, all.uploaded, all.downloaded, all.copied);
}

nb::list trace(Reports& reports) {
  Pump& pump = reports.pump();
  const auto entries = pump.with_scheduler([&](Scheduler&) { return pump.trace.entries; });
  nb::list rows;
  for (const auto& [serial, label, tag, p] : entries) {
    rows.append(nb::make_tuple(serial, label->text, tag ? *tag : "", static_cast<int>(p.state),
                               p.submitted_at, p.started_at, p.settled_at, p.device_time, p.lane));
  }
  return rows;
}

nb::list lane_counters(Reports& reports, bool reset) {
  std::vector<LaneCounters> all;
  reports.pump().with_scheduler([&](Scheduler& scheduler) {
    for (Lane& lane : scheduler.lanes()) {
      all.push_back({lane.index, lane.reserved, !lane.idle(), lane.operations, lane.busy_time});
      if (reset) lane.operations = lane.busy_time = 0;
    }
  });
  nb::list rows;
  for (const auto& [index, reserved, busy, operations, busy_time] : all) {
    rows.append(nb::make_tuple(index, reserved, busy, operations, busy_time));
  }
  return rows;
}

// (queued, running, running although cancelled)
nb::tuple count_states(Reports& reports) {
  std::size_t queued = 0, running = 0, abandoned = 0;
  reports.pump().with_scheduler([&](Scheduler&) {
    for (const Ticket* ticket = reports.shared.pending.oldest(); ticket; ticket = ticket->newer) {
      const State state = ticket->progress_unlocked().state;
      queued += state == State::kQueued;
      running += state == State::kRunning;
      abandoned += state == State::kRunning && ticket->cancel_requested;
    }
  });
  return nb::make_tuple(queued, running, abandoned);
}

// (status, names of what was running), or None.
nb::object fault(Reports& reports) {
  const auto [failure, labels] = reports.pump().with_scheduler([](Scheduler& scheduler) {
    return std::pair(scheduler.halted(), scheduler.running_at_halt());
  });
  if (failure.cause != Cause::kFault) return nb::none();
  nb::list names;
  for (const Label* label : labels) names.append(label->text);
  return nb::make_tuple(failure.status, names);
}

}  // namespace

void define_reports(nb::module_& module) {
  nb::class_<Reports>(module, "Reports")
      .def("counters", counters)
      .def("trace", trace)
      .def("lane_counters", lane_counters)
      .def("count_states", count_states)
      .def("fault", fault)
      .def_prop_ro("wakes", [](Reports& self) { return self.pump().outbox.wakes(); });
}

}  // namespace aiogpu

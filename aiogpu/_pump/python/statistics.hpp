// Counters, added up as operations are reaped.
#pragma once

#include <nanobind/stl/string.h>

#include <deque>
#include <unordered_map>

#include "ticket.hpp"

namespace aiogpu {

class Statistics {
 public:
  explicit Statistics(std::size_t trace_capacity) : trace_capacity_(trace_capacity) {}

  void add(const Operation& operation, const Ticket& ticket) {
    const Progress& progress = ticket.outcome;
    const Work& work = operation.work;
    Counters& counters = counters_[work.label];
    counters.cancellations += ticket.cancel_requested;
    counters.failures += progress.state == State::kFailed;
    if (trace_capacity_ > 0 && progress.lane >= 0) {
      if (trace_.size() == trace_capacity_) trace_.pop_front();
      trace_.push_back({ticket.ref.id, work.label, progress});
    }
    if (progress.state != State::kFinished) return;

    ++counters.launches;
    counters.total.add(progress.settled_at - progress.submitted_at);
    if (progress.started_at) counters.queued.add(progress.started_at - progress.submitted_at);
    if (progress.device_time >= 0) counters.device.add(progress.device_time);
    for (const Transfer& each : work.uploads) uploaded_ += each.host.bytes;
    if (!operation.incomplete) {
      for (const Transfer& each : work.downloads) downloaded_ += each.host.bytes;
    }
    for (const Command& command : work.commands) {
      if (const auto* copy = std::get_if<Copy>(&command)) copied_ += copy->bytes;
      const auto* launch = std::get_if<Launch>(&command);
      if (launch && launch->kernel->label != work.label)
        ++counters_[launch->kernel->label].launches;
    }
  }

  nb::tuple snapshot() const {
    nb::list rows;
    for (const auto& [label, each] : counters_) {
      rows.append(nb::make_tuple(label->text, each.launches, each.failures, each.cancellations,
                                 each.total.tuple(), each.queued.tuple(), each.device.tuple()));
    }
    return nb::make_tuple(rows, uploaded_, downloaded_, copied_);
  }

  nb::list trace() const {
    nb::list rows;
    for (const auto& [id, label, p] : trace_) {
      rows.append(nb::make_tuple(id, label->text, static_cast<int>(p.state), p.submitted_at,
                                 p.started_at, p.settled_at, p.device_time, p.lane));
    }
    return rows;
  }

  // The trace is not a counter, and stays.
  void reset() {
    counters_.clear();
    uploaded_ = downloaded_ = copied_ = 0;
  }

 private:
  struct Durations {
    std::uint64_t count = 0;
    double total = 0;  // summed queue times can outgrow 64 bits of nanoseconds
    Nanoseconds least = 0, most = 0;

    void add(Nanoseconds duration) {
      least = count++ == 0 ? duration : std::min(least, duration);
      most = std::max(most, duration);
      total += static_cast<double>(duration);
    }
    nb::tuple tuple() const { return nb::make_tuple(count, total, least, most); }
  };

  struct Counters {
    std::uint64_t launches = 0, failures = 0, cancellations = 0;
    Durations total, queued, device;
  };

  struct TraceEntry {
    std::uint64_t id;
    const Label* label;
    Progress progress;
  };

  std::size_t trace_capacity_;
  std::unordered_map<const Label*, Counters> counters_;
  std::deque<TraceEntry> trace_;
  std::uint64_t uploaded_ = 0, downloaded_ = 0, copied_ = 0;
};

}  // namespace aiogpu

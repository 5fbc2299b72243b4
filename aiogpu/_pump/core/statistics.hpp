// Counters and a bounded trace, added to as operations settle.
#pragma once

#include <deque>
#include <unordered_map>

#include "client_record.hpp"

namespace aiogpu {

struct Durations {
  std::uint64_t count = 0;
  double total = 0;  // summed queue times can outgrow 64 bits of nanoseconds
  Nanoseconds least = 0, most = 0;

  void add(Nanoseconds duration) {
    least = count++ == 0 ? duration : std::min(least, duration);
    most = std::max(most, duration);
    total += static_cast<double>(duration);
  }
};

struct Counters {
  struct Row {
    std::uint64_t launches = 0, failures = 0, cancellations = 0;
    Durations total, queued, device;
  };

  std::unordered_map<const Label*, Row> rows;
  std::uint64_t uploaded = 0, downloaded = 0, copied = 0;

  void add(const Work& work, const ClientRecord& record) {
    const Progress& progress = record.outcome;
    Row& row = rows[work.label];
    row.failures += progress.state == State::kFailed;
    if (progress.state != State::kFinished) return;

    ++row.launches;
    row.total.add(progress.settled_at - progress.submitted_at);
    if (progress.started_at) row.queued.add(progress.started_at - progress.submitted_at);
    if (progress.device_time >= 0) row.device.add(progress.device_time);
    for (const Transfer& each : work.uploads) uploaded += each.host.bytes;
    if (!record.incomplete) {
      for (const Transfer& each : work.downloads) downloaded += each.host.bytes;
    }
    for (const Command& command : work.commands) {
      if (const auto* copy = std::get_if<Copy>(&command)) copied += copy->bytes;
      const auto* launch = std::get_if<Launch>(&command);
      if (launch && launch->kernel->label != work.label) ++rows[launch->kernel->label].launches;
    }
  }
};

struct Trace {
  struct Entry {
    std::uint64_t serial;
    const Label* label;
    Progress progress;
  };

  std::size_t capacity;
  std::deque<Entry> entries;

  void add(const Work& work, const ClientRecord& record) {
    if (capacity == 0 || record.outcome.lane < 0) return;
    if (entries.size() == capacity) entries.pop_front();
    entries.push_back({record.serial, work.label, record.outcome});
  }
};

}  // namespace aiogpu

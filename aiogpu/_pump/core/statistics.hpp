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

    void add(const Progress& progress) {
      failures += progress.state == State::kFailed;
      if (progress.state != State::kFinished) return;
      ++launches;
      total.add(progress.settled_at - progress.submitted_at);
      if (progress.started_at) queued.add(progress.started_at - progress.submitted_at);
      if (progress.device_time >= 0) device.add(progress.device_time);
    }
  };

  // Tags may come from a service's clients, so there may be any number. Later ones share a row.
  static constexpr std::size_t kMaxTags = 100;

  std::unordered_map<const Label*, Row> rows;
  std::unordered_map<std::string, Row> tags;
  std::uint64_t uploaded = 0, downloaded = 0, copied = 0;

  // Null for untagged work, and for aiogpu's own, whose labels end in "()".
  Row* row_of_tag(const Label* label, const Tag& tag) {
    if (!tag || (label->text.size() > 2 && label->text.rfind("()") == label->text.size() - 2)) {
      return nullptr;
    }
    return &tags[tags.size() < kMaxTags || tags.count(*tag) ? *tag : "(other)"];
  }

  void add_cancellation(const Label* label, const Tag& tag) {
    ++rows[label].cancellations;
    if (Row* row = row_of_tag(label, tag)) ++row->cancellations;
  }

  void add(const Work& work, const ClientRecord& record) {
    rows[work.label].add(record.outcome);
    if (Row* row = row_of_tag(work.label, record.tag)) row->add(record.outcome);
    if (record.outcome.state != State::kFinished || work.is_call()) return;

    const auto total = [&](const Transfer& each, std::uint64_t& usual) -> std::uint64_t& {
      return work.kind == WorkKind::kRequest && each.device ? copied : usual;
    };
    for (const Transfer& each : work.uploads) total(each, uploaded) += each.host.bytes;
    if (!record.incomplete) {
      for (const Transfer& each : work.downloads) total(each, downloaded) += each.host.bytes;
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
    Tag tag;
    Progress progress;
  };

  std::size_t capacity;
  std::deque<Entry> entries;

  void add(const Work& work, const ClientRecord& record) {
    if (capacity == 0 || record.outcome.lane < 0) return;
    if (entries.size() == capacity) entries.pop_front();
    entries.push_back({record.serial, work.label, record.tag, record.outcome});
  }
};

}  // namespace aiogpu

#include "host_arguments.hpp"

#include <string_view>

namespace aiogpu {
namespace {

// A sample is a cache line. The loop's thread takes them, and each may be a cache miss.
constexpr std::size_t kSampleBytes = 64, kBytesPerSample = 4096;
constexpr std::size_t kFewestSamples = 8, kMostSamples = 256;

bool equals(const HostView& view, std::size_t offset, std::size_t count, const std::byte* packed) {
  std::byte piece[1024];
  for (std::size_t done = 0; done < count; done += sizeof piece) {
    const std::size_t bytes = std::min(sizeof piece, count - done);
    view.gather(offset + done, bytes, piece);
    if (std::memcmp(piece, packed + done, bytes) != 0) return false;
  }
  return true;
}

}  // namespace

std::uint64_t fingerprint_of(const HostView& view) {
  const std::size_t lines = (view.bytes + kSampleBytes - 1) / kSampleBytes;
  const std::size_t samples =
      std::min(lines, std::clamp(view.bytes / kBytesPerSample, kFewestSamples, kMostSamples));
  std::byte taken[kMostSamples * kSampleBytes];
  std::size_t size = 0;
  for (std::size_t i = 0; i < samples; ++i) {
    // Uneven steps, or the samples could all fall in one column of a picture.
    const std::size_t first = i * lines / samples, choices = (i + 1) * lines / samples - first;
    const std::size_t line = i + 1 == samples ? lines - 1 : first + i * 2'654'435'761 % choices;
    const std::size_t bytes = std::min(kSampleBytes, view.bytes - line * kSampleBytes);
    view.gather(line * kSampleBytes, bytes, taken + size);
    size += bytes;
  }
  return std::hash<std::string_view>{}({reinterpret_cast<const char*>(taken), size});
}

bool HostArgument::is_intact() const {
  if (!is_superseded()) return fingerprint_of(live) == fingerprint;
  return !writes->has_one_view || fingerprint_of(live) == writes->fingerprint;
}

void HostArgument::write(std::size_t offset, std::size_t count, std::byte* packed) {
  if (uses_snapshot && equals(snapshot, offset, count, packed)) return;
  __atomic_store_n(&has_new_values, true, __ATOMIC_RELAXED);
  if (!was_changed) live.scatter(offset, count, packed);
}

void HostArguments::choose_sources(Work& work) {
  for (HostArgument& each : all) each.uses_snapshot = each.snapshot.data && !each.is_superseded();
  for (Transfer& each : work.uploads) {
    if (each.argument && each.argument->uses_snapshot) each.host = each.argument->snapshot;
  }
}

bool HostArguments::sources_are_intact() const {
  return std::all_of(all.begin(), all.end(), [](const HostArgument& each) {
    if (each.is_value) return !each.is_superseded();
    return !each.is_read || each.uses_snapshot || each.has_new_values || each.is_intact();
  });
}

void HostArguments::check_targets() {
  for (HostArgument& each : all) {
    if (each.is_written && !each.has_new_values) each.was_changed = !each.is_intact();
    each.has_new_values |= each.written_unseen;
  }
}

bool HostArguments::finish_writing() {
  bool all_written = true;
  for (HostArgument& each : all) {
    if (!each.has_new_values) continue;
    all_written &= !each.was_changed;
    if (each.was_changed) continue;
    if (each.writes->has_one_view) each.writes->fingerprint = fingerprint_of(each.live);
    for (HostWrites* writes = each.writes.get(); writes; writes = writes->merged_into) {
      ++writes->count;
    }
  }
  return all_written;
}

}  // namespace aiogpu

#include "lender.hpp"

#include <unordered_map>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace aiogpu {
namespace {

constexpr std::size_t kAlignment = 64;
// Copying a separate run of a view takes as long as copying this many more bytes would.
constexpr std::size_t kCostOfRun = 64;
constexpr std::size_t kMostSpares = 1024;  // of one capacity

std::size_t round_up(std::size_t bytes, std::size_t step) {
  return (bytes + step - 1) / step * step;
}

// Four steps to a power of two, so that few sizes are kept and little is wasted.
std::size_t capacity_for(std::size_t bytes) {
  std::size_t step = 256;
  while (8 * step < bytes) step *= 2;
  return round_up(bytes, step);
}

// A view with short runs and short gaps, such as a transposed one, is quicker to copy gaps and all.
std::size_t cost_of_packing(const HostView& view) {
  return view.bytes + view.bytes / view.run * kCostOfRun;
}

// 0 if the array is not to be copied.
std::size_t snapshot_bytes(const Transfer& upload) {
  const HostView& view = upload.host;
  if (upload.sharing != Sharing::kCopied || !view.bytes || view.bytes > kLargestSnapshot) return 0;
  const std::size_t extent = view.extent().second, packing = cost_of_packing(view);
  if (std::min(extent, packing) > 4 * kLargestSnapshot) return 0;
  return round_up(extent <= packing ? extent : view.bytes, kAlignment);
}

// A large snapshot is next read by another core, so it need not pass through this one's cache.
void copy_bytes(std::byte* target, const std::byte* source, std::size_t bytes) {
  std::size_t done = 0;
#ifdef __SSE2__
  constexpr std::size_t kLarge = 128 * 1024, kPrefetchDistance = 2048;
  for (; bytes >= kLarge && done + kAlignment <= bytes; done += kAlignment) {
    __builtin_prefetch(source + std::min(done + kPrefetchDistance, bytes - 1), 0, 2);
    for (std::size_t at = done; at < done + kAlignment; at += sizeof(__m128i)) {
      const __m128i part = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + at));
      _mm_stream_si128(reinterpret_cast<__m128i*>(target + at), part);
    }
  }
  if (done > 0) _mm_sfence();
#endif
  std::memcpy(target + done, source + done, bytes - done);
}

HostView take_snapshot(const HostView& view, std::byte* target) {
  const auto [lowest, extent] = view.extent();
  if (extent > cost_of_packing(view)) {
    view.gather(0, view.bytes, target);
    return HostView::packed(target, view.bytes);
  }
  copy_bytes(target, lowest, extent);
  HostView snapshot = view;
  snapshot.data = target + (view.data - lowest);
  return snapshot;
}

// An array that has been copied, and that no pending work writes, needs no order.
void forget_read(Work& work, const HostView& view) {
  const auto [lowest, extent] = view.extent();
  const auto is_its = [begin = reinterpret_cast<Address>(lowest),
                       bytes = extent](const Access& each) {
    return each.mode == Mode::kRead && each.begin == begin && each.end == begin + bytes;
  };
  const auto found = std::find_if(work.accesses.begin(), work.accesses.end(), is_its);
  if (found != work.accesses.end()) work.accesses.erase(found);
}

bool is_shared(const Transfer& each) { return each.sharing != Sharing::kExclusive; }

HostArgument& add(HostArguments& arguments, const HostView& view,
                  std::shared_ptr<HostWrites> writes) {
  HostArgument& argument = arguments.all.emplace_back();
  argument.live = view;
  // Before the array is read, so that a write that is under way counts as a later one.
  if (writes) argument.writes_seen = writes->count;
  argument.writes = std::move(writes);
  argument.fingerprint = fingerprint_of(view);
  return argument;
}

}  // namespace

std::unique_ptr<HostArguments> Lender::lend(Work& work, bool placeholder) {
  if (work.by_value.empty() && std::none_of(work.uploads.begin(), work.uploads.end(), is_shared) &&
      std::none_of(work.downloads.begin(), work.downloads.end(), is_shared)) {
    return nullptr;
  }
  std::size_t wanted = 0;
  for (const Transfer& each : work.uploads) wanted += snapshot_bytes(each);
  auto arguments = with_room_for(wanted);
  arguments->all.reserve(work.uploads.size() + work.downloads.size() + work.by_value.size());

  for (const HostView& each : work.by_value) {
    if (auto writes = writes_to(each, false))
      add(*arguments, each, std::move(writes)).is_value = true;
  }
  for (Transfer& each : work.downloads) {
    if (!is_shared(each)) continue;
    each.argument = &add(*arguments, each.host, writes_to(each.host, true));
    each.argument->is_written = true;
    each.argument->writes->being_lent = each.argument;
  }
  std::size_t used = 0;
  for (Transfer& each : work.uploads) {
    if (!is_shared(each)) continue;
    auto writes = writes_to(each.host, false);
    const std::size_t bytes = snapshot_bytes(each);
    const bool fits = bytes > 0 && used + bytes <= arguments->capacity;
    if (writes && writes->being_lent && writes->being_lent->live == each.host) {
      each.argument = writes->being_lent;
    } else if (writes || placeholder || !fits) {
      each.argument = &add(*arguments, each.host, std::move(writes));
    }
    if (each.argument) each.argument->is_read = true;
    if (!fits) continue;
    if (!each.argument && work.kind == WorkKind::kRequest) forget_read(work, each.host);
    const HostView snapshot = take_snapshot(each.host, &arguments->snapshots[used]);
    (each.argument ? each.argument->snapshot : each.host) = snapshot;
    used += bytes;
  }
  for (HostArgument& each : arguments->all) {
    if (each.writes) each.writes->being_lent = nullptr;
  }
  if (!arguments->all.empty()) work.host_arguments = arguments.get();
  return arguments;
}

void Lender::transfer_to(Work& work, HostArguments& arguments) {
  std::unordered_multimap<const std::byte*, HostArgument*> by_address;
  for (HostArgument& each : arguments.all) by_address.emplace(each.live.data, &each);
  const auto match = [&](Transfer& transfer, bool HostArgument::* use) {
    auto [it, end] = by_address.equal_range(transfer.host.data);
    while (it != end && !(it->second->*use && it->second->live == transfer.host)) ++it;
    return transfer.argument = it == end ? nullptr : it->second;
  };
  // Work uses an array in another form if it overlaps others or keeps its gaps. It is then lent.
  std::unordered_map<const HostArgument*, HostView> snapshots;
  bool writes_unseen = false;
  for (Transfer& each : work.downloads) {
    writes_unseen |= is_shared(each) && !match(each, &HostArgument::is_written);
  }
  for (Transfer& each : work.uploads) {
    if (!match(each, &HostArgument::is_read) || each.sharing != Sharing::kCopied) continue;
    snapshots.emplace(each.argument, each.argument->snapshot);
  }
  for (const HostView& each : work.by_value) {
    auto [it, end] = by_address.equal_range(each.data);
    for (; it != end; ++it) it->second->is_value |= !snapshots.count(it->second);
  }
  for (HostArgument& each : arguments.all) {
    each.snapshot = snapshots[&each];
    each.written_unseen = writes_unseen && each.is_written;
  }
  work.host_arguments = &arguments;
}

std::shared_ptr<HostWrites> Lender::writes_to(const HostView& view, bool is_writer) {
  const auto [lowest, extent] = view.extent();
  Address begin = reinterpret_cast<Address>(lowest), end = begin + extent;
  std::shared_ptr<HostWrites> widest;
  std::size_t most_bytes = 0;
  auto it = written_.at_or_after(begin);
  for (const Address last = end; it != written_.end() && it->first < last;) {
    if (auto other = it->second.writes.lock()) {
      const std::size_t bytes = it->second.end - it->first;
      begin = std::min(begin, it->first), end = std::max(end, it->second.end);
      // The narrower joins the wider, which keeps the chains of merged ranges short.
      if (bytes > most_bytes) most_bytes = bytes, std::swap(other, widest);
      if (other) other->merged_into = (other->merged_owner = widest).get();
    }
    it = written_.erase(it);
  }
  if (widest) {
    if (!(widest->view == view)) widest->has_one_view = false;
  } else if (is_writer) {
    (widest = std::make_shared<HostWrites>())->view = view;
  } else {
    return nullptr;
  }
  written_.emplace_hint(it, begin, Written{end, widest});
  written_.sweep([](const Written& each) { return each.writes.expired(); });
  return widest;
}

// With no room at all if that would pass the budget.
std::unique_ptr<HostArguments> Lender::with_room_for(std::size_t bytes) {
  const std::size_t left = kSnapshotBudget - bytes_in_use_;
  std::size_t capacity = capacity_for(bytes);
  if (capacity > left) capacity = 0;
  std::unique_ptr<HostArguments> arguments;
  if (auto& spares = spare_[capacity]; !spares.empty()) {
    arguments = std::move(spares.back());
    spares.pop_back();
    spare_bytes_ -= capacity;
  } else {
    while (spare_bytes_ + capacity > left) free_spare();
    arguments = std::make_unique<HostArguments>();
    arguments->snapshots.reset(new std::byte[capacity]);
    arguments->capacity = capacity;
  }
  bytes_in_use_ += capacity;
  return arguments;
}

void Lender::take_back(std::unique_ptr<HostArguments> arguments) {
  constexpr std::size_t kMostArgumentsKept = 16;
  bytes_in_use_ -= arguments->capacity;
  auto& spares = spare_[arguments->capacity];
  if (spares.size() == kMostSpares || arguments->all.capacity() > kMostArgumentsKept) return;
  arguments->all.clear();
  spare_bytes_ += arguments->capacity;
  spares.push_back(std::move(arguments));
}

void Lender::free_spare() {
  const auto has_any = [](const auto& entry) { return !entry.second.empty(); };
  auto& [capacity, spares] = *std::find_if(spare_.rbegin(), spare_.rend(), has_any);
  spare_bytes_ -= capacity;
  spares.pop_back();
}

void Lender::trim() {
  spare_.clear();
  spare_bytes_ = 0;
}

}  // namespace aiogpu

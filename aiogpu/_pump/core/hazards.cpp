#include "hazards.hpp"

#include <algorithm>

namespace aiogpu {
namespace {

bool commute(Mode a, Mode b) { return a == b && (a == Mode::kRead || a == Mode::kAtomic); }

bool matters(Ref ref) {
  const Operation* operation = ref.get();
  return operation && (!operation->retired || operation->spoils_readers());
}

void prune(std::vector<Ref>& refs) {
  refs.erase(std::remove_if(refs.begin(), refs.end(), [](Ref ref) { return !matters(ref); }),
             refs.end());
}

}  // namespace

void Hazards::record(Ref operation, const Access& access, std::vector<Edge>& earlier) {
  // Nearly every access is to a whole buffer that has been seen before.
  auto it = segments_.find(access.begin);
  if (it != segments_.end() && it->second.end == access.end) {
    return visit(it->second, operation, access.mode, earlier);
  }

  if (segments_.size() >= sweep_at_) sweep();
  split_at(access.end);
  const auto first = split_at(access.begin);
  // Drop what is left of buffers that once lived here, so that the range is one segment again.
  for (it = first; it != segments_.end() && it->first < access.end;) {
    const auto& [end, latest, previous] = it->second;
    const bool dead = std::none_of(latest.operations.rbegin(), latest.operations.rend(), matters) &&
                      std::none_of(previous.operations.begin(), previous.operations.end(), matters);
    it = dead ? segments_.erase(it) : std::next(it);
  }

  it = segments_.lower_bound(access.begin);
  for (Address at = access.begin; at < access.end; at = (it++)->second.end) {
    if (it == segments_.end() || it->first > at) {
      const Address end = it == segments_.end() ? access.end : std::min(it->first, access.end);
      it = segments_.emplace_hint(it, at, Segment{end, {}, {}});
    }
    visit(it->second, operation, access.mode, earlier);
  }
}

void Hazards::visit(Segment& segment, Ref operation, Mode mode, std::vector<Edge>& earlier) {
  const auto follow = [&](Group& group) {
    const bool reads_output = mode != Mode::kOverwrite && group.mode != Mode::kRead;
    prune(group.operations);
    for (Ref ref : group.operations) {
      earlier.push_back({ref, reads_output ? Link::kReadsOutput : Link::kOrder});
    }
  };

  auto& peers = segment.latest.operations;
  if (commute(segment.latest.mode, mode)) {
    follow(segment.previous);
    if (peers.size() == peers.capacity()) {
      prune(peers);
      peers.reserve(2 * peers.size());  // so that pruning stays amortized
    }
  } else {
    // Readers in between order this access after the last writer, but do not pass on its failure.
    if (segment.latest.mode == Mode::kRead) follow(segment.previous);
    follow(segment.latest);
    std::swap(segment.previous, segment.latest);
    segment.latest.mode = mode;
    peers.clear();
  }
  peers.push_back(operation);
}

// Returns the first segment that starts at or after the address.
Hazards::Segments::iterator Hazards::split_at(Address address) {
  const auto after = segments_.lower_bound(address);
  if (after == segments_.begin()) return after;
  Segment& before = std::prev(after)->second;
  if (before.end <= address) return after;
  prune(before.latest.operations);
  const auto upper = segments_.emplace_hint(after, address, before);
  before.end = address;
  return upper;
}

void Hazards::sweep() {
  for (auto it = segments_.begin(); it != segments_.end();) {
    auto& [end, latest, previous] = it->second;
    prune(latest.operations);
    prune(previous.operations);
    const bool dead = latest.operations.empty() && previous.operations.empty();
    it = dead ? segments_.erase(it) : std::next(it);
  }
  constexpr std::size_t kWorkingSet = 4096;
  sweep_at_ = 2 * segments_.size() + kWorkingSet;
}

void Hazards::clear() {
  segments_.clear();
  sweep_at_ = 0;
}

bool launches_conflict(const Work& work) {
  // One launch that overlaps itself counts too, which only costs the batch its graph.
  std::vector<Access> sorted = work.accesses;
  std::sort(sorted.begin(), sorted.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  Access reach{0, 0, Mode::kRead};
  for (const Access& access : sorted) {
    if (access.begin < reach.end && !commute(access.mode, reach.mode)) return true;
    if (access.end > reach.end) reach = access;
  }
  return false;
}

}  // namespace aiogpu

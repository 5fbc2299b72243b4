#include "hazards.hpp"

#include <algorithm>

namespace aiogpu {
namespace {

// Order is exact up to this many segments under one access. So many edges are also cheaper than a
// junction, behind which nothing can be queued on a stream.
constexpr std::size_t kMany = 16;
// Bounds the edges that a segment can give its next writer at once.
constexpr std::size_t kMaxPeers = 256;
// Dead segments up to this number are kept, since most accesses are to buffers seen before.
constexpr std::size_t kWorkingSet = 4096;

bool commute(Mode a, Mode b) { return a == b && (a == Mode::kRead || a == Mode::kAtomic); }

bool exclusive(Mode mode) { return !commute(mode, mode); }

bool live(Ref ref) { return ref.get() && !ref.operation->retired; }

void prune(std::vector<Ref>& refs) {
  refs.erase(std::remove_if(refs.begin(), refs.end(), std::not_fn(live)), refs.end());
}

}  // namespace

bool Hazards::Segment::dead() const {
  return !live(gate) && std::none_of(peers.rbegin(), peers.rend(), live);
}

void Hazards::Segment::list_latest(std::vector<Ref>& latest) const {
  const std::size_t known = latest.size();
  std::copy_if(peers.begin(), peers.end(), std::back_inserter(latest), live);
  if (latest.size() == known && live(gate)) latest.push_back(gate);
}

Address Hazards::record(Ref operation, const Access& access, std::vector<Ref>& earlier) {
  current_ = operation;
  auto it = segments_.find(access.begin);
  if (it != segments_.end() && it->second.end == access.end) {
    visit(it->second, access.mode, earlier);
    return access.end;
  }

  if (segments_.size() > kWorkingSet) segments_.sweep(std::mem_fn(&Segment::dead));
  // Drop what is left of buffers that once lived here, so that the range is one segment again.
  Access part = access;
  std::size_t seen = 0, alive = 0;
  for (it = segments_.at_or_after(part.begin); it != segments_.end() && it->first < part.end;) {
    if (++seen > kMaxStep) {
      part.end = it->first;
    } else if (it->second.dead()) {
      it = segments_.erase(it);
    } else {
      ++alive, ++it;
    }
  }
  if (alive > 0) split_at(part.begin), split_at(part.end);
  exclusive(part.mode) || alive > kMany ? merge(part, earlier) : visit_each(part, earlier);
  return part.end;
}

void Hazards::visit(Segment& segment, Mode mode, std::vector<Ref>& earlier) {
  if (commute(segment.mode, mode)) {
    if (live(segment.gate)) earlier.push_back(segment.gate);
  } else {
    const std::size_t known = earlier.size();
    segment.list_latest(earlier);
    segment.gate = exclusive(mode) ? current_ : gate_after(earlier, known);
    segment.mode = mode;
    segment.peers.clear();
  }
  if (!exclusive(mode)) add_peer(segment.peers);
}

void Hazards::visit_each(const Access& access, std::vector<Ref>& earlier) {
  auto it = segments_.lower_bound(access.begin);
  for (Address at = access.begin; at < access.end; at = (it++)->second.end) {
    if (it == segments_.end() || it->first > at) {
      const Address end = it == segments_.end() ? access.end : std::min(it->first, access.end);
      it = segments_.emplace_hint(it, at, Segment{end, access.mode, {}, {}});
    }
    visit(it->second, access.mode, earlier);
  }
}

void Hazards::merge(const Access& access, std::vector<Ref>& earlier) {
  const std::size_t known = earlier.size();
  Segment merged{access.end, access.mode, {}, current_};
  auto it = segments_.lower_bound(access.begin);
  for (; it != segments_.end() && it->first < access.end; it = segments_.erase(it)) {
    const Segment& segment = it->second;
    if (commute(segment.mode, access.mode)) {
      if (live(segment.gate)) earlier.push_back(segment.gate);
      merged.peers.insert(merged.peers.end(), segment.peers.begin(), segment.peers.end());
    } else {
      segment.list_latest(earlier);
    }
  }
  if (!exclusive(access.mode)) {
    merged.gate = gate_after(earlier, known);
    condense(merged.peers, kMany);
    add_peer(merged.peers);
  }
  segments_.emplace_hint(it, access.begin, std::move(merged));
}

void Hazards::split_at(Address address) {
  const auto it = segments_.at_or_after(address);
  if (it == segments_.end() || it->first >= address) return;
  condense(it->second.peers, kMany);  // since both halves get a copy
  segments_.split_at(address);
}

void Hazards::add_peer(std::vector<Ref>& peers) {
  if (!peers.empty() && peers.back().id == current_.id) return;
  if (peers.size() == peers.capacity()) {
    condense(peers, kMaxPeers / 2);
    peers.reserve(2 * peers.size());  // so that this stays amortized
  }
  peers.push_back(current_);
}

// If there are more than `limit`, replaces them by a junction that follows them.
void Hazards::condense(std::vector<Ref>& peers, std::size_t limit) {
  prune(peers);
  if (peers.size() <= limit) return;
  const auto is_current = [this](Ref ref) { return ref.id == current_.id; };
  const auto others_end = std::remove_if(peers.begin(), peers.end(), is_current);
  const bool had_current = others_end != peers.end();
  peers.erase(others_end, peers.end());
  peers = std::vector<Ref>{join_(peers)};
  if (had_current) peers.push_back(current_);
}

// One operation that stands for all of `earlier` from `first` on, which the current one follows.
Ref Hazards::gate_after(const std::vector<Ref>& earlier, std::size_t first) {
  if (first == earlier.size()) return {};
  bool all_alike = true;
  for (std::size_t i = first; i < earlier.size(); ++i) {
    if (earlier[i].id == current_.id) return current_;
    all_alike &= earlier[i].id == earlier[first].id;
  }
  return all_alike ? earlier[first] : join_({earlier.begin() + first, earlier.end()});
}

bool Hazards::shrink() {
  if (segments_.empty()) return false;
  segments_.erase(segments_.begin());
  return true;
}

bool merge_if_independent(Work& work) {
  std::vector<Access> all = work.accesses;
  std::sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  std::size_t count = 0;
  for (const Access& next : all) {
    Access* const last = count > 0 ? &all[count - 1] : nullptr;
    // One launch that overlaps itself counts too, which only costs the batch its graph.
    if (last && next.begin < last->end && !commute(next.mode, last->mode)) return false;
    if (last && next.begin <= last->end && next.mode == last->mode) {
      last->end = std::max(last->end, next.end);
    } else {
      all[count++] = next;
    }
  }
  all.resize(count);
  work.accesses = std::move(all);
  return true;
}

}  // namespace aiogpu

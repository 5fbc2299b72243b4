#include "hazards.hpp"

#include <algorithm>

namespace aiogpu {
namespace {

// Up to this many edges or segments are cheaper than a junction, behind which nothing can stack.
constexpr std::size_t kMany = 16;
// Every access is compared with each shortcut.
constexpr std::size_t kMaxShortcuts = 8;

bool commute(Mode a, Mode b) { return a == b && (a == Mode::kRead || a == Mode::kAtomic); }

bool exclusive(Mode mode) { return !commute(mode, mode); }

bool matters(Ref ref) {
  const Operation* operation = ref.get();
  return operation && (!operation->retired || operation->spoils_readers());
}

void prune(std::vector<Ref>& refs) {
  refs.erase(std::remove_if(refs.begin(), refs.end(), [](Ref ref) { return !matters(ref); }),
             refs.end());
}

inline void append(std::vector<Ref>& refs, Ref ref) {
  if (refs.size() == refs.capacity()) {
    prune(refs);
    refs.reserve(2 * refs.size());  // so that pruning stays amortized
  }
  refs.push_back(ref);
}

}  // namespace

void Hazards::record(Ref operation, const Access& access, std::vector<Edge>& earlier) {
  current_ = operation;
  if (!shortcuts_.empty() && take_shortcut(access, earlier)) return;
  const std::size_t known = earlier.size();
  const std::size_t visited = cover(operation, access, earlier);
  if (std::max(visited, earlier.size() - known) <= kMany || exclusive(access.mode)) return;
  if (shortcuts_.size() == kMaxShortcuts) close_shortcut(0);
  shortcuts_.push_back({access, join_({earlier.begin() + known, earlier.end()}), {operation}});
}

bool Hazards::take_shortcut(const Access& access, std::vector<Edge>& earlier) {
  for (std::size_t i = shortcuts_.size(); i-- > 0;) {
    auto& [repeated, gate, operations] = shortcuts_[i];
    if (access.end <= repeated.begin || repeated.end <= access.begin) continue;
    if (!commute(access.mode, repeated.mode)) {
      close_shortcut(i);
    } else if (access.begin == repeated.begin && access.end == repeated.end) {
      if (operations.back().id == current_.id) return true;
      earlier.push_back({gate, Link::kReadsOutput});
      append(operations, current_);
      return true;
    }
  }
  return false;
}

void Hazards::close_shortcut(std::size_t index) {
  Shortcut shortcut = std::move(shortcuts_[index]);
  shortcuts_.erase(shortcuts_.begin() + index);
  condense(shortcut.operations, shortcut.access.mode);
  std::vector<Edge> implied_by_gate;
  for (Ref ref : shortcut.operations) cover(ref, shortcut.access, implied_by_gate);
}

// Replaces a crowd of operations by a junction that follows them.
void Hazards::condense(std::vector<Ref>& operations, Mode mode) {
  prune(operations);
  if (operations.size() <= kMany) return;
  std::vector<Edge> edges;
  for (Ref ref : operations) {
    if (ref.id == current_.id) continue;
    edges.push_back({ref, mode == Mode::kRead ? Link::kOrder : Link::kReadsOutput});
  }
  const bool has_current = edges.size() < operations.size();
  operations = {join_(edges)};
  if (has_current) operations.push_back(current_);
}

std::size_t Hazards::cover(Ref operation, const Access& access, std::vector<Edge>& earlier) {
  // Nearly every access is to a whole buffer that has been seen before.
  auto it = segments_.find(access.begin);
  if (it != segments_.end() && it->second.end == access.end) {
    visit(it->second, operation, access.mode, earlier);
    return 1;
  }

  if (segments_.size() >= sweep_at_) sweep();
  split_at(access.end);
  const auto first = split_at(access.begin);
  // Drop what is left of buffers that once lived here, so that the range is one segment again.
  for (it = first; it != segments_.end() && it->first < access.end;) {
    const auto& [end, latest, previous, hidden] = it->second;
    const bool dead = std::none_of(latest.operations.rbegin(), latest.operations.rend(), matters) &&
                      std::none_of(previous.operations.begin(), previous.operations.end(), matters);
    it = dead ? segments_.erase(it) : std::next(it);
  }

  std::size_t visited = 0;
  it = segments_.lower_bound(access.begin);
  for (Address at = access.begin; at < access.end; at = (it++)->second.end) {
    if (it == segments_.end() || it->first > at) {
      const Address end = it == segments_.end() ? access.end : std::min(it->first, access.end);
      it = segments_.emplace_hint(it, at, Segment{end, {}, {}, {}});
    }
    visit(it->second, operation, access.mode, earlier);
    ++visited;
  }
  // A lone writer leaves the same history everywhere.
  if (exclusive(access.mode)) {
    const auto whole = segments_.find(access.begin);
    whole->second.end = access.end;
    segments_.erase(std::next(whole), it);
  }
  return visited;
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
    if (mode == Mode::kAtomic) follow(segment.hidden);
  } else {
    // Readers in between order this access after the last writer, but do not pass on its failure.
    if (segment.latest.mode == Mode::kRead) follow(segment.previous);
    follow(segment.latest);
    segment.hidden.operations.clear();
    if (mode == Mode::kAtomic && segment.latest.mode == Mode::kRead) {
      std::swap(segment.hidden, segment.previous);
    }
    std::swap(segment.previous, segment.latest);
    segment.latest.mode = mode;
    peers.clear();
    if (exclusive(mode)) segment.previous.operations.clear();
  }
  append(peers, operation);
}

// Returns the first segment that starts at or after the address.
Hazards::Segments::iterator Hazards::split_at(Address address) {
  const auto after = segments_.lower_bound(address);
  if (after == segments_.begin()) return after;
  Segment& before = std::prev(after)->second;
  if (before.end <= address) return after;
  for (Group* group : {&before.latest, &before.previous, &before.hidden}) {
    condense(group->operations, group->mode);
  }
  const auto upper = segments_.emplace_hint(after, address, before);
  before.end = address;
  return upper;
}

void Hazards::sweep() {
  for (auto it = segments_.begin(); it != segments_.end();) {
    auto& [end, latest, previous, hidden] = it->second;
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
  shortcuts_.clear();
  sweep_at_ = 0;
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

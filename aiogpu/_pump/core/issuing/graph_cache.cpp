#include "graph_cache.hpp"

#include <algorithm>
#include <cstring>

namespace aiogpu {
namespace {

constexpr std::size_t kMaxGraphs = 64;
constexpr int kMaxCopies = 8;  // of one shape, for batches that run side by side

}  // namespace

CachedGraph* GraphCache::acquire(const std::vector<KernelCall>& calls, IssueMode mode,
                                 Stream stream, bool may_build) {
  const std::uint64_t shape =
      shape_of(calls, mode, [](const KernelCall& call) { return call.code; });
  const bool worth_building = recent_.seen_before(shape) || mode != IssueMode::kSliced;
  Graph evicted = nullptr;
  CachedGraph* entry = reserve(shape, false, stream, evicted);
  if (!entry && worth_building && may_build) {
    const std::unique_lock lock(destroying_, std::try_to_lock);
    if (lock) entry = reserve(shape, true, stream, evicted);
    if (evicted) device_.destroy_graph(evicted);
  }
  if (!entry) return nullptr;
  if (prepare(*entry, calls, mode == IssueMode::kParallel) == kOk) return entry;
  // Launching one by one will tell which launch is at fault.
  release(*entry);
  return nullptr;
}

CachedGraph* GraphCache::reserve(std::uint64_t shape, bool may_build, Stream stream,
                                 Graph& evicted) {
  std::lock_guard lock(mutex_);
  int copies = 0;
  auto it = std::find_if(entries_.begin(), entries_.end(), [&](const CachedGraph& entry) {
    copies += entry.shape == shape;
    return entry.shape == shape && (entry.users == 0 || entry.stream == stream) &&
           (entry.graph || may_build);
  });
  if (it == entries_.end()) {
    if (!may_build || copies >= kMaxCopies) return nullptr;
    if (entries_.size() >= kMaxGraphs) {
      const auto idle = std::find_if(entries_.rbegin(), entries_.rend(),
                                     [](const CachedGraph& entry) { return entry.users == 0; });
      if (idle == entries_.rend()) return nullptr;
      evicted = idle->graph;
      entries_.erase(std::next(idle).base());
    }
    it = entries_.emplace(entries_.begin());
    it->shape = shape;
  }
  entries_.splice(entries_.begin(), entries_, it);
  it->stream = stream;
  ++it->users;
  return &*it;
}

Status GraphCache::prepare(CachedGraph& entry, const std::vector<KernelCall>& calls,
                           bool parallel) {
  const bool fresh = !entry.graph;
  if (fresh) {
    if (Status status = device_.build_graph(calls, parallel, entry.graph)) return status;
    std::size_t bytes = 0;
    for (const KernelCall& call : calls) bytes += call.code->parameter_bytes;
    entry.geometries.resize(calls.size());
    entry.parameters.resize(bytes);
  }
  auto stored = entry.parameters.begin();
  for (std::size_t node = 0; node < calls.size(); ++node) {
    const KernelCall& call = calls[node];
    const std::size_t bytes = call.code->parameter_bytes;
    const bool changed = !std::equal(call.parameters, call.parameters + bytes, stored) ||
                         std::memcmp(call.geometry, &entry.geometries[node], sizeof(Geometry)) != 0;
    if (changed && !fresh) {
      if (Status status = device_.update_graph(entry.graph, node, call)) return status;
    }
    entry.geometries[node] = *call.geometry;
    stored = std::copy_n(call.parameters, bytes, stored);
  }
  return kOk;
}

void GraphCache::release(CachedGraph& entry) {
  std::lock_guard lock(mutex_);
  --entry.users;
}

void GraphCache::destroy_idle() {
  const std::lock_guard destroying(destroying_);
  std::vector<Graph> idle;
  {
    const std::lock_guard lock(mutex_);
    entries_.remove_if([&](const CachedGraph& entry) {
      if (entry.users == 0 && entry.graph) idle.push_back(entry.graph);
      return entry.users == 0;
    });
  }
  for (Graph graph : idle) device_.destroy_graph(graph);
}

}  // namespace aiogpu

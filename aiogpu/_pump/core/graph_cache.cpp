#include "graph_cache.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace aiogpu {
namespace {

constexpr std::size_t kMaxGraphs = 64;
constexpr int kMaxCopies = 8;  // of one shape, for batches that run side by side

}  // namespace

std::uint64_t shape_of(const Work& work, std::size_t begin, std::size_t end) {
  // Far apart, because ids are consecutive and the first is added to the seed.
  std::uint64_t hash = work.batching == Batching::kParallel ? std::uint64_t{1} << 63 : 0;
  for (std::size_t i = begin; i < end; ++i) {
    hash = (hash + std::get<Launch>(work.commands[i]).kernel->id) * 0x9e37'79b9'7f4a'7c15;
    hash ^= hash >> 29;
  }
  return hash;
}

CachedGraph* GraphCache::acquire(Work& work, std::size_t begin, std::size_t end, Stream stream) {
  const std::uint64_t shape = shape_of(work, begin, end);
  Graph evicted = nullptr;
  const bool worth_building = recent_.seen_before(shape) || work.batching != Batching::kSliced;
  CachedGraph* entry = reserve(shape, worth_building, stream, evicted);
  if (evicted) device_.destroy_graph(evicted);
  if (!entry) return nullptr;

  std::vector<KernelCall> calls;
  calls.reserve(end - begin);
  for (std::size_t i = begin; i < end; ++i) {
    const auto& launch = std::get<Launch>(work.commands[i]);
    calls.push_back({launch.kernel, &launch.geometry, work.parameters.data() + launch.parameters});
  }
  if (prepare(*entry, calls, work.batching == Batching::kParallel) == kOk) return entry;
  // Launching one by one will tell which launch is at fault.
  release(*entry);
  return nullptr;
}

CachedGraph* GraphCache::reserve(std::uint64_t shape, bool worth_building, Stream stream,
                                 Graph& evicted) {
  std::lock_guard lock(mutex_);
  int copies = 0;
  auto it = std::find_if(entries_.begin(), entries_.end(), [&](const CachedGraph& entry) {
    copies += entry.shape == shape;
    return entry.shape == shape && (entry.users == 0 || entry.stream == stream);
  });
  if (it == entries_.end()) {
    if (!worth_building || copies >= kMaxCopies) return nullptr;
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
  std::lock_guard lock(mutex_);
  for (CachedGraph& entry : entries_) {
    if (entry.users == 0 && entry.graph) device_.destroy_graph(std::exchange(entry.graph, nullptr));
  }
}

}  // namespace aiogpu

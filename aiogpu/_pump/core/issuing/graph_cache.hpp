// Replays runs of launches whose shape repeats as graphs, updating the arguments that changed.
#pragma once

#include <list>
#include <mutex>
#include <vector>

#include "core/work.hpp"

namespace aiogpu {

struct CachedGraph {
  std::uint64_t shape;
  Graph graph = nullptr;
  std::vector<Geometry> geometries;
  std::vector<std::byte> parameters;
  // A graph runs one launch at a time, so only one stream may use it until that stream is done.
  Stream stream = nullptr;
  int users = 0;
};

// Whether a shape has been met lately. Building a graph pays only for one that comes back.
class RecentShapes {
 public:
  bool seen_before(std::uint64_t shape) {
    return shapes_[shape % kSize].exchange(shape, std::memory_order_relaxed) == shape;
  }

 private:
  static constexpr std::size_t kSize = 251;
  std::atomic<std::uint64_t> shapes_[kSize] = {};
};

// Identifies a sequence of kernels.
template <class Launches, class KernelOf>
std::uint64_t shape_of(const Launches& launches, IssueMode mode, KernelOf kernel_of) {
  // Far apart, because ids are consecutive and the first is added to the seed.
  std::uint64_t hash = mode == IssueMode::kParallel ? std::uint64_t{1} << 63 : 0;
  for (const auto& launch : launches) {
    hash = (hash + kernel_of(launch)->id) * 0x9e37'79b9'7f4a'7c15;
    hash ^= hash >> 29;
  }
  return hash;
}

class GraphCache {
 public:
  explicit GraphCache(Device& device) : device_(device) {}

  // Returns a graph set up for these launches, or null if they are better launched one by one.
  CachedGraph* acquire(const std::vector<KernelCall>& calls, IssueMode mode, Stream stream,
                       bool may_build);
  void release(CachedGraph& entry);
  // For any thread. Afterwards no graph refers to a kernel but those of unfinished work.
  void destroy_idle();

 private:
  CachedGraph* reserve(std::uint64_t shape, bool may_build, Stream stream, Graph& evicted);
  Status prepare(CachedGraph& entry, const std::vector<KernelCall>& calls, bool parallel);

  Device& device_;
  RecentShapes recent_;
  std::mutex destroying_;  // held from a graph's removal until it is destroyed, which may block
  std::mutex mutex_;
  std::list<CachedGraph> entries_;  // most recently used first
};

}  // namespace aiogpu

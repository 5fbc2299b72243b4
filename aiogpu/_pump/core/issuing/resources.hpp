// Streams, events and staging memory, reused for as long as the device lives.
// Nothing is given back to the driver: freeing waits for every running kernel, and CuPy and
// PyTorch remember the streams they have allocated on.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "core/device.hpp"

namespace aiogpu {

class GraphCache;

// Pinned memory and as much on the device: kStagingBytes each, then room for a cancel token.
struct StagingBlock {
  std::byte* host = nullptr;
  Address device = 0;
};

// Small enough to stay in a core's cache between the host's copy and the device's.
inline constexpr std::size_t kChunkBytes = 1024 * 1024;

template <class T>
class FreeList {
 public:
  bool take(T& item) {
    std::lock_guard lock(mutex_);
    if (items_.empty()) return false;
    item = items_.back();
    items_.pop_back();
    return true;
  }

  void give(T item) {
    std::lock_guard lock(mutex_);
    items_.push_back(item);
  }

 private:
  std::mutex mutex_;
  std::vector<T> items_;
};

// Taking may call the driver; giving never does.
class Resources {
 public:
  explicit Resources(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  Device& device() const { return *device_; }
  std::size_t pinned_bytes() const { return pinned_bytes_; }

  Status take_stream(Priority priority, Stream& stream);
  Status take_event(bool timed, Event& event);
  Status take_staging(StagingBlock& staging);
  Status take_chunk(std::byte*& chunk);

  // One for each pump.
  std::shared_ptr<GraphCache> new_graph_cache();
  // Must come before a kernel that has been launched is unloaded. For any thread; blocks.
  void forget_kernels();

  void give_stream(Priority priority, Stream stream) { streams_[priority].give(stream); }
  void give_event(bool timed, Event event) { events_[timed].give(event); }
  void give_staging(StagingBlock staging) { staging_.give(staging); }
  void give_chunk(std::byte* chunk) { chunks_.give(chunk); }

  // Of every pump, from their beginning until their work on the device ends.
  std::atomic<int> running_calls{0};

 private:
  Status pin(std::size_t bytes, std::byte*& memory);

  std::shared_ptr<Device> device_;
  FreeList<Stream> streams_[kPriorities];
  FreeList<Event> events_[2];
  FreeList<StagingBlock> staging_;
  FreeList<std::byte*> chunks_;
  FreeList<Address> unpaired_slabs_;
  std::atomic<std::size_t> pinned_bytes_{0};
  std::mutex graph_caches_mutex_;
  std::vector<std::weak_ptr<GraphCache>> graph_caches_;
};

// High priority has at most this many lanes of its own.
inline constexpr std::size_t kMaxReservedLanes = 4;

// Streams set aside for one pump. Now and then making a stream waits for every running kernel,
// which would stop the pump just when its pool has to grow.
class StreamStock {
 public:
  // Blocks. Whatever the device refuses now is asked for again when it is needed.
  StreamStock(std::shared_ptr<Resources> resources, std::size_t lanes);
  ~StreamStock() { give_back(); }

  Status take(Priority priority, Stream& stream);
  // The one stream on which large batches are uploaded.
  Status staging_stream(Stream& stream);
  void give_back();

  const std::shared_ptr<Resources> resources;

 private:
  FreeList<Stream> streams_[kPriorities];
  std::mutex staging_mutex_;
  Stream staging_ = nullptr;
};

}  // namespace aiogpu

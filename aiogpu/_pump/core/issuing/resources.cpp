#include "resources.hpp"

#include <utility>

#include "graph_cache.hpp"

namespace aiogpu {

Status Resources::take_stream(Priority priority, Stream& stream) {
  return streams_[priority].take(stream) ? kOk : device_->create_stream(priority, stream);
}

Status Resources::take_event(bool timed, Event& event) {
  return events_[timed].take(event) ? kOk : device_->create_event(timed, event);
}

Status Resources::take_staging(StagingBlock& staging) {
  if (staging_.take(staging)) return kOk;

  // Pinning holds up every launch in the process, so it is done seldom.
  constexpr std::size_t kBlocksPerSlab = 16;
  constexpr std::size_t kStride = kStagingBytes + 256;
  StagingBlock slab;
  if (!unpaired_slabs_.take(slab.device)) {
    if (Status status = device_->allocate(kBlocksPerSlab * kStride, slab.device)) return status;
  }
  if (Status status = pin(kBlocksPerSlab * kStride, slab.host)) {
    unpaired_slabs_.give(slab.device);
    return status;
  }
  for (std::size_t i = 1; i < kBlocksPerSlab; ++i) {
    staging_.give({slab.host + i * kStride, slab.device + i * kStride});
  }
  staging = slab;
  return kOk;
}

Status Resources::take_chunk(std::byte*& chunk) {
  return chunks_.take(chunk) ? kOk : pin(kChunkBytes, chunk);
}

std::shared_ptr<GraphCache> Resources::new_graph_cache() {
  const std::lock_guard lock(graph_caches_mutex_);
  auto& all = graph_caches_;
  all.erase(std::remove_if(all.begin(), all.end(), [](auto& each) { return each.expired(); }),
            all.end());
  auto cache = std::make_shared<GraphCache>(*device_);
  all.push_back(cache);
  return cache;
}

void Resources::forget_kernels() {
  device_->enter_thread();
  device_->forget_kernels();
  std::unique_lock lock(graph_caches_mutex_);
  const auto caches = graph_caches_;
  lock.unlock();
  for (const auto& each : caches) {
    if (const auto cache = each.lock()) cache->destroy_idle();
  }
}

Status Resources::pin(std::size_t bytes, std::byte*& memory) {
  const Status status = device_->allocate_pinned(bytes, memory);
  if (status == kOk) pinned_bytes_ += bytes;
  return status;
}

StreamStock::StreamStock(std::shared_ptr<Resources> from, std::size_t lanes)
    : resources(std::move(from)) {
  if (lanes == 0) return;
  resources->device().enter_thread();
  resources->take_stream(kHigh, staging_);
  for (Priority priority : {kNormal, kHigh, kLow}) {
    const std::size_t count = lanes + (priority == kHigh ? std::min(lanes, kMaxReservedLanes) : 0);
    Stream stream;
    for (std::size_t i = 0; i < count && resources->take_stream(priority, stream) == kOk; ++i) {
      streams_[priority].give(stream);
    }
  }
}

Status StreamStock::take(Priority priority, Stream& stream) {
  return streams_[priority].take(stream) ? kOk : resources->take_stream(priority, stream);
}

Status StreamStock::staging_stream(Stream& stream) {
  const std::lock_guard lock(staging_mutex_);
  const Status status = staging_ ? kOk : resources->take_stream(kHigh, staging_);
  stream = staging_;
  return status;
}

void StreamStock::give_back() {
  const std::lock_guard lock(staging_mutex_);
  if (staging_) resources->give_stream(kHigh, std::exchange(staging_, nullptr));
  for (Priority priority : {kHigh, kNormal, kLow}) {
    for (Stream stream; streams_[priority].take(stream);) resources->give_stream(priority, stream);
  }
}

}  // namespace aiogpu

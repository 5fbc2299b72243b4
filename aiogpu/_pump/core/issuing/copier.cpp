#include "copier.hpp"

#include <algorithm>

namespace aiogpu {

bool Copier::add(CopyJob job, Finished finished, const std::shared_ptr<void>& owner) {
  const std::size_t chunks = job.chunks;
  const std::lock_guard lock(mutex_);
  const auto wanted = static_cast<int>(std::min<std::size_t>(max_threads_, chunks + jobs_.size()));
  while (!stopping_ && thread_count_ < std::max(wanted, 1) &&
         threads_.spawn("aiogpu-copy", [this, owner] { serve(); })) {
    ++thread_count_;
  }
  if (thread_count_ == 0) return false;
  jobs_.push_back(std::make_shared<Progress>(Progress{std::move(job), std::move(finished)}));
  chunks > 1 ? wake_.notify_all() : wake_.notify_one();
  return true;
}

void Copier::stop() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  wake_.notify_all();
}

void Copier::serve() {
  resources_.device().enter_thread();
  CopyTools tools;
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
    if (stopping_) break;
    const auto current = std::move(jobs_.front());
    jobs_.pop_front();
    auto& [job, finished, next_chunk, chunks_in_hand, status] = *current;
    if (status != kOk) next_chunk = job.chunks;
    if (next_chunk < job.chunks) {
      const std::size_t index = next_chunk++;
      ++chunks_in_hand;
      if (next_chunk < job.chunks) jobs_.push_back(current);
      lock.unlock();
      const Status copied = job.copy_chunk(index, tools);
      lock.lock();
      --chunks_in_hand;
      if (copied != kOk) status = copied;
    }
    // A job is in the queue exactly while it has a chunk left to hand out.
    if (chunks_in_hand == 0 && next_chunk == job.chunks) {
      lock.unlock();
      finished(status);
      lock.lock();
    }
  }
  if (tools.chunk) resources_.give_chunk(tools.chunk);
  if (tools.event) resources_.give_event(false, tools.event);
}

}  // namespace aiogpu

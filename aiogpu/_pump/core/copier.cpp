#include "copier.hpp"

namespace aiogpu {

bool Copier::Job::find_chunk(Direction direction) {
  for (; index < transfers->size(); ++index, offset = 0) {
    const Transfer& transfer = (*transfers)[index];
    // An upload into the caller's array is never left half done.
    const bool pointless =
        operation->cancelled && (direction == Direction::kToHost || transfer.device & kScratch);
    if (status == kOk && !pointless && !transfer.pinned && offset < transfer.host.bytes)
      return true;
  }
  return false;
}

void Copier::add(Operation& operation, const std::shared_ptr<void>& owner) {
  const Work& work = operation.work;
  const auto* transfers = direction_ == Direction::kToDevice ? &work.uploads : &work.downloads;
  const std::size_t chunks = work.staged_bytes / kChunkBytes + 1;
  std::unique_lock lock(mutex_);
  const auto wanted = static_cast<int>(std::min<std::size_t>(max_threads_, chunks + jobs_.size()));
  while (!stopping_ && thread_count_ < wanted &&
         threads_.spawn("aiogpu-copy", [this, owner] { serve(); })) {
    ++thread_count_;
  }
  if (thread_count_ == 0) {
    lock.unlock();
    return finished_(operation, kOutOfMemory);
  }
  jobs_.push_back(std::make_shared<Job>(Job{&operation, transfers}));
  chunks > 1 ? wake_.notify_all() : wake_.notify_one();
}

void Copier::stop() {
  std::lock_guard lock(mutex_);
  stopping_ = true;
  wake_.notify_all();
}

void Copier::serve() {
  resources_.device().enter_thread();
  Tools tools;
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
    if (stopping_) break;
    const auto job = std::move(jobs_.front());
    jobs_.pop_front();
    if (job->find_chunk(direction_)) {
      const Transfer& transfer = (*job->transfers)[job->index];
      const std::size_t offset = job->offset;
      job->offset += kChunkBytes;
      ++job->chunks_in_hand;
      if (job->find_chunk(direction_)) jobs_.push_back(job);
      lock.unlock();
      const Status status = move_chunk(*job, transfer, offset, tools);
      lock.lock();
      --job->chunks_in_hand;
      if (status != kOk) job->status = status;
    }
    // A job is in the queue exactly while it has a transfer left to look at.
    if (job->chunks_in_hand == 0 && job->index == job->transfers->size()) {
      lock.unlock();
      finished_(*job->operation, job->status);
      lock.lock();
    }
  }
  if (tools.chunk) resources_.give_chunk(tools.chunk);
  if (tools.event) resources_.give_event(false, tools.event);
}

Status Copier::move_chunk(const Job& job, const Transfer& transfer, std::size_t offset,
                          Tools& tools) {
  if (Status status = tools.chunk ? kOk : resources_.take_chunk(tools.chunk)) return status;
  if (Status status = tools.event ? kOk : resources_.take_event(false, tools.event)) return status;

  Device& device = resources_.device();
  const Run& run = job.operation->run;
  const bool up = direction_ == Direction::kToDevice;
  const std::size_t bytes = std::min(kChunkBytes, transfer.host.bytes - offset);
  const Address far = run.resolve(transfer.device) + offset;
  const auto near = reinterpret_cast<Address>(tools.chunk);

  if (up) transfer.host.gather(offset, bytes, tools.chunk);
  Status status = device.copy(run.stream, up ? far : near, up ? near : far, bytes, direction_);
  if (status == kOk) status = device.record(run.stream, tools.event);
  if (status == kOk) status = device.synchronize(tools.event);
  if (status == kOk && !up) job.operation->write_host(transfer.host, offset, bytes, tools.chunk);
  return status;
}

}  // namespace aiogpu

// Threads for copies that are too long for the pump's own. They share each job chunk by chunk,
// since one core cannot copy as fast as the bus can.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "core/thread_group.hpp"
#include "resources.hpp"

namespace aiogpu {

// What a thread keeps from one chunk to the next. Each is null until a job has taken it.
struct CopyTools {
  std::byte* chunk = nullptr;
  Event event = nullptr;
};

struct CopyJob {
  std::size_t chunks;
  // Called for each chunk, on any thread and in any order, until one fails.
  std::function<Status(std::size_t index, CopyTools&)> copy_chunk;
};

inline std::size_t count_chunks(std::size_t bytes) {
  return (bytes + kChunkBytes - 1) / kChunkBytes;
}

class Copier {
 public:
  using Finished = std::function<void(Status)>;

  Copier(Resources& resources, int max_threads)
      : resources_(resources), max_threads_(max_threads) {}

  // `owner` keeps the copier alive for the threads it starts. False, and nothing is called, if the
  // system has no thread to spare.
  bool add(CopyJob job, Finished finished, const std::shared_ptr<void>& owner);
  void stop();
  bool join(Nanoseconds timeout) { return threads_.join(timeout); }

 private:
  struct Progress {
    CopyJob job;
    Finished finished;
    std::size_t next_chunk = 0;
    int chunks_in_hand = 0;
    Status status = kOk;
  };

  void serve();

  Resources& resources_;
  const int max_threads_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::shared_ptr<Progress>> jobs_;  // take turns, so a small copy passes a huge one
  int thread_count_ = 0;
  bool stopping_ = false;
  ThreadGroup threads_;
};

}  // namespace aiogpu

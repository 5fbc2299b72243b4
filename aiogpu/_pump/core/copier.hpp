// Moves large pageable arrays one way through pinned chunks, on threads of its own: one core cannot
// copy as fast as the bus can.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "operation.hpp"
#include "thread_group.hpp"

namespace aiogpu {

class Copier {
 public:
  using Finished = std::function<void(Operation&, Status)>;

  Copier(Resources& resources, Direction direction, int max_threads, Finished finished)
      : resources_(resources),
        direction_(direction),
        max_threads_(max_threads),
        finished_(std::move(finished)) {}

  // `owner` keeps the copier alive for the threads it starts.
  void add(Operation& operation, const std::shared_ptr<void>& owner);
  void stop();
  bool join(Nanoseconds timeout) { return threads_.join(timeout); }

 private:
  struct Job {
    Operation* operation;
    const std::vector<Transfer>* transfers;
    std::size_t index = 0;  // of the transfer that holds the next chunk
    std::size_t offset = 0;
    int chunks_in_hand = 0;
    Status status = kOk;

    bool find_chunk(Direction direction);
  };

  struct Tools {
    std::byte* chunk = nullptr;
    Event event = nullptr;
  };

  void serve();
  Status move_chunk(const Job& job, const Transfer& transfer, std::size_t offset, Tools& tools);

  Resources& resources_;
  const Direction direction_;
  const int max_threads_;
  const Finished finished_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::shared_ptr<Job>> jobs_;  // take turns, so a small copy passes a huge one
  int thread_count_ = 0;
  bool stopping_ = false;
  ThreadGroup threads_;
};

}  // namespace aiogpu

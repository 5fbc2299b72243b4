// A thread for host work that is too long for the pump's own, started when it is first needed.
#pragma once

#include <deque>
#include <functional>

#include "thread_group.hpp"

namespace aiogpu {

class TaskThread {
 public:
  // `owner` keeps this object alive for the thread. False if the system has no thread to spare.
  bool add(std::function<void()> task, const std::shared_ptr<void>& owner) {
    const std::lock_guard lock(mutex_);
    if (!started_ && !stopping_)
      started_ = thread_.spawn("aiogpu-pack", [this, owner] { serve(); });
    if (started_) tasks_.push_back(std::move(task));
    wake_.notify_one();
    return started_;
  }

  void stop() {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    wake_.notify_one();
  }

  bool join(Nanoseconds timeout) { return thread_.join(timeout); }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      wake_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
      if (stopping_) return;
      const auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> tasks_;
  bool started_ = false, stopping_ = false;
  ThreadGroup thread_;
};

}  // namespace aiogpu

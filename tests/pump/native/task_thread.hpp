// Stands for the Python thread that makes calls.
#pragma once

#include <deque>
#include <functional>

#include "check.hpp"
#include "core/thread_group.hpp"

namespace aiogpu::testing {

class TaskThread {
 public:
  TaskThread() {
    CHECK(thread_.spawn("caller", [this] { serve(); }));
  }

  void add(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    wake_.notify_one();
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
  bool stopping_ = false;
  ThreadGroup thread_;
};

}  // namespace aiogpu::testing

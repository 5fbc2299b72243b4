// Threads that can be waited for with a deadline, and left behind if they miss it.
// Each must hold a reference to whatever owns the group.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "device.hpp"

namespace aiogpu {

class ThreadGroup {
 public:
  ThreadGroup() = default;
  ThreadGroup(const ThreadGroup&) = delete;

  ~ThreadGroup() {
    for (auto& thread : threads_) thread.detach();
  }

  // False if the system has no thread to spare.
  template <class Body>
  bool spawn(const char* name, Body body) {
    std::lock_guard lock(mutex_);
    try {
      threads_.emplace_back([this, name, body = std::move(body)] {
        pthread_setname_np(pthread_self(), name);
        block_signals();
        body();
        std::lock_guard lock(mutex_);
        --running_;
        exited_.notify_all();
      });
    } catch (const std::system_error&) {
      return false;
    }
    ++running_;
    return true;
  }

  bool join(Nanoseconds timeout) {
    std::unique_lock lock(mutex_);
    const auto all_exited = [this] { return running_ == 0; };
    if (!exited_.wait_for(lock, std::chrono::nanoseconds(timeout), all_exited)) return false;
    for (auto& thread : threads_) thread.join();
    threads_.clear();
    return true;
  }

 private:
  // A signal taken here would not wake the event loop.
  static void block_signals() {
    sigset_t signals;
    sigfillset(&signals);
    for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&signals, fault);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  }

  std::mutex mutex_;
  std::condition_variable exited_;
  std::vector<std::thread> threads_;
  int running_ = 0;
};

}  // namespace aiogpu

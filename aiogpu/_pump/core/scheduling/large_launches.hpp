// Ready operations whose kernels take much of the device, kept back while it is full.
//
// A GPU runs the blocks of equal priority first come, first served. With a kernel that fills it on
// every stream, a free stream is no use to another tag, whose launch would wait for them all. So
// once there are tags, such kernels wait here, where the tags take turns.
#pragma once

#include "core/issuing/pacing.hpp"
#include "ready_queue.hpp"

namespace aiogpu {

class LargeLaunches {
 public:
  // The most threads that the device runs at once. Registers and shared memory can make it fewer,
  // so a kernel may take more of the device than we think, but never less.
  std::uint64_t resident_threads = 0;

  // The part of the device that the first launch takes, if it is large enough to matter.
  double part_of_device(const Operation& operation) const {
    constexpr double kLeast = 1.0 / 16;
    const auto& commands = operation.work.commands;
    const auto* launch = commands.empty() ? nullptr : std::get_if<Launch>(&commands.front());
    if (!launch || operation.priority == kHigh || resident_threads == 0) return 0;
    const auto& block = launch->geometry.block;
    const double part = 1.0 * launch->blocks() * block[0] * block[1] * block[2] / resident_threads;
    return part < kLeast ? 0 : std::min(part, 1.0);
  }

  void admit_to(ReadyQueue& ready) {
    const auto ended = [](Admitted each) {
      return !each.ref.get() || each.ref.operation->settled();
    };
    admitted_.erase(std::remove_if(admitted_.begin(), admitted_.end(), ended), admitted_.end());
    for (Operation* next; (next = waiting.next().operation) && has_room(next->priority);) {
      waiting.take();
      const Nanoseconds expected = expected_duration(next->work.commands.front());
      admitted_.push_back({next->ref(), part_of_device(*next), expected});
      ready.push(*next);
    }
  }

  ReadyQueue waiting;

 private:
  struct Admitted {
    Ref ref;
    double part;
    Nanoseconds expected;
  };

  // Short kernels may pile up a little, or the device would idle between them.
  bool has_room(Priority priority) const {
    double parts = 0, time = 0;
    for (const auto& [ref, part, expected] : admitted_) {
      if (ref.operation->priority > priority) continue;  // the device lets us pass it
      parts += part;
      time += part * expected;
    }
    return admitted_.size() < kMostAdmitted && (parts < 1 || time <= kLongWork);
  }

  static constexpr std::size_t kMostAdmitted = 64;  // bounds the walk above
  std::vector<Admitted> admitted_;
};

}  // namespace aiogpu

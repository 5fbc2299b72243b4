// The pool of streams. A lane runs one chain of work at a time. It has a stream for each priority,
// and uses the one with the chain's.
#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "core/operation.hpp"

namespace aiogpu {

struct LaneCounters {
  int index;
  bool reserved;
  bool busy;
  std::uint64_t operations;
  Nanoseconds busy_time;
};

struct Lane {
  int index;
  bool reserved;                     // for high priority
  Stream streams[kPriorities] = {};  // filled in by the thread that first issues on them
  std::deque<Operation*> in_flight;  // on the device, oldest first
  int holds = 0;                     // operations that have more to put on the stream
  bool leased = false;
  bool for_calls = false;       // which share it, and use Device::call_stream
  Priority priority = kNormal;  // of the stream in use
  Nanoseconds head_since = 0;
  Nanoseconds busy_since = 0;
  std::uint64_t operations = 0;
  Nanoseconds busy_time = 0;

  Lane(int index, bool reserved) : index(index), reserved(reserved) {}
  bool idle() const { return holds == 0 && in_flight.empty(); }

  // For the work that is on the device.
  Nanoseconds expected() const {
    Nanoseconds sum = 0;
    for (const Operation* each : in_flight) sum += each->run.expected;
    return sum;
  }
};

class Lanes {
 public:
  explicit Lanes(std::size_t max_streams)
      : max_streams_(max_streams),
        room_{max_streams - 1, std::min(max_streams, kMaxReservedLanes)} {
    idle_[false].push_back(&lanes_.emplace_back(0, false));
  }

  bool available(bool reserved) const { return !idle_[reserved].empty() || room_[reserved] > 0; }

  bool pool_has_one_lane() const { return max_streams_ == 1; }

  // How many more lanes of the pool may be leased. One is always left, since those who hold the
  // rest may wait for other work.
  std::size_t leasable() const {
    const auto leased = [](const Lane& lane) { return lane.leased && !lane.reserved; };
    return std::max<std::size_t>(max_streams_ - 1, 1) -
           std::count_if(lanes_.begin(), lanes_.end(), leased);
  }

  Lane& take(bool reserved) {
    auto& idle = idle_[reserved];
    if (idle.empty()) {
      --room_[reserved];
      idle.push_back(&lanes_.emplace_back(static_cast<int>(lanes_.size()), reserved));
    }
    Lane& lane = *idle.back();
    idle.pop_back();
    lane.busy_since = now();
    return lane;
  }

  // It is no part of the pool, so calls never keep a stream from a launch.
  Lane& take_for_call() {
    if (!call_lane_) {
      call_lane_ = &lanes_.emplace_back(static_cast<int>(lanes_.size()), true);
      call_lane_->for_calls = true;
    }
    if (call_lane_->idle()) call_lane_->busy_since = now();
    return *call_lane_;
  }

  void give_if_idle(Lane& lane, Nanoseconds time) {
    if (!lane.idle()) return;
    lane.busy_time += time - lane.busy_since;
    if (!lane.for_calls) idle_[lane.reserved].push_back(&lane);
  }

  std::deque<Lane>& all() { return lanes_; }

 private:
  std::deque<Lane> lanes_;
  std::vector<Lane*> idle_[2];  // the pool's, and the reserved ones
  Lane* call_lane_ = nullptr;
  const std::size_t max_streams_;
  std::size_t room_[2];  // for lanes that have not been needed yet
};

}  // namespace aiogpu

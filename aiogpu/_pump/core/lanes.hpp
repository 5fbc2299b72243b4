// The pool of streams. A lane is one place in the pool; it runs one chain of work at a time, on
// the stream that has the chain's priority.
#pragma once

#include <deque>
#include <vector>

#include "operation.hpp"

namespace aiogpu {

struct LaneCounters {
  int index;
  bool express;
  bool busy;
  std::uint64_t operations;
  Nanoseconds busy_time;
};

struct Lane {
  int index;
  bool express;                      // reserved for high priority
  Stream streams[kPriorities] = {};  // filled in by the thread that first issues on them
  std::deque<Operation*> in_flight;  // on the device, oldest first
  int holds = 0;                     // operations that have more to put on the stream
  Priority priority = kNormal;       // of the stream in use
  Nanoseconds head_since = 0;
  Nanoseconds busy_since = 0;
  std::uint64_t operations = 0;
  Nanoseconds busy_time = 0;

  Lane(int index, bool express) : index(index), express(express) {}
  bool idle() const { return holds == 0 && in_flight.empty(); }
};

class Lanes {
 public:
  explicit Lanes(std::size_t max_streams)
      : room_{max_streams - 1, std::min(max_streams, kMaxExpressLanes)} {
    idle_[false].push_back(&lanes_.emplace_back(0, false));
  }

  bool available(bool express) const { return !idle_[express].empty() || room_[express] > 0; }

  Lane& take(bool express) {
    auto& idle = idle_[express];
    if (idle.empty()) {
      --room_[express];
      idle.push_back(&lanes_.emplace_back(static_cast<int>(lanes_.size()), express));
    }
    Lane& lane = *idle.back();
    idle.pop_back();
    lane.busy_since = now();
    return lane;
  }

  void give_if_idle(Lane& lane, Nanoseconds time) {
    if (!lane.idle()) return;
    lane.busy_time += time - lane.busy_since;
    idle_[lane.express].push_back(&lane);
  }

  std::deque<Lane>& all() { return lanes_; }

 private:
  std::deque<Lane> lanes_;
  std::vector<Lane*> idle_[2];
  std::size_t room_[2];
};

}  // namespace aiogpu

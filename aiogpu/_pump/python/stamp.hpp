// What a request keeps so that it can be repeated, if its function's state changes meanwhile.
#pragma once

#include <vector>

#include "guard.hpp"

namespace aiogpu {

// Tells whether work has been submitted that may have overwritten a request's device arguments.
class RecentWrites {
 public:
  // Nothing is noted until the first mark.
  std::uint64_t mark() { return ring_.resize(kCapacity), count_; }
  void note(const Work& work);
  bool may_touch(Address begin, std::size_t bytes, std::uint64_t since) const;

 private:
  static constexpr std::size_t kCapacity = 4096;

  std::vector<Access> ring_;
  std::uint64_t count_ = 0;
};

class Stamp {
 public:
  // For any work, once its host arrays have been copied or lent, and again if it is amended.
  void take(const Work& work, RecentWrites& writes);
  // Looks at the state once for each `round` of deliveries.
  bool is_outdated(std::uint64_t round);
  // At its delivery.
  void clear();
  // The fields of `Outdated`, in _capture/repeats.py. The host arguments must live.
  nb::tuple describe(const RecentWrites& writes) const;

  nb::object sentry;  // null unless it is a request
  Priority priority = kNormal;
  int repeats = 0;  // how many requests came before this one, for the same call
  // Its answer comes from one state of the Python objects, unless the sentry's stamp passes this.
  std::uint64_t whole_until = 0;

 private:
  // The packed bytes or the device address of each. None if one may no longer be what it was.
  nb::object inputs(const RecentWrites& writes) const;

  std::uint64_t value_ = 0, writes_mark_ = 0;
  std::size_t rows_ = 0;
  struct Arguments {
    std::vector<std::size_t> extents;
    std::vector<Transfer> uploads;
  } arguments_;
  static inline std::vector<Arguments> spares_;  // only for their buffers. The GIL guards them
};

}  // namespace aiogpu

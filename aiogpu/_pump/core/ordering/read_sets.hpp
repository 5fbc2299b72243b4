// Lets an operation read hundreds of arrays, such as a model's weights, for the cost of one access.
//
// It reads a *stand-in* for them all. Whatever may write one of the arrays updates the stand-in
// too.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "core/work.hpp"

namespace aiogpu {

// Its address is the stand-in. Its ranges are forgotten once it is dropped.
struct ReadSet {};

class ReadSets {
 public:
  // Each of `ranges` is an address and a size. Writers that were ordered earlier are not affected.
  void assign(const std::shared_ptr<ReadSet>& set,
              const std::vector<std::pair<Address, std::size_t>>& ranges) {
    const auto is_old = [&](const Range& each) {
      return each.set.expired() || each.stand_in == reinterpret_cast<Address>(set.get());
    };
    ranges_.erase(std::remove_if(ranges_.begin(), ranges_.end(), is_old), ranges_.end());
    for (const auto& [begin, bytes] : ranges) {
      ranges_.push_back({begin, begin + bytes, 0, reinterpret_cast<Address>(set.get()), set});
    }
    std::sort(ranges_.begin(), ranges_.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
    Address reach = 0;
    for (Range& each : ranges_) each.reach = reach = std::max(reach, each.end);
  }

  template <class Visit>
  void for_each_stand_in(const Access& access, Visit visit) const {
    auto it = std::partition_point(ranges_.begin(), ranges_.end(),
                                   [&](const Range& each) { return each.reach <= access.begin; });
    for (; it != ranges_.end() && it->begin < access.end; ++it) {
      if (it->end > access.begin && !it->set.expired()) visit(it->stand_in);
    }
  }

 private:
  struct Range {
    Address begin, end;
    Address reach;  // the greatest end of this range and of those before it
    Address stand_in;
    std::weak_ptr<ReadSet> set;
  };

  std::vector<Range> ranges_;  // by their beginnings
};

}  // namespace aiogpu

// Disjoint ranges of addresses, by their first address. Each value has an `end`.
#pragma once

#include <map>

#include "core/device.hpp"

namespace aiogpu {

template <class Value>
class RangeMap : public std::map<Address, Value> {
 public:
  using Iterator = typename std::map<Address, Value>::iterator;

  // The range that holds the address, or else the next one.
  Iterator at_or_after(Address address) {
    const Iterator after = this->lower_bound(address);
    if (after == this->begin() || std::prev(after)->second.end <= address) return after;
    return std::prev(after);
  }

  // Cuts the range that holds the address in two. Returns the first range from the address on.
  Iterator split_at(Address address) {
    const Iterator it = at_or_after(address);
    if (it == this->end() || it->first >= address) return it;
    const Iterator upper = this->emplace_hint(std::next(it), address, it->second);
    it->second.end = address;
    return upper;
  }

  // Returns the first range after them.
  Iterator erase_between(Address begin, Address end) {
    const Iterator first = split_at(begin);
    return this->erase(first, split_at(end));
  }

  // Erases the dead among the next few ranges, going round the map. Doing so at every insertion
  // keeps the map in proportion to what is alive, and never takes long.
  template <class Dead>
  void sweep(Dead dead) {
    constexpr int kRangesPerSweep = 4;
    Iterator it = this->lower_bound(swept_to_);
    for (int i = 0; i < kRangesPerSweep && it != this->end(); ++i) {
      it = dead(it->second) ? this->erase(it) : std::next(it);
    }
    swept_to_ = it == this->end() ? 0 : it->first;
  }

 private:
  Address swept_to_ = 0;
};

}  // namespace aiogpu

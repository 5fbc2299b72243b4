// The base class of `Slot`: what a request needs of it.
#pragma once

#include "common.hpp"

namespace aiogpu {

struct SlotHandle {
  std::int64_t index;
  Address table;  // tells the slots of one table from others
  std::vector<Access> rows;
  std::shared_ptr<SlotUse> use;
  bool is_open = true;

  void add_to(Work& work) const {
    work.accesses.insert(work.accesses.end(), rows.begin(), rows.end());
    work.request.slot = use;
  }
};

}  // namespace aiogpu

// New arrays that nothing has written yet. They hold whatever their memory's last user left.
//
// If the work that was to write one fails or is dropped, later work that reads it fails too, until
// something has written it. A kernel that may both read and write counts as a reader, unless it is
// the very one that was lost, and is being tried again.
#pragma once

#include "core/operation.hpp"
#include "range_map.hpp"

namespace aiogpu {

class UnwrittenMemory {
 public:
  // Its turn has come. Returns its failure if it would read what was never written.
  Failure check(const Operation& operation);
  // It has finished, or is wholly on the device and bound to.
  void succeeded(const Operation& operation);
  // It has settled without writing all that it was to.
  void lost(const Operation& operation);

 private:
  struct Writer {
    const Label* label = nullptr;
    Address code = 0;
    std::uint64_t position = 0;  // in the order of submission
  };

  struct Range {
    Address end;
    std::shared_ptr<const NewArray> array;
    Writer lost;
  };

  static Writer writer_of(const Operation& operation);

  RangeMap<Range> ranges_;
};

}  // namespace aiogpu

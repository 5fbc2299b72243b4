// The memory that failed work was to write, so that the work which reads it fails too.
//
// Operations that conflict end in submission order. So when a reader's turn comes, this map shows
// exactly the failures that it would see, whatever was cancelled in between.
//
// Work that is submitted after the client has heard of a failure may read its memory freely. Each
// such report ends an epoch, and a failure concerns only the operations of the epochs up to then.
#pragma once

#include <limits>
#include <map>
#include <memory>

#include "core/operation.hpp"
#include "range_map.hpp"

namespace aiogpu {

struct SpoiledOutput {
  Failure for_readers;
  Epoch first;
  Epoch last = std::numeric_limits<Epoch>::max();
};

class SpoiledMemory {
 public:
  Epoch epoch() const { return epoch_; }
  std::size_t unsettled() const { return unsettled_; }

  // The stages of an operation, in order. Junctions pass through none of them.
  void submitted(Operation& operation, Epoch epoch);
  // Its turn has come. Returns its failure if it would read spoiled memory.
  Failure check(const Operation& operation);
  // It has finished, or is wholly on the device and bound to.
  void succeeded(const Operation& operation);
  void settled(Operation& operation);
  // These two come in either order.
  void retired(const Operation& operation);
  void reported(const Operation& operation);

  // Whether the operation failed, and unsettled work may yet read its output.
  bool may_spoil(const Operation& operation) const {
    return operation.spoiled_output && has_readers(*operation.spoiled_output);
  }

 private:
  struct Range {
    Address end;
    std::shared_ptr<const SpoiledOutput> output;
  };

  bool concerns(const Operation& operation) const {
    return unreported_ > 0 || operation.epoch < epoch_;
  }
  bool has_readers(const SpoiledOutput& output) const;

  // Apart, because atomic updates are not ordered among themselves and so do not fail each other.
  RangeMap<Range> by_writes_, by_atomics_;
  Epoch epoch_ = 1;
  std::map<Epoch, std::size_t> unsettled_by_epoch_;  // only the current one may be there with 0
  std::size_t unsettled_ = 0;
  std::size_t unreported_ = 0;
};

}  // namespace aiogpu

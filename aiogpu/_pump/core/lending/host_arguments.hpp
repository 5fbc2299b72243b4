// The caller's host arrays, from the call until the operation ends.
//
// An operation sees what an array held at the call, unless earlier work has written the array
// since. Most arrays are copied at the call, into a snapshot. The rest are lent: the operation uses
// the caller's own memory, and fails if a fingerprint shows that the caller has changed it.
//
// The client makes these and owns them (lender.hpp). The thread that has the operation in hand
// calls the methods.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "core/work.hpp"

namespace aiogpu {

// A hash of a small array, and of evenly spread samples of a larger one.
std::uint64_t fingerprint_of(const HostView& view);

// Shared by the pending operations on one range of host memory, if any of them may write it.
struct HostWrites {
  std::atomic<std::uint64_t> count{0};
  std::atomic<std::uint64_t> fingerprint{0};  // after the latest write
  std::atomic<bool> has_one_view{true};       // or else the fingerprint says nothing
  std::atomic<HostWrites*> merged_into{nullptr};

  // The client's own.
  HostView view;
  std::shared_ptr<HostWrites> merged_owner;
  HostArgument* being_lent = nullptr;
};

struct HostArgument {
  HostView live;
  HostView snapshot;  // its data is null if the array is lent
  std::uint64_t fingerprint = 0;
  std::shared_ptr<HostWrites> writes;
  std::uint64_t writes_seen = 0;
  bool is_read = false, is_written = false;
  bool is_value = false;        // it was read at the call, which is too early if it is superseded
  bool written_unseen = false;  // by other code than `write`, which must be taken to have done so

  bool uses_snapshot = false;
  bool was_changed = false;     // by the caller, before the operation's results came
  bool has_new_values = false;  // any copy thread may set it

  bool is_superseded() const { return writes && writes->count != writes_seen; }
  bool is_intact() const;
  // Leaves out values that equal the snapshot, so a buffer that was only read may be refilled.
  void write(std::size_t offset, std::size_t count, std::byte* packed);
};

inline void write_to(const Transfer& download, std::size_t offset, std::size_t count,
                     std::byte* packed) {
  if (download.argument) return download.argument->write(offset, count, packed);
  download.host.scatter(offset, count, packed);
}

struct HostArguments {
  std::vector<HostArgument> all;
  std::unique_ptr<std::byte[]> snapshots;
  std::size_t capacity = 0;

  // In this order. Those that return a bool give false if the caller has changed a lent array.
  void choose_sources(Work& work);  // touches no array, so it may run under the pump's lock
  bool sources_are_intact() const;  // before the uploads, and again after them
  void check_targets();
  bool finish_writing();
};

}  // namespace aiogpu

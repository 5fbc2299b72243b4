// Copies or lends an operation's host arrays as it is submitted. Only the client's thread uses it.
#pragma once

#include "core/ordering/range_map.hpp"
#include "host_arguments.hpp"

namespace aiogpu {

// Copying this much holds the loop for about a millisecond.
inline constexpr std::size_t kLargestSnapshot = std::size_t{8} << 20;
// For a runtime's snapshots, with the memory that is kept for the next ones.
inline constexpr std::size_t kSnapshotBudget = std::size_t{512} << 20;

class Lender {
 public:
  // Null if there is nothing to keep. The result must last until the operation has settled.
  // A `placeholder` lists the arrays that its amended work may use.
  std::unique_ptr<HostArguments> lend(Work& work, bool placeholder);
  // Gives amended work what was copied or lent for its placeholder.
  static void transfer_to(Work& work, HostArguments& arguments);
  void take_back(std::unique_ptr<HostArguments> arguments);
  void trim();

 private:
  struct Written {
    Address end;
    std::weak_ptr<HostWrites> writes;
  };

  std::unique_ptr<HostArguments> with_room_for(std::size_t bytes);
  void free_spare();
  // What the pending writers of the view's range share. Null if there are none, unless `is_writer`.
  std::shared_ptr<HostWrites> writes_to(const HostView& view, bool is_writer);

  RangeMap<Written> written_;
  // By capacity. Fresh memory would cost more in page faults than the copy itself.
  std::map<std::size_t, std::vector<std::unique_ptr<HostArguments>>> spare_;
  std::size_t bytes_in_use_ = 0, spare_bytes_ = 0;
};

}  // namespace aiogpu

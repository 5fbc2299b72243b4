// Which earlier operations an access to a range of memory must follow.
#pragma once

#include <map>
#include <vector>

#include "operation.hpp"

namespace aiogpu {

class Hazards {
 public:
  // Records the access, and appends an edge to each operation that it must follow.
  void record(Ref operation, const Access& access, std::vector<Edge>& earlier);
  void clear();

 private:
  // Operations that may run beside each other: readers, atomic updates, or a single writer.
  struct Group {
    Mode mode = Mode::kRead;
    std::vector<Ref> operations;
  };

  struct Segment {
    Address end;
    Group latest;
    Group previous;
  };

  using Segments = std::map<Address, Segment>;

  Segments::iterator split_at(Address address);
  void visit(Segment& segment, Ref operation, Mode mode, std::vector<Edge>& earlier);
  void sweep();

  Segments segments_;  // disjoint, by first address
  std::size_t sweep_at_ = 0;
};

// Whether any two launches of a batch must be ordered.
bool launches_conflict(const Work& work);

}  // namespace aiogpu

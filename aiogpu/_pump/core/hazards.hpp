// Which earlier operations an access to a range of memory must follow.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "operation.hpp"

namespace aiogpu {

class Hazards {
 public:
  // Makes a junction: an operation that only waits. With one between them, many operations can
  // follow many others without an edge for every pair.
  using Join = std::function<Ref(const std::vector<Edge>&)>;

  explicit Hazards(Join join) : join_(std::move(join)) {}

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
    Group hidden;  // where atomic updates follow readers, the writers before those readers
  };

  // A read or atomic update that was dear to record. Repeats of it are collected here, and enter
  // the segments together when something conflicts with them.
  struct Shortcut {
    Access access;
    Ref gate;  // follows all that the first one follows
    std::vector<Ref> operations;
  };

  using Segments = std::map<Address, Segment>;

  bool take_shortcut(const Access& access, std::vector<Edge>& earlier);
  void close_shortcut(std::size_t index);
  // Returns the number of segments visited.
  std::size_t cover(Ref operation, const Access& access, std::vector<Edge>& earlier);
  void condense(std::vector<Ref>& operations, Mode mode);
  Segments::iterator split_at(Address address);
  void visit(Segment& segment, Ref operation, Mode mode, std::vector<Edge>& earlier);
  void sweep();

  const Join join_;
  Ref current_;  // being recorded, so no junction that it may have to follow can wait for it
  std::vector<Shortcut> shortcuts_;
  Segments segments_;  // disjoint, by first address
  std::size_t sweep_at_ = 0;
};

// If no two launches of a batch must be ordered, merges their accesses into a few wide ones, which
// are quicker to record. Otherwise returns false and changes nothing.
bool merge_if_independent(Work& work);

}  // namespace aiogpu

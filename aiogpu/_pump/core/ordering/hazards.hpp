// Which earlier operations an access to a range of memory must follow.
//
// Memory is cut into segments, each with one history. An access adds at most two cuts, and one that
// spans many segments merges them, so it takes O(log n) time and O(1) memory, amortized. A merged
// segment has the history of all its parts: it orders more than it must, but never less.
#pragma once

#include <functional>
#include <vector>

#include "core/operation.hpp"
#include "range_map.hpp"

namespace aiogpu {

class Hazards {
 public:
  // Makes a junction: an empty operation that follows all of these. With one between two groups,
  // N operations can follow M others with N + M edges.
  using Join = std::function<Ref(const std::vector<Ref>&)>;

  // One call of `record` handles at most this many segments.
  static constexpr std::size_t kMaxStep = 256;

  explicit Hazards(Join join) : join_(std::move(join)) {}

  // Records the access, or only its start if it spans very many segments, and appends the
  // operations that it must follow. Returns the address up to which it has been recorded.
  Address record(Ref operation, const Access& access, std::vector<Ref>& earlier);
  // Forgets one segment. Returns false if there was none.
  bool shrink();

 private:
  struct Segment {
    Address end;
    Mode mode = Mode::kRead;  // of the latest access
    std::vector<Ref> peers;   // the latest readers or atomic updates, which may run side by side
    Ref gate;                 // what those follow; without any, the latest writer

    bool dead() const;
    void list_latest(std::vector<Ref>& latest) const;
  };

  void visit(Segment& segment, Mode mode, std::vector<Ref>& earlier);
  void visit_each(const Access& access, std::vector<Ref>& earlier);
  void merge(const Access& access, std::vector<Ref>& earlier);
  void split_at(Address address);
  void add_peer(std::vector<Ref>& peers);
  void condense(std::vector<Ref>& peers, std::size_t limit);
  Ref gate_after(const std::vector<Ref>& earlier, std::size_t first);

  Join join_;
  Ref current_;  // being recorded. No junction may wait for it, since it may follow that junction
  RangeMap<Segment> segments_;
};

// If no two launches of a batch must be ordered, merges their accesses into a few wide ones, which
// are quicker to record. Otherwise returns false and changes nothing.
bool merge_if_independent(Work& work);

}  // namespace aiogpu

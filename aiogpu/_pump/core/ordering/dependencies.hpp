// The graph of operations: who waits for whom, and how a failure spreads.
//
// Suppose A, B and C all write x. C has an edge from B only. If B is dropped or fails, it therefore
// stays in the graph until A has retired, so that C still waits for A.
//
// The event loop may be waiting for the pump's lock, so nothing here takes long. A change only
// notes what must follow from it, and `catch_up` does that in small steps.
#pragma once

#include <deque>
#include <vector>

#include "hazards.hpp"
#include "operation_list.hpp"
#include "read_sets.hpp"
#include "spoiled_memory.hpp"
#include "unwritten_memory.hpp"

namespace aiogpu {

// The most operations queued on one stream. A driver blocks its caller at about a thousand.
inline constexpr std::size_t kMaxDepth = 32;

class Dependencies {
 public:
  Dependencies() = default;
  Dependencies(const Dependencies&) = delete;

  // A new operation, which `catch_up` will order after all the earlier ones that it conflicts with.
  Operation& add();
  // The operation runs only if `need` ends well.
  void require(Operation& operation, Ref need);
  // Swaps in other work. Its order stays that of the old work until the next rebuild.
  void amend(Operation& operation, Work& work);
  // Has every edge worked out again, leaving out the operations that never ran.
  void rebuild() { rebuild_wanted_ = true; }

  void review(Operation& operation) { to_review_.push_back(operation.ref()); }
  void open(Operation& operation);
  void settle(Operation& operation, State state);
  void fail(Operation& operation, Failure failure);
  // Settles an operation that has started, as its run went.
  void conclude(Operation& operation);
  void reap(Operation& operation);

  // Follows the changes above through the graph, filling `runnable` and `settled`. A unit of effort
  // is about one edge or operation.
  void catch_up(std::size_t effort);
  bool behind() const {
    return !frozen_ &&
           (!to_review_.empty() || submitted_.next || rebuild_wanted_ || phase_ != Phase::kNone);
  }
  // False while a rebuild has some operations' new predecessors and some of their old ones.
  bool predecessors_known() const { return phase_ != Phase::kAddingEdges; }

  Operation* oldest() const { return operations_.oldest(); }
  std::size_t size() const { return operations_.size(); }
  std::size_t unsettled() const { return spoiled_.unsettled(); }
  // Leaves the graph as it is for good, because other threads may still be looking at it.
  void freeze() { frozen_ = true; }

  std::vector<Ref> runnable;  // free to start, or perhaps to queue behind a predecessor
  std::vector<Operation*> settled;
  ReadSets read_sets;

 private:
  // A walk through the operations in submission order, which records their accesses.
  struct Pass {
    Hazards hazards;
    Operation* next = nullptr;
    std::size_t access = 0;  // how far it has got with `next`
    Address reached = 0;

    bool within(const Operation& operation) const {
      return next == &operation && (access > 0 || reached > 0);
    }
    void move_to(Operation* operation) { next = operation, access = reached = 0; }
  };

  // A rebuild adds all the new edges before it removes any old one. So the order is right at every
  // step, and work goes on meanwhile.
  enum class Phase : std::uint8_t { kNone, kAddingEdges, kRemovingEdges };

  void link(Operation& before, Operation& after, Link link);
  void add_edge(Operation& before, Operation& after, Link link);
  void remove_edge(const Operation& before, Operation& after);
  Operation& new_junction();
  Operation& relay_of(Operation& before);
  Ref join(const std::vector<Ref>& operations);
  void pass_on_failure(const Operation& before, Operation& after);
  void report_to_group(const Operation& member, Operation& group);
  Failure check_inputs(const Operation& operation);
  void examine(Operation& operation);
  void retire(Operation& operation);
  void recycle(Operation& operation);

  // In ordering.cpp, as are `add`, `amend` and `catch_up`.
  void record_next(Pass& pass);
  void spread_next(Operation& group);
  void rebuild_next();
  void remove_old_edges(Operation& operation);
  bool too_many_leftovers();

  OperationList operations_;
  SpoiledMemory spoiled_;
  UnwrittenMemory unwritten_;
  const Hazards::Join join_ = [this](const std::vector<Ref>& each) { return join(each); };
  Pass submitted_{Hazards(join_)};
  Pass rebuilt_{Hazards(join_)};
  Phase phase_ = Phase::kNone;
  std::uint32_t generation_ = 0;  // of new edges; each rebuild starts another
  bool rebuild_wanted_ = false;
  std::size_t least_leftovers_ = 0;  // since the last rebuild
  bool frozen_ = false;
  std::size_t effort_ = 0;
  std::vector<Ref> earlier_;
  std::deque<Ref> to_review_;
};

}  // namespace aiogpu

// Works out the edges: for each new operation, and again for all of them in a rebuild.
#include <utility>

#include "core/memory_reserve.hpp"
#include "dependencies.hpp"

namespace aiogpu {
namespace {

// Its turn has come already, and an edge from a merged segment could only hold it up for ever.
bool past_ordering(const Operation& operation) { return operation.lane || operation.enqueued; }

}  // namespace

Operation& Dependencies::add() {
  Operation& operation = operations_.insert(nullptr);
  spoiled_.submitted(operation, spoiled_.epoch());
  if (!submitted_.next) submitted_.move_to(&operation);
  if (phase_ == Phase::kAddingEdges && !rebuilt_.next) rebuilt_.move_to(&operation);
  return operation;
}

void Dependencies::amend(Operation& operation, Work& work) {
  for (Pass* pass : {&submitted_, &rebuilt_}) {
    while (pass->within(operation)) record_next(*pass);
  }
  std::swap(operation.work, work);
  if (operation.spreading()) rebuild();
}

void Dependencies::catch_up(std::size_t effort) {
  for (effort_ = 0; effort_ < effort && behind(); ++effort_) {
    if (!to_review_.empty()) {
      Operation* operation = to_review_.front().get();
      to_review_.pop_front();
      if (operation) examine(*operation);
    } else if (submitted_.next) {
      record_next(submitted_);
    } else {
      rebuild_next();
    }
  }
  if (!behind() && too_many_leftovers()) rebuild();
}

// Junctions and operations that never ran pile up for as long as the work before them is stuck.
bool Dependencies::too_many_leftovers() {
  constexpr std::size_t kTolerated = 1024;
  const std::size_t leftovers = size() - unsettled();
  least_leftovers_ = std::min(least_leftovers_, leftovers);
  return leftovers > kTolerated + unsettled() + 2 * least_leftovers_ && MemoryReserve::whole();
}

// Takes the pass one step: over an access, or on to the next operation.
void Dependencies::record_next(Pass& pass) {
  Operation& operation = *pass.next;
  if (operation.spreading()) return spread_next(operation);
  const auto& accesses = operation.work.accesses;
  const bool started = pass.within(operation);
  const bool matters =
      !operation.settled() || (!operation.retired && spoiled_.may_spoil(operation));

  if (&pass == &rebuilt_ && !started && !operation.junction && !past_ordering(operation)) {
    operation.predecessors.clear();
    for (Ref need : operation.needs) {
      if (need.get() && !operation.settled()) link(*need.operation, operation, Link::kNeeds);
    }
  }
  if (matters && pass.access < accesses.size()) {
    Access access = accesses[pass.access];
    access.begin = std::max(access.begin, pass.reached);
    earlier_.clear();
    pass.reached = pass.hazards.record(operation.ref(), access, earlier_);
    if (access.mode != Mode::kRead) {
      read_sets.for_each_stand_in({access.begin, pass.reached, access.mode}, [&](Address each) {
        pass.hazards.record(operation.ref(), {each, each + 1, Mode::kAtomic}, earlier_);
      });
    }
    if (!past_ordering(operation)) {
      for (Ref ref : earlier_) link(*ref.operation, operation, Link::kOrder);
    }
    if (pass.reached < access.end) {
      effort_ += Hazards::kMaxStep;
      return;
    }
    pass.reached = 0;
    if (++pass.access < accesses.size()) return;
  }
  pass.move_to(operation.newer);
  if (!std::exchange(operation.ordered, true)) review(operation);
}

// Makes the next launch of a batch an operation of its own, just before the batch.
void Dependencies::spread_next(Operation& group) {
  Work& work = group.work;
  if (!MemoryReserve::whole()) {
    group.run.failure = {Cause::kRefused, kOutOfMemory};
    group.run.cut_short = true;
    return review(group);
  }
  const std::size_t index = group.members.size();
  const bool last = index + 1 == work.commands.size();
  const auto& launch = std::get<Launch>(work.commands[index]);
  const std::size_t end =
      last ? work.accesses.size() : std::get<Launch>(work.commands[index + 1]).first_access;

  Operation& member = operations_.insert(&group);
  spoiled_.submitted(member, group.epoch);
  member.work.label = launch.kernel->label;
  member.work.append(work, launch);
  member.work.accesses.insert(member.work.accesses.end(),
                              work.accesses.begin() + launch.first_access,
                              work.accesses.begin() + end);
  member.priority = group.priority;
  member.tag = group.tag;
  member.held = group.held;
  member.group = group.ref();
  for (Ref need : group.needs) require(member, need);
  group.members.push_back(member.ref());
  ++group.members_left;
  if (last) work.accesses.clear();
  for (Pass* pass : {&submitted_, &rebuilt_}) {
    if (pass->next == &group) pass->move_to(&member);
  }
}

void Dependencies::rebuild_next() {
  if (phase_ == Phase::kNone) {
    rebuild_wanted_ = false;
    ++generation_;
    phase_ = Phase::kAddingEdges;
    rebuilt_.move_to(oldest());
  } else if (phase_ == Phase::kAddingEdges) {
    if (rebuilt_.next) return record_next(rebuilt_);
    std::swap(submitted_.hazards, rebuilt_.hazards);
    phase_ = Phase::kRemovingEdges;
    rebuilt_.move_to(oldest());
  } else if (Operation* operation = rebuilt_.next) {
    rebuilt_.move_to(operation->newer);
    remove_old_edges(*operation);
  } else if (!rebuilt_.hazards.shrink()) {
    phase_ = Phase::kNone;
    least_leftovers_ = size() - unsettled();
  }
}

void Dependencies::remove_old_edges(Operation& operation) {
  auto& edges = operation.successors;
  std::size_t kept = 0;
  for (const Edge edge : edges) {
    Operation* after = edge.to.get();
    if (after && edge.generation != generation_ && !past_ordering(*after)) {
      remove_edge(operation, *after);
    } else if (after) {
      edges[kept++] = edge;
    }
  }
  edges.resize(kept);
}

}  // namespace aiogpu

// Decides what runs where. It never calls the device and has no lock: the pump holds one for it.
//
// A stream is chosen as late as possible. Independent work waits here for an idle lane, and only
// an operation whose unfinished predecessors all sit on one lane is queued behind them.
#pragma once

#include <deque>
#include <vector>

#include "bundles.hpp"
#include "core/batching/former.hpp"
#include "core/ordering/dependencies.hpp"
#include "fences.hpp"
#include "lanes.hpp"
#include "large_launches.hpp"
#include "ready_queue.hpp"

namespace aiogpu {

struct Submission {
  Work work;
  void* client = nullptr;
  Nanoseconds submitted_at = 0;
  Priority priority = kNormal;
  bool held = false;
  const std::string* tag = nullptr;  // must last until the operation settles
  Ref lease;
  Failure failure;  // if it needs work that is already known to have failed
  std::vector<Ref> needs;
  std::vector<External> external;
};

struct Notification {
  // A batch has no client, so kBatchGranted comes to one of the requests that wait for it.
  enum Kind : std::uint8_t { kSettled, kGranted, kBatchGranted, kOverdue };
  Kind kind;
  Operation* operation;
};

// What a thread did with the operation it had in hand.
enum class Issued : std::uint8_t {
  kOnDevice,  // an event or a flag follows what was issued
  kDone,      // nothing is left to wait for
  kGranted,   // the client has the next move
  kCopying,   // a copier has the next move
  kContinue,  // and is finished
};

enum class Verdict : std::uint8_t { kProceed, kDrop, kFail };

struct Query {
  Operation* operation;
  const Lane* lane;
  Nanoseconds since;  // when the head of its stream got there
  bool done = false;
  bool flag_set = false;  // its flag
};

class Scheduler {
 public:
  // A serial scheduler runs one operation at a time, so that a fault has one suspect.
  explicit Scheduler(std::size_t max_streams, bool serial = false)
      : lanes_(max_streams), serial_(serial), call_grants_left_(std::max(max_streams, kMaxDepth)) {}

  void set_resident_threads(std::uint64_t count) { large_.resident_threads = count; }

  // For the client. `submit` and `amend` swap in the work, leaving empty buffers.
  Ref submit(Submission& submission);
  void amend(Ref ref, Work& work);
  // Has the order worked out again from the amended work. That goes on in the background.
  void reorder();
  // Lets a held operation go on, once whatever is on `external` has run.
  void resume(Ref ref, Verdict verdict, Address scratch, const std::vector<External>& external);
  void cancel(Ref ref);
  void reap(Operation& operation) { dependencies_.reap(operation); }
  ReadSets& read_sets() { return dependencies_.read_sets; }

  // In calls.cpp. Null if the call is no longer wanted.
  Operation* start_call(Ref ref);
  // Each must be given to `batch_unpacked`, once its rows have been handed out.
  std::vector<BatchRef>& to_unpack() { return former_.to_unpack; }
  void batch_unpacked(const BatchRef& ref);

  // For the pump's threads; in dispatch.cpp.
  bool can_issue();
  // Calls do only so much of what follows from them, and leave the rest to `catch_up`.
  bool behind() const { return dependencies_.behind(); }
  void catch_up(bool briefly = false);
  std::size_t backlog() const { return ready_.size() + stackable_.size(); }
  Operation* next();
  void issued(Operation& operation, Issued outcome);
  void list_queries(std::vector<Query>& queries);
  void completed(Operation& operation, Nanoseconds time);
  void report_overdue(Operation& operation);
  // See BatchFormer.
  bool awaits_burst() const { return former_.awaits_burst(); }
  bool is_batch_imminent() const { return former_.is_batch_imminent(); }
  void advance_batches(Nanoseconds known_until);

  // From a pause until as many unpauses, only high priority is issued. In dispatch.cpp.
  void pause() { ++pauses_, paused_at_ = now(); }
  void unpause();
  // Whether the other work that was on the device at the last pause has ended.
  bool has_paused();

  // Fails everything, for good.
  void halt(Failure failure);
  const Failure& halted() const { return halted_; }
  const std::vector<const Label*>& running_at_halt() const { return running_at_halt_; }

  std::size_t size() const { return dependencies_.size(); }
  bool uses_external(void* handle) const { return fences_.uses(handle); }
  std::deque<Lane>& lanes() { return lanes_.all(); }

  std::deque<Notification> notifications;
  bool needs_polling = false;  // there is something on the device that the last poll did not know
  bool makes_bundles = true;
  bool keeping_up = true;  // the last poll found that the device keeps nothing waiting

 private:
  void add_fences(Operation& operation, const std::vector<External>& external);
  void drop(Operation& operation);
  void absorb();
  void enqueue(Operation& operation);
  void admit_leases();
  bool pool_is_open() const { return pauses_ == 0 && lanes_.available(false); }
  Operation* pick();
  Operation* pick_for_reserved_lane();
  void extend_to_bundle(Operation& first);
  bool may_queue_behind(const Lane& lane, const Operation& operation);
  bool device_is_quiet(bool for_bundle);
  Lane* lane_behind_predecessors(Operation& operation);
  Operation* start(Operation& operation, Lane& lane);
  void follow_on_lane(Operation& operation);
  void conclude(Operation& operation, Nanoseconds time);

  // In calls.cpp.
  void enqueue_call(Operation& call);
  void grant_calls();
  void grant_call(Operation& call);

  Dependencies dependencies_;
  BatchFormer former_{dependencies_};
  Lanes lanes_;
  const bool serial_;
  Operation* running_alone_ = nullptr;  // if serial
  Fences fences_;
  ReadyQueue ready_;
  ReadyQueue leases_;                 // wait for the pool to have a lane that may be leased
  std::vector<Ref> admitted_leases_;  // have gone on to `ready_`
  std::deque<Ref> placed_;            // have their lane already
  std::deque<Ref> stackable_;         // may be able to queue behind a predecessor
  ReadyQueue calls_;                  // wait for a grant
  std::size_t call_grants_left_;
  LargeLaunches large_;
  std::vector<Ref> parked_;  // would be in `placed_` but for a pause
  int pauses_ = 0;
  Nanoseconds paused_at_ = 0;
  bool was_behind_ = false;
  bool has_tags_ = false;
  Failure halted_;
  std::vector<const Label*> running_at_halt_;
};

}  // namespace aiogpu

// A call of a captured function is a *request*. Requests of one *bucket* of shapes share *batches*.
//
// A batch packs its requests' rows, replays a graph and unpacks the results. If its bucket has no
// graphs, it is a call instead, in which the client runs the function itself.
//
// In a *packed* bucket, rows of any lengths lie end to end, and each graph is for a *total* of
// positions. A request's `cells` are then the length of its rows.
//
// Python makes the graphs and owns their memory. The pump's lock guards the rest.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "callers.hpp"
#include "core/scheduling/ready_queue.hpp"
#include "core/statistics.hpp"

namespace aiogpu {

// One row of an argument or a result, with its padding.
struct RowLayout {
  std::vector<std::size_t> shape;
  std::size_t item_size;
  bool is_packed = false;  // along the first axis of `shape`

  // Of so many rows, which have so many positions in all.
  std::size_t bytes(std::size_t rows, std::size_t positions) const {
    std::size_t all = item_size * (is_packed ? positions : rows);
    for (std::size_t axis = is_packed; axis < shape.size(); ++axis) all *= shape[axis];
    return all;
  }
};

// A graph for a fixed number of rows. Its inputs lie side by side, so one copy fills them all.
struct BatchGraph : Executable {
  std::size_t rows = 0;
  std::size_t total = 0, longest = 0;    // of all its rows and of one, if they are packed
  std::vector<Address> inputs, outputs;  // if so, the last inputs are the arrays of a `Packing`
};

// One batch runs while the next is packed.
inline constexpr int kBatchesPerReplica = 2;

// Graphs that share their memory, and so run one at a time.
struct Replica {
  std::deque<BatchGraph> graphs;  // smallest first
  std::byte* pinned[kBatchesPerReplica];
  Address staging[kBatchesPerReplica];  // for large inputs, while the graph's are still in use
  // In pinned memory. The graphs change it when they meet a value that they had to replace.
  const std::uint32_t* fault_counter = nullptr;

  std::uint32_t faults() const {
    return fault_counter ? __atomic_load_n(fault_counter, __ATOMIC_ACQUIRE) : 0;
  }
};

struct BatchQueue;

struct Bucket {
  // By now the client records graphs for more rows, if it has left some out.
  static constexpr std::size_t kOverflowsToGrow = 4;
  // By now it records another replica, if it may. One burst is no reason to take the memory.
  static constexpr int kCrowdingToGrow = 32;

  std::shared_ptr<BatchQueue> queue;
  std::size_t max_rows = 0;         // 0 if each request is a batch by itself
  std::size_t cells = 1;            // of a row: the product of its padded sizes
  std::vector<std::size_t> totals;  // ascending, and empty unless it is packed
  std::vector<RowLayout> inputs, outputs;
  // The client fills the next one in while batches run, and then counts it.
  std::deque<Replica> replicas;
  std::atomic<std::size_t> replica_count{0};
  // Takes a request whose replay went wrong, or whose graphs are of an earlier generation.
  std::shared_ptr<Bucket> fallback;
  std::uint64_t generation = 0;
  // A replay of steps that has been launched is never tried again, so the next may follow at once.
  bool runs_ahead = false;

  ReadyQueue requests;
  double usual_cells = 0;  // of its recent requests' rows
  // For any thread.
  std::atomic<Nanoseconds> last_used{0};
  std::atomic<std::size_t> overflows{0};  // full batches that left rows waiting
  std::atomic<int> crowding{0};           // batches that found no idle replica, less the others
  std::atomic<bool> may_add_replica{false};

  // How many rows of that length a batch has room for, beside those that it has.
  std::size_t room(std::size_t length, std::size_t rows = 0, std::size_t positions = 0) const {
    const std::size_t free_rows = max_rows - std::min(rows, max_rows);
    if (totals.empty() || length == 0) return free_rows;
    return std::min(free_rows, (totals.back() - std::min(positions, totals.back())) / length);
  }

  bool wants_replica() const { return crowding >= kCrowdingToGrow && may_add_replica; }

  Nanoseconds least_duration() const {
    return replicas.front().graphs.front().durations.expected();
  }
};

// Some rows of one request.
struct BatchPart {
  Operation* request;
  std::size_t first_row;
  std::size_t rows;
  Failure failure{};  // of this request alone
};

// What packing needs: whose rows go where.
struct BatchRows {
  std::vector<BatchPart> parts;
  std::size_t rows = 0;
  const std::vector<RowLayout>*inputs = nullptr, *outputs = nullptr;
  BatchGraph* graph = nullptr;
  std::byte* pinned = nullptr;
  std::size_t positions = 0;  // of all its rows, if they are packed
};

struct Batch final : BatchRows, HostSteps {
  enum class Stage : std::uint8_t { kUnused, kQueued, kRunning, kUnpacking };

  Stage stage = Stage::kUnused;
  std::size_t replica = 0, index = 0;
  Ref operation;
  Bucket* bucket = nullptr;  // which its requests keep alive
  Address staging = 0;
  std::vector<Transfer> staged_uploads;  // too large for the pump's own threads to pack
  bool has_slow_downloads = false;
  std::uint32_t faults_before = 0;
  Status replay_status = kOk;
  // How it ended, kept for its requests while their rows are unpacked.
  bool is_suspect = false;  // some request's values were bad, and there is no telling whose
  Failure failure;
  bool untracked = false;
  Nanoseconds device_time = -1, duration = 0;

  // In packing.cpp.
  bool prepare(const Work& work) override;
  void finish(const Work& work) override;
};

struct BatchCounters {
  std::map<std::size_t, std::uint64_t> batches_by_rows;
  std::uint64_t used = 0, computed = 0;  // cells: what the requests brought, and what was run
  Durations waits;
};

// A function has two: one for its replays, and one with no replicas for its calls.
struct BatchQueue {
  BatchQueue(const Label* label, std::size_t replicas)
      : label(label),
        makes_calls(replicas == 0),
        batches(std::max<std::size_t>(replicas, 1) * kBatchesPerReplica) {
    for (std::size_t i = 0; i < batches.size(); ++i) {
      batches[i].replica = i / kBatchesPerReplica;
      batches[i].index = i % kBatchesPerReplica;
    }
  }

  const Label* const label;
  const bool makes_calls;
  std::vector<Batch> batches;
  ReadyQueue requests;  // of all its buckets. Whose turn it is decides the next batch's bucket
  Callers callers;
  bool is_crowded = false;        // since the last batch, a request has found every replica busy
  std::vector<Access> exclusive;  // stand for scratch memory, which one batch may use at a time
  std::atomic<std::uint64_t> generation{0};  // counts the changes that outdate all graphs
  void* sentry = nullptr;                    // the client's own
  BatchCounters counters;
};

}  // namespace aiogpu

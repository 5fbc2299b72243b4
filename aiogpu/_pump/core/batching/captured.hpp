// The graphs of a captured function, and the calls that wait to be joined into batches of rows.
// Python makes the graphs and owns their memory. The pump's lock guards the rest.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "core/scheduling/ready_queue.hpp"
#include "core/statistics.hpp"

namespace aiogpu {

// One row of an argument or a result: `runs` pieces, `pitch` bytes apart. A call may fill only the
// start of each piece, and the rest is padding.
struct RowLayout {
  std::size_t runs;
  std::size_t pitch;

  std::size_t bytes() const { return runs * pitch; }
};

// A graph for a fixed number of rows. Its inputs lie side by side, so one copy fills them all.
struct RowsGraph : Executable {
  std::size_t rows = 0;
  std::vector<Address> inputs, outputs;
};

// One batch runs while the next is packed.
inline constexpr int kBatchesPerCopy = 2;

struct CapturedFunction;

// The graphs for calls of one shape and one padded length.
struct GraphSet {
  struct Copy {
    std::deque<RowsGraph> graphs;  // fewest rows first
    std::byte* pinned[kBatchesPerCopy];
    Address staging[kBatchesPerCopy];  // for large inputs, while the graph's are still in use
  };

  std::shared_ptr<CapturedFunction> function;
  std::vector<RowLayout> inputs, outputs;
  std::vector<Copy> copies;
  std::size_t length = 1;  // of a row, in the units of `Work::length`

  ReadyQueue queue;
  Ref split;  // a call that has given some of its rows to a batch, and is in no queue
  int skips = 0;
  std::atomic<Nanoseconds> last_used{0};  // for any thread

  std::size_t max_rows() const { return copies.front().graphs.back().rows; }
  Nanoseconds least_duration() const { return copies.front().graphs.front().durations.expected(); }
};

// The rows of several calls, on their way through one graph.
struct Batch {
  struct Part {
    Operation* call;
    std::size_t first_row;  // of the call
    std::size_t rows;
    Failure failure;  // of this call alone
  };

  enum class Stage : std::uint8_t { kUnused, kQueued, kRunning, kUnpacking };

  Stage stage = Stage::kUnused;
  std::size_t copy = 0, index = 0;
  Ref operation;
  std::shared_ptr<GraphSet> set;
  RowsGraph* graph = nullptr;
  std::byte* pinned = nullptr;
  Address staging = 0;
  std::vector<Part> parts;
  std::size_t rows = 0;
  Status replay_status = kOk;
  // How it ended, kept for its calls while their rows are unpacked.
  Failure failure;
  bool untracked = false;
  Nanoseconds device_time = -1;
};

struct BatchCounters {
  std::map<std::size_t, std::uint64_t> batches_by_rows;
  // In rows times length: what the calls brought, and what the graphs ran.
  std::uint64_t used = 0, computed = 0;
  Durations waits;
};

struct CapturedFunction {
  CapturedFunction(const Label* label, std::size_t copies)
      : label(label), batches(copies * kBatchesPerCopy) {
    for (std::size_t i = 0; i < batches.size(); ++i) {
      batches[i].copy = i / kBatchesPerCopy;
      batches[i].index = i % kBatchesPerCopy;
    }
  }

  const Label* const label;
  std::vector<Batch> batches;
  std::vector<std::shared_ptr<GraphSet>> waiting;  // those with calls in their queues
  std::string last_tag;                            // of the first call in the latest batch
  BatchCounters counters;
};

}  // namespace aiogpu

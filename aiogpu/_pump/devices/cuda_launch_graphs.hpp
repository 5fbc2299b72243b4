// A launch graph is a CUDA graph of one launch, which is given a new kernel for every replay.
// Changing and replaying it takes the driver about half as long as a launch does.
//
// Replays of one graph never overlap, so each stream has two of its own: a plain one, and one that
// also sets a completion flag. They are made with the stream, around an empty kernel, because
// making them later could hold the pump up behind a running kernel.
//
// The flag is set by a second kernel, which has to wait if other work fills the GPU just then. So
// that graph records an event too, for when the flag is late. (On an H100 a launch costs 2.4 us
// this way, 3.2 us if a memory operation sets the flag, and 4.0 us with a query of the event.)
#pragma once

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "cuda_graph.hpp"

namespace aiogpu {

class LaunchGraphs {
 public:
  explicit LaunchGraphs(const CudaDriver& driver) : driver_(driver) {}

  // Blocks. If the driver refuses, as it does with its PTX compiler off, the stream goes without.
  void add(Stream stream);
  // Takes note of a call that the driver has accepted as an ordinary launch.
  void mark_launched(const KernelCall& call) const;
  // These do nothing if they return false or null. Only one thread at a time may use a stream.
  bool launch(Stream stream, const KernelCall& call);
  const CompletionFlag* launch_with_flag(Stream stream, const KernelCall& call);
  Status query_flagged(Stream stream);
  // Blocks. A graph must not be left naming a kernel that has been unloaded.
  void reset_all();

 private:
  struct LaunchGraph {
    explicit LaunchGraph(const CudaDriver& driver) : graph(driver) {}
    bool replay(Stream stream, const KernelCall& call);
    bool reset(const KernelCall& empty);

    CudaGraph graph;
    bool holds_kernel = false;
  };

  struct Pair {
    explicit Pair(const CudaDriver& driver) : plain(driver), with_flag(driver) {}

    LaunchGraph plain, with_flag;
    CompletionFlag* flag = nullptr;  // is set, unless a replay has yet to set it
    Event event = nullptr;
  };

  void load_kernels();
  CompletionFlag* new_flag();
  Pair* pair_for(Stream stream) const;
  KernelCall empty_call() const;
  bool is_plain(const KernelCode& code) const;

  const CudaDriver& driver_;

  std::mutex adding_;
  bool tried_loading_ = false;
  std::atomic<bool> enabled_{false};
  KernelCode empty_, flag_kernel_;
  std::vector<CompletionFlag*> spare_flags_;

  std::shared_mutex mutex_;
  std::unordered_map<Stream, std::unique_ptr<Pair>> pairs_;
};

}  // namespace aiogpu

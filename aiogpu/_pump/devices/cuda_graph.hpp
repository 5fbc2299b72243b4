// A CUDA graph of kernel launches, whose arguments can change between replays.
#pragma once

#include <vector>

#include "cuda_driver.hpp"

namespace aiogpu {

// Valid until this thread's next call.
inline CudaDriver::KernelNode node_for(const KernelCall& call) {
  thread_local std::vector<void*> pointers;
  call.code->point_at(call.parameters, pointers);
  return {call.code->function, *call.geometry, pointers.data()};
}

class CudaGraph {
 public:
  explicit CudaGraph(const CudaDriver& driver) : driver_(driver) {}
  CudaGraph(const CudaGraph&) = delete;

  ~CudaGraph() {
    if (instance_) driver_.destroy_instance(instance_);
    if (graph_) driver_.destroy_graph(graph_);
  }

  // Deals the calls out to `chains` branches. Now and then this waits for every running kernel.
  // Each replay records `after_first`, if there is one, as soon as the first call has ended.
  Status build(const std::vector<KernelCall>& calls, std::size_t chains,
               Event after_first = nullptr) {
    nodes_.resize(calls.size());
    Status status = driver_.create_graph(&graph_, 0);
    for (std::size_t i = 0; i < calls.size() && status == kOk; ++i) {
      const auto node = node_for(calls[i]);
      const Handle* previous = i >= chains ? &nodes_[i - chains] : nullptr;
      status = driver_.add_kernel_node(&nodes_[i], graph_, previous, previous ? 1 : 0, &node);
      if (Handle recording; i == 0 && after_first && status == kOk) {
        status = driver_.add_event_node(&recording, graph_, nodes_.data(), 1, after_first);
      }
    }
    return status == kOk ? driver_.instantiate(&instance_, graph_, 0) : status;
  }

  // Replays that are already queued keep what they had.
  Status update(std::size_t index, const KernelCall& call) {
    const auto node = node_for(call);
    return driver_.set_kernel_node(instance_, nodes_[index], &node);
  }

  Status launch(Stream stream) { return driver_.launch_graph(instance_, stream); }

 private:
  using Handle = CudaDriver::Handle;

  const CudaDriver& driver_;
  Handle graph_ = nullptr;
  Handle instance_ = nullptr;
  std::vector<Handle> nodes_;
};

}  // namespace aiogpu

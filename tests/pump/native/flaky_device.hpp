// The CPU device, refusing some calls as a driver may, and holding up others as a busy host does.
#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "devices/devices.hpp"

namespace aiogpu::testing {

class FlakyDevice final : public Device {
 public:
  // About one call in so many, or none for 0.
  struct Odds {
    unsigned refusal, stall;
  };

  FlakyDevice(std::uint64_t seed, Odds odds) : state_(seed), odds_(odds) {}

  const std::shared_ptr<Device> real = open_cpu_device(false);

  void enter_thread() override {
    char name[16];
    pthread_getname_np(pthread_self(), name, sizeof name);
    helpers += std::string(name) == "aiogpu-issue";
    copiers += std::string(name) == "aiogpu-copy";
  }
  bool is_fatal(Status status) const override { return real->is_fatal(status); }
  std::string describe(Status status) const override { return real->describe(status); }
  bool shut_down(Nanoseconds timeout) override { return real->shut_down(timeout); }

  Status create_stream(Priority priority, Stream& stream) override {
    return refuses(8) ? kOutOfMemory : real->create_stream(priority, stream);
  }
  Status create_event(bool timed, Event& event) override {
    return refuses(4) ? kOutOfMemory : real->create_event(timed, event);
  }
  Status allocate_pinned(std::size_t bytes, std::byte*& memory) override {
    return refuses(16) ? kOutOfMemory : real->allocate_pinned(bytes, memory);
  }
  Status allocate(std::size_t bytes, Address& memory) override {
    return refuses(16) ? kOutOfMemory : real->allocate(bytes, memory);
  }

  Status launch(Stream stream, const KernelCall& call) override {
    return refuses(1) ? kOutOfMemory : late(real->launch(stream, call));
  }
  const CompletionFlag* launch_with_flag(Stream stream, const KernelCall& call) override {
    if (refuses(1)) return nullptr;
    ++flags;
    return real->launch_with_flag(stream, call);
  }
  Status query_idle(Stream stream) override { return late(real->query_idle(stream)); }
  Status copy(Stream stream, Address target, Address source, std::size_t bytes,
              Direction direction) override {
    return late(real->copy(stream, target, source, bytes, direction));
  }
  Status copy_rows(Stream stream, const RowCopy& copy) override {
    return real->copy_rows(stream, copy);
  }
  Status fill(Stream stream, Address target, std::uint32_t value, int width,
              std::size_t count) override {
    return refuses(1) ? kOutOfMemory : real->fill(stream, target, value, width, count);
  }
  Status prefetch(Stream stream, Address memory, std::size_t bytes, bool to_host) override {
    return real->prefetch(stream, memory, bytes, to_host);
  }

  Status record(Stream stream, Event event) override { return late(real->record(stream, event)); }
  Status record_external(Stream stream, Event event) override { return record(stream, event); }
  Status health() const override { return real->health(); }
  Status launch_executable(Stream stream, void* executable, Status* status) override {
    return refuses(1) ? kOutOfMemory : real->launch_executable(stream, executable, status);
  }
  Status wait(Stream stream, Event event) override { return real->wait(stream, event); }
  Status query(Event event) override { return late(real->query(event)); }
  // The test's own stream stands for somebody else's, and always seems busy.
  // The default stream is always idle.
  Status query_external(Stream stream) override {
    return !stream ? kOk : refuses(1) ? kNotSupported : kNotReady;
  }
  Status synchronize(Event event) override { return late(real->synchronize(event)); }
  Nanoseconds elapsed(Event start, Event end) override { return real->elapsed(start, end); }

  Status build_graph(const std::vector<KernelCall>& calls, bool parallel, Graph& graph) override {
    if (refuses(8)) return kOutOfMemory;
    const Status status = real->build_graph(calls, parallel, graph);
    const std::lock_guard lock(mutex_);
    graphs_.insert(graph);
    return status;
  }
  Status update_graph(Graph graph, std::size_t node, const KernelCall& call) override {
    return refuses(1) ? kOutOfMemory : real->update_graph(graph, node, call);
  }
  Status launch_graph(Stream stream, Graph graph) override {
    graph_launches.fetch_add(1, std::memory_order_relaxed);
    return refuses(1) ? kOutOfMemory : real->launch_graph(stream, graph);
  }
  void destroy_graph(Graph graph) override {
    const std::lock_guard lock(mutex_);
    graphs_.erase(graph);
    real->destroy_graph(graph);
  }

  // A pump that halts leaks the graphs in use, on purpose.
  ~FlakyDevice() override {
    for (Graph graph : graphs_) real->destroy_graph(graph);
  }

  std::atomic<int> graph_launches{0}, flags{0}, helpers{0}, copiers{0}, stalls{0};

 private:
  // Relaxed, so that it orders no threads and hides no race.
  bool happens(unsigned weight, unsigned odds) {
    std::uint64_t bits = state_.fetch_add(0x9e37'79b9'7f4a'7c15, std::memory_order_relaxed);
    bits = (bits ^ (bits >> 31)) * 0xd6e8'feb8'6659'fd93;
    return odds && (bits >> 32) % odds < weight;
  }

  bool refuses(unsigned weight) { return happens(weight, odds_.refusal); }

  // The device runs on meanwhile, so the pump acts on an answer that is out of date.
  Status late(Status status) {
    if (happens(1, odds_.stall)) {
      stalls.fetch_add(1, std::memory_order_relaxed);
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
    return status;
  }

  std::atomic<std::uint64_t> state_;
  const Odds odds_;
  std::mutex mutex_;
  std::set<Graph> graphs_;
};

}  // namespace aiogpu::testing

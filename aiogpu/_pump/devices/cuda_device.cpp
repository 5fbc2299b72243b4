// The device table, filled by the CUDA driver. It shares the primary context with CuPy and PyTorch.
#include <algorithm>
#include <cstdio>

#include "cuda_external_streams.hpp"
#include "cuda_launch_graphs.hpp"
#include "devices.hpp"

namespace aiogpu {
namespace {

using Handle = CudaDriver::Handle;

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int ordinal) {
    check(driver_.init(0));
    check(driver_.get_device(&device_, ordinal));
    check(driver_.retain_context(&context_, device_));
    check(driver_.set_context(context_));
    int least, greatest;  // a greater priority is a smaller number
    check(driver_.priority_range(&least, &greatest));
    priorities_[kHigh] = greatest;
    priorities_[kNormal] = greatest < least - 1 ? least - 1 : least;
    priorities_[kLow] = least;
    check(external_.open(priorities_[kNormal]));
  }

  void enter_thread() override {
    driver_.set_context(context_);
    // In any other mode, a query or an allocation here would spoil another thread's capture.
    int mode = CudaDriver::kRelaxedCapture;
    driver_.exchange_capture_mode(&mode);
  }

  Status health() const override { return external_.health(); }

  bool is_fatal(Status status) const override { return is_cuda_fault(status); }

  std::string describe(Status status) const override {
    const char *name = nullptr, *text = nullptr;
    driver_.error_name(status, &name);
    driver_.error_text(status, &text);
    if (!name || !text) return "CUDA error " + std::to_string(status);
    return std::string(text) + " (" + name + ")";
  }

  bool shut_down(Nanoseconds) override { return true; }

  Status create_stream(Priority priority, Stream& stream) override {
    const Status status =
        driver_.create_stream(&stream, CudaDriver::kNonBlockingStream, priorities_[priority]);
    if (status == kOk) launch_graphs_.add(stream);
    return status;
  }

  Status create_event(bool timed, Event& event) override {
    return driver_.create_event(&event, timed ? 0 : CudaDriver::kUntimedEvent);
  }

  Status allocate_pinned(std::size_t bytes, std::byte*& memory) override {
    void* block = nullptr;
    const Status status = driver_.allocate_host(&block, bytes, CudaDriver::kPortableMappedMemory);
    memory = static_cast<std::byte*>(block);
    return status;
  }

  Status allocate(std::size_t bytes, Address& memory) override {
    return driver_.allocate(&memory, bytes);
  }

  Status launch(Stream stream, const KernelCall& call) override {
    // Never marked as launched, so such a kernel gets into no launch graph.
    if (call.code->attributes.any()) return launch_with_attributes(stream, call);
    if (launch_graphs_.launch(stream, call)) return kOk;
    const auto node = node_for(call);
    const auto& [grid, block, shared] = node.geometry;
    const Status status =
        driver_.launch(node.function, grid[0], grid[1], grid[2], block[0], block[1], block[2],
                       shared, stream, node.parameters, nullptr);
    if (status == kOk) launch_graphs_.mark_launched(call);
    return status;
  }

  const CompletionFlag* launch_with_flag(Stream stream, const KernelCall& call) override {
    return launch_graphs_.launch_with_flag(stream, call);
  }

  Status query_idle(Stream stream) override { return launch_graphs_.query_flagged(stream); }

  void forget_kernels() override {
    enter_thread();
    launch_graphs_.reset_all();
  }

  Status copy(Stream stream, Address target, Address source, std::size_t bytes,
              Direction direction) override {
    const auto function = direction == Direction::kToDevice ? driver_.copy_to_device
                          : direction == Direction::kToHost ? driver_.copy_to_host
                                                            : driver_.copy_on_device;
    return function(target, source, bytes, stream);
  }

  Status copy_rows(Stream stream, const RowCopy& copy) override {
    CudaDriver::Copy2D parameters{};
    parameters.source.address = copy.source;
    parameters.source.pitch = copy.source_pitch;
    parameters.target.address = copy.target;
    parameters.target.pitch = copy.target_pitch;
    parameters.width = copy.width;
    parameters.height = copy.rows;
    return driver_.copy_2d(&parameters, stream);
  }

  Status fill(Stream stream, Address target, std::uint32_t value, int width,
              std::size_t count) override {
    if (width == 1) return driver_.fill8(target, value, count, stream);
    if (width == 2) return driver_.fill16(target, value, count, stream);
    return driver_.fill32(target, value, count, stream);
  }

  Status prefetch(Stream stream, Address memory, std::size_t bytes, bool to_host) override {
    return driver_.prefetch(memory, bytes, to_host ? CudaDriver::kHostDevice : device_, stream);
  }

  Status record(Stream stream, Event event) override { return driver_.record_event(event, stream); }
  Status wait(Stream stream, Event event) override { return external_.wait(stream, event); }
  Status query(Event event) override { return driver_.query_event(event); }

  Status query_external(Stream stream) override { return external_.query(stream); }
  Status record_external(Stream stream, Event event) override {
    return external_.record(stream, event);
  }

  Stream call_stream() const override { return external_.call_stream(); }
  Status follow_default_stream(Stream stream) override { return external_.follow_default(stream); }
  Status precede_default_stream(Stream stream) override {
    return external_.precede_default(stream);
  }
  Status end_capture(Stream stream) override { return external_.end_capture(stream); }

  Status synchronize(Event event) override { return driver_.synchronize_event(event); }

  // The driver prints when it is asked to wait, but not when it is asked whether work is done.
  void flush_output(Event event) override {
    driver_.synchronize_event(event);
    std::fflush(stdout);
  }

  Nanoseconds elapsed(Event start, Event end) override {
    float milliseconds;
    if (driver_.elapsed_time(&milliseconds, start, end) != kOk) return -1;
    return static_cast<Nanoseconds>(double{milliseconds} * kMillisecond);
  }

  Status launch_executable(Stream stream, void* executable, Status*) override {
    return driver_.launch_graph(executable, stream);
  }

  Status build_graph(const std::vector<KernelCall>& calls, bool parallel, Graph& graph) override {
    // Our nodes carry no attributes, so these calls must be launched one by one.
    const auto has_attributes = [](const KernelCall& call) { return call.code->attributes.any(); };
    if (std::any_of(calls.begin(), calls.end(), has_attributes)) return kNotSupported;
    auto built = std::make_unique<CudaGraph>(driver_);
    const Status status = built->build(calls, parallel ? kGraphBranches : 1);
    if (status == kOk) graph = built.release();
    return status;
  }

  Status update_graph(Graph graph, std::size_t index, const KernelCall& call) override {
    return static_cast<CudaGraph*>(graph)->update(index, call);
  }

  Status launch_graph(Stream stream, Graph graph) override {
    return static_cast<CudaGraph*>(graph)->launch(stream);
  }

  void destroy_graph(Graph graph) override { delete static_cast<CudaGraph*>(graph); }

 private:
  Status launch_with_attributes(Stream stream, const KernelCall& call) const {
    using Attribute = CudaDriver::LaunchAttribute;
    const LaunchAttributes& wanted = call.code->attributes;
    const auto [x, y, z] = wanted.cluster;
    Attribute attributes[2];
    unsigned count = 0;
    if (wanted.cooperative) attributes[count++] = {Attribute::kCooperative, {1}};
    if (wanted.has_cluster()) attributes[count++] = {Attribute::kClusterSize, {x, y, z}};
    const auto node = node_for(call);
    const CudaDriver::LaunchConfig config{node.geometry, stream, attributes, count};
    return driver_.launch_with_attributes(&config, node.function, node.parameters, nullptr);
  }

  void check(Status status) const {
    if (status != kOk) throw std::runtime_error(describe(status));
  }

  const CudaDriver driver_{};
  // Never destroyed, since that could wait for a kernel while the process is trying to exit.
  LaunchGraphs& launch_graphs_ = *new LaunchGraphs(driver_);
  ExternalStreams external_{driver_};
  int device_ = 0;
  Handle context_ = nullptr;
  int priorities_[kPriorities];
};

}  // namespace

bool is_cuda_fault(Status status) {
  // Deinitialized, hardware errors, the ways a kernel can crash, and being ended from outside.
  static constexpr Status kSticky[] = {4,   214, 220, 226, 700, 702, 709, 710, 714,
                                       715, 716, 717, 718, 719, 721, 810, 911, 999};
  return std::count(std::begin(kSticky), std::end(kSticky), status) > 0;
}

std::shared_ptr<Device> open_cuda_device(int ordinal) {
  return std::make_shared<CudaDevice>(ordinal);
}

}  // namespace aiogpu

#include "cuda_launch_graphs.hpp"

#include <cstdlib>
#include <utility>

namespace aiogpu {
namespace {

// Launch graphs have not been checked on the drivers before this one.
constexpr int kOldestDriver = 13'000;

// The release makes what the kernel before it wrote to pinned memory visible to the host.
constexpr char kKernels[] = R"(
.version 7.0
.target sm_75
.address_size 64
.entry aiogpu_empty() { ret; }
.entry aiogpu_set_flag(.param .u64 flag) {
  .reg .u64 address;
  ld.param.u64 address, [flag];
  st.release.sys.u32 [address], 1;
  ret;
})";
constexpr Geometry kOneThread{{1, 1, 1}, {1, 1, 1}, 0};

// A kernel's note is one of these, or the block shape that the driver last accepted in a launch.
constexpr std::uint64_t kUnseen = 0, kNotPlain = ~kUnseen;

// Each axis of a block is at most 1,024, so the fields do not overlap.
std::uint64_t block_shape(const Geometry& geometry) {
  std::uint64_t shape = geometry.shared;
  for (std::uint32_t axis : geometry.block) shape = shape << 11 | axis;
  return shape;
}

// A graph reports a bad launch poorly, so a kernel must first have had an ordinary one.
bool has_been_accepted(const KernelCall& call) {
  return call.note->load(std::memory_order_relaxed) == block_shape(*call.geometry);
}

}  // namespace

void LaunchGraphs::add(Stream stream) {
  const std::lock_guard adding(adding_);
  if (!std::exchange(tried_loading_, true)) load_kernels();
  auto pair = std::make_unique<Pair>(driver_);
  if (!enabled_ || !(pair->flag = new_flag())) return;
  if (driver_.create_event(&pair->event, CudaDriver::kUntimedEvent) != kOk) return;
  const KernelCall set_flag{&flag_kernel_, &kOneThread, reinterpret_cast<std::byte*>(&pair->flag)};
  if (pair->plain.graph.build({empty_call()}, 1) != kOk) return;
  if (pair->with_flag.graph.build({empty_call(), set_flag}, 1, pair->event) != kOk) return;
  const std::unique_lock lock(mutex_);
  pairs_.emplace(stream, std::move(pair));
}

void LaunchGraphs::mark_launched(const KernelCall& call) const {
  if (!enabled_) return;
  const std::uint64_t known = call.note->load(std::memory_order_relaxed);
  const bool plain = known == kUnseen ? is_plain(*call.code) : known != kNotPlain;
  const std::uint64_t learned = plain ? block_shape(*call.geometry) : kNotPlain;
  if (learned != known) call.note->store(learned, std::memory_order_relaxed);
}

bool LaunchGraphs::launch(Stream stream, const KernelCall& call) {
  if (!has_been_accepted(call)) return false;
  const std::shared_lock lock(mutex_);
  Pair* pair = pair_for(stream);
  return pair && pair->plain.replay(stream, call);
}

const CompletionFlag* LaunchGraphs::launch_with_flag(Stream stream, const KernelCall& call) {
  if (!has_been_accepted(call)) return nullptr;
  const std::shared_lock lock(mutex_);
  Pair* pair = pair_for(stream);
  // If the last replay is still to set the flag, that would pass for the end of this kernel.
  if (!pair || !pair->flag->load()) return nullptr;
  pair->flag->store(0);
  if (pair->with_flag.replay(stream, call)) return pair->flag;
  pair->flag->store(1);
  return nullptr;
}

Status LaunchGraphs::query_flagged(Stream stream) {
  const std::shared_lock lock(mutex_);
  const Pair* pair = pair_for(stream);
  return pair ? driver_.query_event(pair->event) : driver_.query_stream(stream);
}

void LaunchGraphs::reset_all() {
  const std::unique_lock lock(mutex_);
  for (auto it = pairs_.begin(); it != pairs_.end();) {
    Pair& pair = *it->second;
    const bool emptied = pair.plain.reset(empty_call()) && pair.with_flag.reset(empty_call());
    it = emptied ? std::next(it) : pairs_.erase(it);
  }
}

bool LaunchGraphs::LaunchGraph::replay(Stream stream, const KernelCall& call) {
  holds_kernel = true;
  return graph.update(0, call) == kOk && graph.launch(stream) == kOk;
}

bool LaunchGraphs::LaunchGraph::reset(const KernelCall& empty) {
  return !std::exchange(holds_kernel, false) || graph.update(0, empty) == kOk;
}

void LaunchGraphs::load_kernels() {
  const char* plain_only = std::getenv("AIOGPU_PLAIN_LAUNCHES");
  int version = 0;
  driver_.get_version(&version);
  if (version < kOldestDriver || (plain_only && std::string(plain_only) == "1")) return;
  CudaDriver::Handle module;
  flag_kernel_.offsets = {0};
  enabled_ = driver_.load_module(&module, kKernels) == kOk &&
             driver_.get_function(&flag_kernel_.function, module, "aiogpu_set_flag") == kOk &&
             driver_.get_function(&empty_.function, module, "aiogpu_empty") == kOk;
}

KernelCall LaunchGraphs::empty_call() const { return {&empty_, &kOneThread, nullptr}; }

// Each has a cache line to itself. Pinning holds up every launch, so many are made at once.
CompletionFlag* LaunchGraphs::new_flag() {
  constexpr std::size_t kLine = 64, kAtOnce = 512;
  if (spare_flags_.empty()) {
    void* memory;
    if (driver_.allocate_host(&memory, kAtOnce * kLine, CudaDriver::kPortableMappedMemory)) {
      return nullptr;
    }
    for (std::size_t i = 0; i < kAtOnce; ++i) {
      spare_flags_.push_back(new (static_cast<std::byte*>(memory) + i * kLine) CompletionFlag{1});
    }
  }
  CompletionFlag* flag = spare_flags_.back();
  spare_flags_.pop_back();
  return flag;
}

LaunchGraphs::Pair* LaunchGraphs::pair_for(Stream stream) const {
  const auto found = pairs_.find(stream);
  return found == pairs_.end() ? nullptr : found->second.get();
}

// A graph keeps one kernel's cluster size for those after it, which then silently do not run.
// Local memory is left to the ordinary launch too, since the driver may have to make room for it.
bool LaunchGraphs::is_plain(const KernelCode& code) const {
  for (int attribute : {CudaDriver::kLocalBytes, CudaDriver::kNeedsClusterSize,
                        CudaDriver::kRequiredClusterWidth}) {
    int value = 0;
    if (driver_.function_attribute(&value, attribute, code.function) != kOk || value) return false;
  }
  return true;
}

}  // namespace aiogpu

// Drives a captured function and calls on another thread, with one seed's random choices.
#pragma once

#include <numeric>
#include <random>

#include "client.hpp"
#include "core/batching/batch.hpp"
#include "core/lending/lender.hpp"
#include "task_thread.hpp"

namespace aiogpu::testing {

// Every graph of a replica doubles the whole of that replica's input.
struct Doubler {
  static constexpr std::size_t kReplicas = 2, kMaxRows = 4;
  static inline std::vector<std::uint32_t> inputs[kReplicas], outputs[kReplicas];

  static constexpr std::uint32_t kBadValue = 0xbad0'0000;
  static inline std::uint32_t faults[kReplicas];

  template <std::size_t Replica>
  static Status replay() {
    if (std::count(inputs[Replica].begin(), inputs[Replica].end(), kBadValue) > 0) {
      __atomic_fetch_add(&faults[Replica], 1, __ATOMIC_RELEASE);
      std::fill(inputs[Replica].begin(), inputs[Replica].end(), 0);
    }
    std::transform(inputs[Replica].begin(), inputs[Replica].end(), outputs[Replica].begin(),
                   [](std::uint32_t value) { return 2 * value; });
    return kOk;
  }
};

class BatchingClient {
 public:
  BatchingClient(std::uint64_t seed, Tally& tally)
      : seed_(seed), random_(seed), tally_(tally), longest_(seed % 8 == 1 ? 80 * 1024 : 8) {
    device_ = std::make_shared<FlakyDevice>(seed, FlakyDevice::Odds{seed % 2 ? 0u : 200u, 10});
    PumpOptions options;
    options.max_streams = 1 + random_() % 3;
    options.cores = 16;
    options.timed = one_in(4);
    options.serial = one_in(8);
    pump_ = std::make_shared<Pump>(options);
    pump_->start(std::make_shared<StreamStock>(std::make_shared<Resources>(device_), 0));
    for (std::size_t replica = 0; replica < Doubler::kReplicas; ++replica) {
      Doubler::inputs[replica].assign((is_packed() ? kPackedLengths : Doubler::kMaxRows) * longest_,
                                      0);
      Doubler::outputs[replica] = Doubler::inputs[replica];
    }
    pinned_.assign(Doubler::kReplicas * kBatchesPerReplica, Doubler::inputs[0]);
    staging_ = pinned_;
    for (std::size_t length : {longest_ / 2, longest_}) buckets_.push_back(new_bucket(length));
  }

  void run() {
    const std::size_t count = longest_ > 8 ? 20 : 200;
    for (std::size_t i = 0; i < count; ++i) {
      if (seed_ % 5 == 0 && i == count / 2) pump_->stop();
      submit(calls_.emplace_back());
      if (one_in(6))
        cancel(calls_[calls_.size() - 1 - random_() % std::min<std::size_t>(i + 1, 8)]);
      if (one_in(10)) collect();
    }
    for (const Nanoseconds deadline = now() + 20'000 * kMillisecond; pending_ > 0; collect()) {
      CHECK(now() < deadline);
      std::this_thread::yield();
    }
    pump_->stop();
    caller_.stop();
    CHECK(caller_.join(20'000 * kMillisecond) && pump_->join(20'000 * kMillisecond));
    for (const auto& [rows, batches] : replays_->counters.batches_by_rows) {
      tally_["full batches"] += rows == Doubler::kMaxRows ? batches : 0;
    }
  }

 private:
  struct Call : ClientRecord {
    std::vector<std::uint32_t> input, output, expected;
    std::unique_ptr<HostArguments> host_arguments;
    bool is_bad = false;
    bool cancelled = false, settled = false;
  };

  // The size of a packed input, in longest rows: two for values, and the rest for a `Packing`.
  static constexpr std::size_t kPackedLengths = 12;

  bool one_in(unsigned odds) { return random_() % odds == 0; }
  bool is_packed() const { return seed_ % 4 == 2; }

  void make_packed(BatchGraph& graph, std::size_t total, std::size_t length) {
    graph.rows = Doubler::kMaxRows + 1;
    graph.total = total;
    graph.longest = length;
    for (std::size_t words : {2 * longest_, longest_, 4 * longest_})
      graph.inputs.push_back(graph.inputs.back() + words * sizeof(std::uint32_t));
  }

  std::shared_ptr<Bucket> new_bucket(std::size_t length) {
    auto bucket = std::make_shared<Bucket>();
    bucket->queue = replays_;
    bucket->max_rows = Doubler::kMaxRows;
    bucket->inputs = bucket->outputs = {{{length}, sizeof(std::uint32_t), is_packed()}};
    if (is_packed()) bucket->totals = {length, 2 * length};
    bucket->cells = length;
    bucket->fallback = std::make_shared<Bucket>();
    bucket->fallback->queue = eager_;
    for (std::size_t index = 0; index < Doubler::kReplicas; ++index) {
      Replica& replica = bucket->replicas.emplace_back();
      bucket->replica_count += index == 0 || length == longest_;  // buckets need not have as many
      replica.fault_counter = &Doubler::faults[index];
      for (std::size_t rows : {std::size_t{1}, Doubler::kMaxRows}) {
        BatchGraph& graph = replica.graphs.emplace_back();
        graph.handle = reinterpret_cast<void*>(index ? Doubler::replay<1> : Doubler::replay<0>);
        graph.rows = rows;
        graph.inputs = {reinterpret_cast<Address>(Doubler::inputs[index].data())};
        graph.outputs = {reinterpret_cast<Address>(Doubler::outputs[index].data())};
        if (is_packed()) make_packed(graph, bucket->totals[rows > 1], length);
      }
      for (int i = 0; i < kBatchesPerReplica; ++i) {
        const std::size_t block = index * kBatchesPerReplica + i;
        replica.pinned[i] = reinterpret_cast<std::byte*>(pinned_[block].data());
        replica.staging[i] = reinterpret_cast<Address>(staging_[block].data());
      }
    }
    return bucket;
  }

  Transfer transfer(std::vector<std::uint32_t>& array, Sharing sharing) {
    auto* data = reinterpret_cast<std::byte*>(array.data());
    const auto view = HostView::packed(data, array.size() * sizeof(std::uint32_t));
    if (one_in(4)) return {view, reinterpret_cast<Address>(data), 0, true, Sharing::kExclusive};
    return {view, 0, 0, true, sharing};
  }

  void describe_request(Call& call, Work& work) {
    Request& request = work.request;
    request.bucket = buckets_[random_() % buckets_.size()];
    request.rows = one_in(4) ? 1 + random_() % (3 * Doubler::kMaxRows) : 1;
    request.cells = request.bucket->cells - random_() % 3;
    request.extents = {request.cells, request.cells};
    call.output = call.input = std::vector<std::uint32_t>(request.rows * request.cells);
    std::iota(call.input.begin(), call.input.end(), random_() % 100'000 + 1);
    if ((call.is_bad = one_in(30))) call.input.back() = Doubler::kBadValue;
    for (std::uint32_t value : call.input) call.expected.push_back(2 * value);
    work.uploads = {transfer(call.input, Sharing::kCopied)};
    work.downloads = {transfer(call.output, Sharing::kExclusive)};
    call.host_arguments = lender_.lend(work, false);
    if (call.host_arguments) std::fill(call.input.begin(), call.input.end(), 0);
    tally_["split calls"] += request.rows > Doubler::kMaxRows;
  }

  void submit(Call& call) {
    Inbox::Entry& submission = pump_->draft();
    Work& work = submission.work;
    work.label = &label_;
    work.kind = one_in(5) ? WorkKind::kCall : WorkKind::kRequest;
    if (work.kind == WorkKind::kRequest) describe_request(call, work);
    submission.priority = static_cast<Priority>(random_() % kPriorities);
    submission.client = static_cast<ClientRecord*>(&call);
    ++pending_;
    if (work.kind != WorkKind::kCall) {
      pump_->post();
    } else if (pump_->post_call()) {
      hand_to_caller(call);
    }
  }

  void hand_to_caller(Call& call) {
    const auto make = [this, &call, fails = one_in(10)] {
      if (pump_->begin_call(call)) pump_->end_call(*call.ref.operation, fails);
    };
    caller_.add(make);
  }

  // It gets the requests that were still suspect when they were replayed alone.
  void serve_eager_batch() {
    Operation* call = pump_->begin_batch(*eager_);
    if (!call) return;
    for (BatchPart& part : call->work.batch.batch->parts) part.failure = {Cause::kClient};
    pump_->end_call(*call, false);
  }

  void cancel(Call& call) {
    if (call.settled) return;
    call.cancelled = true;
    pump_->with_scheduler([&](Scheduler& scheduler) { scheduler.cancel(call.ref); });
  }

  void collect() {
    std::vector<Message> messages;
    pump_->flush();
    pump_->outbox.take(messages, 64);
    for (const Message& message : messages) {
      Call& call = static_cast<Call&>(*message.record);
      if (message.kind == Notification::kBatchGranted) {
        ++tally_["eager batches"];
        caller_.add([this] { serve_eager_batch(); });
      } else {
        message.kind == Notification::kSettled ? check(call) : hand_to_caller(call);
      }
    }
  }

  void check(Call& call) {
    call.settled = true;
    --pending_;
    if (!call.sound()) {
      CHECK(call.cancelled || call.failure);
      pump_->with_scheduler([&](Scheduler& scheduler) { scheduler.reap(*call.ref.operation); });
    } else if (!call.cancelled) {
      CHECK(!call.is_bad && call.output == call.expected);
      ++tally_[call.input.empty() ? "calls" : longest_ > 8 ? "large rows" : "rows"];
    }
  }

  const std::uint64_t seed_;
  std::mt19937_64 random_;
  Tally& tally_;
  const std::size_t longest_;
  const Label label_{"doubler", 0};
  const std::shared_ptr<BatchQueue> replays_ =
      std::make_shared<BatchQueue>(&label_, Doubler::kReplicas);
  const std::shared_ptr<BatchQueue> eager_ = std::make_shared<BatchQueue>(&label_, 0);
  std::vector<std::shared_ptr<Bucket>> buckets_;
  Lender lender_;
  std::vector<std::vector<std::uint32_t>> pinned_, staging_;
  std::deque<Call> calls_;
  std::size_t pending_ = 0;
  std::shared_ptr<FlakyDevice> device_;
  std::shared_ptr<Pump> pump_;
  TaskThread caller_;
};

}  // namespace aiogpu::testing

// Drives a captured function and calls on another thread, with one seed's random choices.
#pragma once

#include <numeric>
#include <random>

#include "client.hpp"
#include "core/batching/captured.hpp"
#include "task_thread.hpp"

namespace aiogpu::testing {

// Every graph of a copy doubles the whole of that copy's input.
struct Doubler {
  static constexpr std::size_t kCopies = 2, kMaxRows = 4;
  static inline std::vector<std::uint32_t> inputs[kCopies], outputs[kCopies];

  template <std::size_t Copy>
  static Status replay() {
    std::transform(inputs[Copy].begin(), inputs[Copy].end(), outputs[Copy].begin(),
                   [](std::uint32_t value) { return 2 * value; });
    return kOk;
  }
};

class JoiningClient {
 public:
  JoiningClient(std::uint64_t seed, Tally& tally)
      : seed_(seed), random_(seed), tally_(tally), longest_(seed % 8 == 1 ? 80 * 1024 : 8) {
    device_ = std::make_shared<FlakyDevice>(seed, FlakyDevice::Odds{seed % 2 ? 0u : 200u, 10});
    PumpOptions options;
    options.max_streams = 1 + random_() % 3;
    options.cores = 16;
    options.timed = one_in(4);
    options.serial = one_in(8);
    pump_ = std::make_shared<Pump>(options);
    pump_->start(std::make_shared<StreamStock>(std::make_shared<Resources>(device_), 0));
    for (std::size_t copy = 0; copy < Doubler::kCopies; ++copy) {
      Doubler::inputs[copy].assign(Doubler::kMaxRows * longest_, 0);
      Doubler::outputs[copy] = Doubler::inputs[copy];
    }
    pinned_.assign(Doubler::kCopies * kBatchesPerCopy, Doubler::inputs[0]);
    staging_ = pinned_;
    for (std::size_t length : {longest_ / 2, longest_}) sets_.push_back(new_set(length));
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
    for (const auto& [rows, batches] : function_->counters.batches_by_rows) {
      tally_["full batches"] += rows == Doubler::kMaxRows ? batches : 0;
    }
    function_->waiting.clear();
  }

 private:
  struct Call : ClientRecord {
    std::vector<std::uint32_t> input, output;
    bool cancelled = false, settled = false;
  };

  bool one_in(unsigned odds) { return random_() % odds == 0; }

  std::shared_ptr<GraphSet> new_set(std::size_t length) {
    auto set = std::make_shared<GraphSet>();
    set->function = function_;
    set->inputs = set->outputs = {{1, length * sizeof(std::uint32_t)}};
    set->length = length;
    set->copies = std::vector<GraphSet::Copy>(Doubler::kCopies);
    for (std::size_t copy = 0; copy < Doubler::kCopies; ++copy) {
      for (std::size_t rows : {std::size_t{1}, Doubler::kMaxRows}) {
        RowsGraph& graph = set->copies[copy].graphs.emplace_back();
        graph.handle = reinterpret_cast<void*>(copy ? Doubler::replay<1> : Doubler::replay<0>);
        graph.rows = rows;
        graph.inputs = {reinterpret_cast<Address>(Doubler::inputs[copy].data())};
        graph.outputs = {reinterpret_cast<Address>(Doubler::outputs[copy].data())};
      }
      for (int i = 0; i < kBatchesPerCopy; ++i) {
        auto& block = pinned_[copy * kBatchesPerCopy + i];
        set->copies[copy].pinned[i] = reinterpret_cast<std::byte*>(block.data());
        auto& staging = staging_[copy * kBatchesPerCopy + i];
        set->copies[copy].staging[i] = reinterpret_cast<Address>(staging.data());
      }
    }
    return set;
  }

  Transfer transfer(std::vector<std::uint32_t>& array) {
    const std::size_t bytes = array.size() * sizeof(std::uint32_t);
    auto* data = reinterpret_cast<std::byte*>(array.data());
    if (one_in(4))
      return {{nullptr, bytes, bytes, {}, 0}, reinterpret_cast<Address>(data), 0, true};
    return {{data, bytes, bytes, {}, 0}, 0, 0, true};
  }

  void submit(Call& call) {
    Inbox::Entry& submission = pump_->draft();
    Work& work = submission.work;
    work.label = &label_;
    work.kind = one_in(5) ? WorkKind::kCall : WorkKind::kRows;
    if (work.kind == WorkKind::kRows) {
      work.graphs = sets_[random_() % sets_.size()];
      work.rows = one_in(4) ? 1 + random_() % (3 * Doubler::kMaxRows) : 1;
      work.length = work.graphs->length - random_() % 3;
      call.output = call.input = std::vector<std::uint32_t>(work.rows * work.length);
      std::iota(call.input.begin(), call.input.end(), random_() % 100'000 + 1);
      work.uploads = {transfer(call.input)};
      work.downloads = {transfer(call.output)};
      tally_["split calls"] += work.rows > Doubler::kMaxRows;
    }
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
      if (pump_->begin_call(call)) pump_->end_call(call, fails);
    };
    caller_.add(make);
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
      message.kind == Notification::kSettled ? check(call) : hand_to_caller(call);
    }
  }

  void check(Call& call) {
    call.settled = true;
    --pending_;
    if (!call.sound()) {
      CHECK(call.cancelled || call.failure);
      pump_->with_scheduler([&](Scheduler& scheduler) { scheduler.reap(*call.ref.operation); });
    } else if (!call.cancelled) {
      for (std::size_t i = 0; i < call.input.size(); ++i)
        CHECK(call.output[i] == 2 * call.input[i]);
      ++tally_[call.input.empty() ? "calls" : longest_ > 8 ? "large rows" : "rows"];
    }
  }

  const std::uint64_t seed_;
  std::mt19937_64 random_;
  Tally& tally_;
  const std::size_t longest_;
  const Label label_{"doubler", 0};
  const std::shared_ptr<CapturedFunction> function_ =
      std::make_shared<CapturedFunction>(&label_, Doubler::kCopies);
  std::vector<std::shared_ptr<GraphSet>> sets_;
  std::vector<std::vector<std::uint32_t>> pinned_, staging_;
  std::deque<Call> calls_;
  std::size_t pending_ = 0;
  std::shared_ptr<FlakyDevice> device_;
  std::shared_ptr<Pump> pump_;
  TaskThread caller_;
};

}  // namespace aiogpu::testing

// Random jobs over one block of memory, and the check of their outcomes against a replay.
#pragma once

#include <deque>
#include <random>

#include "check.hpp"
#include "core/client_record.hpp"
#include "core/ordering/hazards.hpp"
#include "kernels.hpp"

namespace aiogpu::testing {

enum class Kind {
  kLaunch,
  kBatch,
  kSideBySide,  // spread, or a parallel graph
  kHostArray,   // a launch with a transfer each way
  kUpload,
  kDownload,
  kFill,
  kCall,  // borrows a stream
  kWait,  // needs no stream
  kLease,
};

struct Job : ClientRecord {
  Kind kind;
  std::deque<Effect> effects;
  Range range;  // of a transfer or a fill
  Word value = 0;
  // Freed as soon as the job settles, so that AddressSanitizer sees any later use.
  Words host, scratch;
  std::size_t host_words = 0;
  std::vector<const Job*> needs;
  std::vector<const Effect*> follows;  // the launches of its needs, and those it is fenced by
  bool began_as_placeholder = false;
  bool fenced = false, leased = false, cancelled = false, failed_by_client = false;
  Word host_at_cancel = 0;

  bool settled = false;
  State state = State::kQueued;
  Cause cause = Cause::kNone;
  Word host_at_end = 0;

  // Both may then have run, in order, before the pump had seen either end.
  bool halted_behind(const Job& other) const {
    return abandoned && other.abandoned && outcome.lane == other.outcome.lane;
  }

  std::vector<Range> ranges(bool written) const {
    std::vector<Range> all;
    const bool either = began_as_placeholder;
    if (either || (kind == Kind::kDownload ? !written : written)) all.push_back(range);
    for (const Effect& effect : effects) {
      if (either || !written) all.push_back(effect.input);
      if (either || written || effect.mode != Mode::kOverwrite) all.push_back(effect.output);
    }
    return all;
  }
};

inline constexpr std::size_t kThreeChunksOfWords = 560'000;

// Under a sanitizer, copying is many times faster than filling.
inline Words zeros(std::size_t count) {
  static const Words all(kThreeChunksOfWords);
  return {all.begin(), all.begin() + count};
}

// Looks at every word of a small array, and at a sample of a large one.
inline Word digest(const Words& words) {
  Word sum = 0;
  for (std::size_t i = 0; i < words.size(); i += 1 + i / 512) sum = sum * 33 + words[i];
  return sum;
}

class Workload {
 public:
  // More than a staging block, so that a transfer of it goes through the copier.
  static constexpr std::size_t kWords = 20'000;

  explicit Workload(std::uint64_t seed) : random_(seed), crowded_(std::size_t{64} << below(7)) {}

  std::size_t below(std::size_t limit) { return random_() % limit; }
  bool one_in(std::size_t odds) { return below(odds) == 0; }

  Job& add(Kind kind) {
    Job& job = jobs.emplace_back();
    job.kind = kind;
    job.value = static_cast<Word>(random_());
    if (kind == Kind::kUpload || kind == Kind::kDownload || kind == Kind::kFill) {
      job.range = one_in(8) ? Range{0, kWords} : pick_range();
      if (kind != Kind::kFill) job.host_words = job.range.size();
    } else if (kind == Kind::kBatch || kind == Kind::kSideBySide) {
      add_batch(job);
    } else if (kind != Kind::kWait && kind != Kind::kLease) {
      Effect& effect = add_effect(job);
      if (kind == Kind::kHostArray) {
        effect.scratch_words = job.host_words = one_in(12)  ? kThreeChunksOfWords
                                                : one_in(3) ? 30'000
                                                            : 200;
      }
      if (kind != Kind::kCall && one_in(10)) effect.kernel = Kernels::kWithToken;
      if (one_in(25)) effect.delay = (one_in(4) ? 3000 : 200) * kMicrosecond;
    }
    job.host = initial_host(job);
    return job;
  }

  Kind pick_kind() {
    return one_in(2) ? Kind::kLaunch : static_cast<Kind>(below(static_cast<int>(Kind::kLease)));
  }

  // A placeholder counts everything as written, and has nothing to run.
  Work work_for(Job& job, bool placeholder) {
    job.began_as_placeholder |= placeholder;
    Work work;
    work.label = &kernels.label;
    const auto access = [&](Range range, Mode mode) {
      work.access(address(range), range.size() * sizeof(Word), placeholder ? Mode::kUpdate : mode);
    };
    const std::size_t bytes = job.host_words * sizeof(Word);
    const HostView host{reinterpret_cast<std::byte*>(job.host.data()), bytes, bytes, {}, 0};
    Address scratch = 0;
    if (placeholder) {
      // Its transfers come with the amendment.
    } else if (job.kind == Kind::kHostArray) {
      work.uses_scratch = true;
      scratch = kScratch | work.reserve(bytes);
      work.downloads = work.uploads = {{host, scratch, 0, false}};
    } else if (job.kind == Kind::kFill) {
      work.commands.push_back(Fill{address(job.range), job.value, 4, job.range.size()});
    } else if (bytes > 0) {
      auto& transfers = job.kind == Kind::kUpload ? work.uploads : work.downloads;
      transfers.push_back({host, address(job.range), work.reserve(bytes), false});
    }
    access(job.range, job.kind == Kind::kDownload ? Mode::kRead : Mode::kOverwrite);
    for (Effect& effect : job.effects) {
      if (!placeholder && job.kind != Kind::kCall) kernels.add_launch(work, effect, scratch);
      access(effect.input, Mode::kRead);
      access(effect.output, effect.mode);
    }
    if (job.leased) work.order_on(reinterpret_cast<Address>(this), Mode::kOverwrite);
    if (placeholder) return work;
    if (job.kind == Kind::kCall) work.kind = WorkKind::kBorrow;
    if (job.kind == Kind::kLease) work.kind = WorkKind::kLease;
    if (job.kind == Kind::kBatch && one_in(3)) work.issue_mode = IssueMode::kWhole;
    if (job.kind == Kind::kSideBySide && !job.leased) {
      work.issue_mode = merge_if_independent(work) ? IssueMode::kParallel : IssueMode::kSpread;
    }
    return work;
  }

  // Runs what ran, in submission order, on fresh memory.
  void check(bool halted) const {
    Words model(kWords);
    std::string spoiled(kWords, ' ');  // marks each word that failed work was to write
    for (const Job& job : jobs) {
      // The launches of a spread batch can fail each other.
      if (job.kind == Kind::kSideBySide) mark_spoiled(job, spoiled);
      check_outcome(job, halted, spoiled);
      mark_spoiled(job, spoiled);
      Words host = initial_host(job);
      for (const Effect& effect : job.effects) {
        if (effect.runs) effect.apply(model.data(), host.data());
      }
      if (job.state != State::kFinished) continue;
      Word* const place = model.data() + job.range.begin;
      if (job.kind == Kind::kFill) std::fill_n(place, job.range.size(), job.value);
      if (job.kind == Kind::kUpload) std::copy(host.begin(), host.end(), place);
      if (job.kind == Kind::kDownload) std::copy_n(place, host.size(), host.begin());
      if (!job.incomplete) CHECK(job.host_at_end == digest(host));
    }
    // A halt leaves it open how far the abandoned transfers got.
    if (!halted) CHECK(memory_ == model);
  }

  std::deque<Job> jobs;
  Kernels kernels;

 private:
  Address address(Range range) { return reinterpret_cast<Address>(memory_.data() + range.begin); }

  static Words initial_host(const Job& job) {
    Words host = zeros(job.host_words);
    for (std::size_t i = 0; i < host.size(); i += 1 + i / 512) host[i] = job.value + i;
    return host;
  }

  // Mostly whole small buffers, some views that straddle them, and one that spans dozens.
  Range pick_range() {
    if (one_in(12)) return {0, 512};
    const std::size_t begin = below(crowded_);
    return one_in(4) ? Range{begin, begin + 1 + below(24)}
                     : Range{begin / 8 * 8, begin / 8 * 8 + 8};
  }

  Effect& add_effect(Job& job) {
    Effect& effect = job.effects.emplace_back();
    effect.memory = memory_.data();
    effect.follows = &job.follows;
    effect.input = pick_range();
    // Often out of the way, so that readers of the crowded part pile up.
    const std::size_t apart = 8192 + below(1024) * 8;
    effect.output = below(4) < aloofness_ ? Range{apart, apart + 8} : pick_range();
    effect.mode = one_in(2) ? Mode::kUpdate : one_in(2) ? Mode::kOverwrite : Mode::kAtomic;
    effect.salt = static_cast<Word>(random_());
    return effect;
  }

  // Few shapes, so that they come back and become graphs.
  void add_batch(Job& job) {
    const std::size_t count = one_in(30) ? 300 : one_in(2) ? 5 : 20;
    const int kernel = static_cast<int>(below(Kernels::kPlain));
    const bool independent = one_in(2);
    const Range shared = pick_range();
    for (std::size_t i = 0; i < count; ++i) {
      Effect& effect = add_effect(job);
      effect.kernel = kernel;
      if (!independent) continue;
      effect.input = shared;
      effect.output = {5000 + i * 8, 5008 + i * 8};
    }
  }

  static void check_outcome(const Job& job, bool halted, std::string_view spoiled) {
    CHECK(job.settled && job.state > State::kRunning);
    bool any_ran = false, earlier_ran = true;
    for (const Effect& effect : job.effects) {
      CHECK(effect.runs <= 1 && !effect.ran_early);
      if (job.state == State::kFinished) CHECK(effect.runs == 1);
      if (job.kind == Kind::kBatch && effect.runs) CHECK(earlier_ran);
      any_ran |= earlier_ran = effect.runs;
    }
    bool needs_met = true;
    for (const Job* need : job.needs) {
      needs_met &= need->sound();
      if (any_ran || job.state == State::kFinished)
        CHECK(need->sound() || job.halted_behind(*need));
    }
    if (job.state == State::kDropped) CHECK(job.cancelled);
    if (job.state == State::kDropped && job.effects.size() == 1) CHECK(!any_ran);
    if (job.cancelled && !job.abandoned) CHECK(job.host_at_end == job.host_at_cancel);

    if (job.cause == Cause::kClient) CHECK(job.failed_by_client);
    if (job.cause == Cause::kFault || job.cause == Cause::kClosed) CHECK(halted);
    if (job.cause == Cause::kDependencyDropped) CHECK(!needs_met);
    if (job.cause == Cause::kDependencyFailed) {
      CHECK(!needs_met || job.fenced || reads_any(job, spoiled));
      if (job.kind != Kind::kSideBySide) CHECK(!any_ran);
    }
  }

  static void mark_spoiled(const Job& job, std::string& spoiled) {
    if (job.state != State::kFailed || job.cause == Cause::kDependencyDropped) return;
    for (Range range : job.ranges(true))
      spoiled.replace(range.begin, range.size(), range.size(), 'x');
  }

  static bool reads_any(const Job& job, std::string_view spoiled) {
    for (Range range : job.ranges(false)) {
      if (spoiled.substr(range.begin, range.size()).find('x') != spoiled.npos) return true;
    }
    return false;
  }

  std::mt19937_64 random_;
  const std::size_t crowded_;  // words that most accesses fall in
  const std::size_t aloofness_ = below(5);
  Words memory_ = Words(kWords);
};

}  // namespace aiogpu::testing

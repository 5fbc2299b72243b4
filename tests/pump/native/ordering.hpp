// The order of large crowds with any overlaps, played on the scheduler alone.
#pragma once

#include <random>

#include "scenarios.hpp"

namespace aiogpu::testing {

// Runs operations in a random order of those that the scheduler offers, amid cancels, failures,
// amendments and rebuilds that are never waited for. Each cell of memory knows who last used it.
class RandomOrder {
 public:
  explicit RandomOrder(std::uint64_t seed) : random_(seed), cells_(std::size_t{8} << below(8)) {}

  void play(std::size_t count) {
    const std::size_t pace = 1 + below(30);
    while (jobs_.size() < count) {
      submit();
      if (below(pace) == 0) finish_one();
      if (below(pace) == 0) release_one();
      if (below(10) == 0) scheduler_.cancel(jobs_[below(jobs_.size())].ref);
      if (below(200) == 0) scheduler_.reorder();
    }
    while (release_one() | finish_one() | scheduler_.behind()) {
      if (below(4) == 0) scheduler_.catch_up();
    }
    check_failures();
  }

 private:
  struct Job {
    std::vector<Access> accesses;
    std::size_t number;
    Ref ref{};
    bool fails = false;
  };

  struct Cell {
    std::size_t latest[4] = {};  // the highest number that has started, by mode
    int running[4] = {};
    bool spoiled = false, spoiled_by_atomic = false;
  };

  static bool conflict(Mode a, int b) {
    return a != static_cast<Mode>(b) || a == Mode::kUpdate || a == Mode::kOverwrite;
  }

  std::size_t below(std::size_t limit) { return random_() % limit; }

  static Work work_for(const Job& job, bool placeholder) {
    Work work;
    work.commands.push_back(Prefetch{});
    work.accesses = job.accesses;
    for (Access& each : work.accesses) each.mode = placeholder ? Mode::kUpdate : each.mode;
    return work;
  }

  void submit() {
    Job& job = jobs_.emplace_back(Job{{}, jobs_.size() + 1});
    for (std::size_t i = below(3); i < 3; ++i) {
      const bool wide = below(narrowness_) == 0;
      const Address begin = below(cells_.size());
      const Address end = begin + 1 + (wide ? below(cells_.size() - begin) : 0);
      const Mode mode = below(4) < (wide ? 3 : 1) ? Mode::kRead : static_cast<Mode>(below(4));
      job.accesses.push_back({begin, end, mode});
    }
    job.fails = below(failure_odds_) == 0;
    Submission submission;
    submission.held = below(20) == 0;
    submission.work = work_for(job, submission.held);
    submission.client = &job;
    job.ref = scheduler_.submit(submission);
    if (submission.held) held_.push_back(&job);
  }

  template <class T>
  T* take_any(std::vector<T*>& all) {
    if (all.empty()) return nullptr;
    std::swap(all[below(all.size())], all.back());
    T* const taken = all.back();
    all.pop_back();
    return taken;
  }

  bool release_one() {
    Job* job = take_any(held_);
    if (!job) return false;
    Work work = work_for(*job, false);
    scheduler_.amend(job->ref, work);
    if (below(2) == 0) scheduler_.reorder();
    scheduler_.resume(job->ref, Verdict::kProceed, 0, {});
    return true;
  }

  template <class Visit>
  void for_each_cell(const Job& job, Visit visit) {
    for (const Access& access : job.accesses) {
      for (Address at = access.begin; at < access.end; ++at) visit(cells_[at], access.mode);
    }
  }

  bool finish_one() {
    while (Operation* operation = scheduler_.next()) {
      const Job& job = *static_cast<Job*>(operation->client);
      for_each_cell(job, [&](Cell& cell, Mode mode) {
        for (int other = 0; other < 4; ++other) {
          if (conflict(mode, other)) CHECK(cell.latest[other] < job.number && !cell.running[other]);
        }
      });
      for_each_cell(job, [&](Cell& cell, Mode mode) {
        std::size_t& latest = cell.latest[static_cast<int>(mode)];
        latest = std::max(latest, job.number);
        ++cell.running[static_cast<int>(mode)];
      });
      running_.push_back(operation);
    }
    Operation* operation = take_any(running_);
    if (!operation) return false;
    const Job& job = *static_cast<Job*>(operation->client);
    for_each_cell(job, [](Cell& cell, Mode mode) { --cell.running[static_cast<int>(mode)]; });
    if (job.fails) operation->run.failure = {Cause::kRefused};
    scheduler_.issued(*operation, Issued::kDone);
    return true;
  }

  // However coarse the order, just those fail that would read failed work's output.
  void check_failures() {
    for (const Job& job : jobs_) {
      const Operation& operation = *job.ref.operation;
      CHECK(operation.settled());
      if (operation.state == State::kDropped) continue;
      bool reads_spoiled = false, overwrites = false;
      for_each_cell(job, [&](Cell& cell, Mode mode) {
        overwrites |= mode == Mode::kOverwrite;
        reads_spoiled |= mode != Mode::kOverwrite &&
                         (cell.spoiled || (cell.spoiled_by_atomic && mode != Mode::kAtomic));
      });
      const bool passed_on = operation.failure.cause == Cause::kDependencyFailed;
      CHECK(passed_on == reads_spoiled || (overwrites && !passed_on));
      for_each_cell(job, [&](Cell& cell, Mode mode) {
        if (operation.failure && mode != Mode::kRead) {
          (mode == Mode::kAtomic ? cell.spoiled_by_atomic : cell.spoiled) = true;
        } else if (!operation.failure && mode == Mode::kOverwrite) {
          cell.spoiled = cell.spoiled_by_atomic = false;
        }
      });
    }
  }

  std::mt19937_64 random_;
  std::vector<Cell> cells_;
  const std::size_t narrowness_ = std::size_t{2} << below(8);
  const std::size_t failure_odds_ = std::size_t{20} << below(10);
  Scheduler scheduler_{8};
  std::deque<Job> jobs_;
  std::vector<Job*> held_;
  std::vector<Operation*> running_;
};

// Counts edges and junctions, of which each shape would make count * count / 2 if ordered exactly.
inline void overlaps_cost_a_constant_each(std::size_t count) {
  std::mt19937_64 random(1);
  const auto anywhere = [&](Mode mode) {
    const Address a = random() % count, b = random() % count;
    return Access{std::min(a, b), std::max(a, b) + 1, mode};
  };
  const auto cell = [](Address i) { return Access{i, i + 1, Mode::kOverwrite}; };
  const std::function<std::vector<Access>(Address)> shapes[] = {
      [&](Address i) { return std::vector{Access{0, i + 1, Mode::kRead}, cell(i + 1)}; },
      [&](Address i) {
        return std::vector{Access{i, i + count / 4, Mode::kRead}, cell(i + count / 4)};
      },
      [&](Address i) {
        return std::vector{Access{i, 2 * count - i, i % 2 ? Mode::kRead : Mode::kAtomic}};
      },
      [&](Address) { return std::vector{anywhere(Mode::kRead), cell(random() % count)}; },
      [&](Address i) { return std::vector{anywhere(i % 2 ? Mode::kRead : Mode::kAtomic)}; },
  };
  for (const auto& shape : shapes) {
    Stage stage;
    Operation& head = stage.hold({kWriteAll});
    for (Address i = 0; i < count; ++i) stage.submit(shape(i));
    stage.catch_up();
    const Operation* each = &head;
    while (each->older) each = each->older;
    std::size_t edges = 0;
    for (; each; each = each->newer) edges += each->successors.size();
    CHECK(edges < 64 * count && stage.scheduler.size() < 4 * count);
    stage.resume(head, Verdict::kProceed);
    CHECK(stage.run() == count + 1);
  }
}

inline void long_chores_are_done_in_slices(std::size_t count) {
  const std::size_t slices = count / 2048;
  Stage stage;
  Operation& head = stage.hold({kWriteAll});
  for (Address i = 0; i < count; ++i) stage.submit({{i, i + 1, Mode::kUpdate}}, {head.ref()});
  stage.catch_up();
  stage.submit({kReadAll});
  CHECK(stage.catch_up() > slices);

  stage.scheduler.reorder();
  Operation& bystander = stage.submit({{1 << 21, 1 << 22, Mode::kUpdate}});
  CHECK(stage.scheduler.next() == &bystander);
  CHECK(stage.catch_up() > slices);

  stage.scheduler.cancel(head.ref());
  CHECK(stage.catch_up() > slices);
  CHECK(stage.scheduler.notifications.size() == count + 1);
}

inline void check_ordering(std::size_t crowd) {
  for (std::uint64_t seed = 0; seed < crowd / 250; ++seed) {
    context = "order, seed " + std::to_string(seed);
    RandomOrder(seed).play(1500);
  }
  context = "crowds";
  overlaps_cost_a_constant_each(crowd);
  long_chores_are_done_in_slices(crowd);
}

}  // namespace aiogpu::testing

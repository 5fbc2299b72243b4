// Tests the pump without Python. test_pump_sanitizers.py builds and runs this.
//
//   pump_test stress FIRST_SEED ROUNDS    prints how often each thing happened
//   pump_test scenarios CROWD_SIZE
#include "batching.hpp"
#include "bursts.hpp"
#include "client.hpp"
#include "ordering.hpp"
#include "scenarios.hpp"

int main(int count, char** arguments) {
  using namespace aiogpu::testing;
  const std::string mode = count > 1 ? arguments[1] : "";
  if (mode == "scenarios" && count == 3) {
    context = mode;
    play_scenarios(std::stoul(arguments[2]));
    check_ordering(std::stoul(arguments[2]));
    check_bursts();
    return 0;
  }
  if (mode != "stress" || count != 4) {
    std::fputs("usage: pump_test stress FIRST_SEED ROUNDS | scenarios CROWD_SIZE\n", stderr);
    return 2;
  }
  constexpr std::size_t kJobsPerRound = 400;
  const std::uint64_t first = std::stoull(arguments[2]), end = first + std::stoull(arguments[3]);
  Tally tally;
  for (std::uint64_t seed = first; seed < end; ++seed) {
    context = "seed " + std::to_string(seed);
    Client(seed, tally).run(kJobsPerRound);
    BatchingClient(seed, tally).run();
  }
  for (const auto& [name, times] : tally) std::printf("%s: %zu\n", name.c_str(), times);
}

// Kernels whose result depends on the order they run in, and that note whether they ran.
#pragma once

#include <array>
#include <thread>

#include "../_devices/cpu/include/aiogpu_cpu_entry.h"
#include "core/work.hpp"

namespace aiogpu::testing {

using Word = std::uint32_t;
using Words = std::vector<Word>;

struct Range {
  std::size_t begin = 0, end = 0;

  std::size_t size() const { return end - begin; }
};

// What one launch does to the shared memory.
struct Effect {
  Word* memory = nullptr;
  Range input, output;
  Mode mode = Mode::kUpdate;  // of the output
  Word salt = 0;
  int kernel = 0;
  std::size_t scratch_words = 0;
  Nanoseconds delay = 0;
  bool faults = false;
  const std::vector<const Effect*>* follows = nullptr;  // these must have run by then

  // Plain, so that ThreadSanitizer reports a read that the pump has not ordered after the write.
  int runs = 0;
  bool ran_early = false;

  // Touches only every so many words of a large scratch buffer, which still covers each chunk.
  void apply(Word* words, Word* scratch) const {
    constexpr std::size_t kStride = 61;
    Word sum = salt;
    for (std::size_t i = input.begin; i < input.end; ++i) sum = sum * 31 + words[i];
    for (std::size_t i = 0; i < scratch_words; i += kStride)
      scratch[i] = sum = sum * 7 + scratch[i];
    for (std::size_t i = output.begin; i < output.end; ++i) {
      if (mode == Mode::kAtomic) {
        __atomic_fetch_add(&words[i], sum, __ATOMIC_RELAXED);
      } else {
        words[i] = (mode == Mode::kUpdate ? words[i] * 3 : 0) + sum + static_cast<Word>(i);
      }
    }
  }
};

struct Parameters {
  Effect* effect;
  Word* scratch;
  CancelToken token;
};

inline int run_effect(aiogpu_cpu_launch* launch) {
  Parameters parameters;
  std::memcpy(&parameters, launch->parameters[0], sizeof parameters);
  auto& [effect, scratch, token] = parameters;
  const auto stopped = [&token = token] {
    return token.flag && __atomic_load_n(token.flag, __ATOMIC_RELAXED) == token.stop_value;
  };
  for (const Nanoseconds end = now() + effect->delay; now() < end && !stopped();) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  if (effect->faults) return 1;
  if (effect->follows) {
    for (const Effect* earlier : *effect->follows) effect->ran_early |= earlier->runs == 0;
  }
  effect->apply(effect->memory, scratch);
  ++effect->runs;
  return 0;
}

class Kernels {
 public:
  static constexpr int kPlain = 3, kWithToken = kPlain;

  Kernels() {
    for (std::size_t i = 0; i < all_.size(); ++i) {
      all_[i].id = i + 1;
      all_[i].label = &label;
      all_[i].function = reinterpret_cast<void*>(run_effect);
      all_[i].offsets = {0};
      all_[i].parameter_bytes = sizeof(Parameters);
    }
    all_[0].is_loop_free = true;
    all_[kWithToken].token_offsets = {offsetof(Parameters, token)};
  }

  void add_launch(Work& work, Effect& effect, Address scratch = 0) {
    const std::size_t base = work.add_launch(all_[effect.kernel], kGeometry);
    work.set_pointer(base + offsetof(Parameters, effect), reinterpret_cast<Address>(&effect));
    work.set_pointer(base + offsetof(Parameters, scratch), scratch);
  }

  // As a function that was lent the stream would.
  void launch_directly(Device& device, Stream stream, Effect& effect) {
    Parameters parameters{&effect, nullptr, {}};
    device.launch(stream, {&all_[0], &kGeometry, reinterpret_cast<std::byte*>(&parameters)});
  }

  const Label label{"test", 0};

 private:
  static constexpr Geometry kGeometry{{1, 1, 1}, {1, 1, 1}, 0};
  std::array<Kernel, kPlain + 1> all_;
};

}  // namespace aiogpu::testing

// Operations that stand for work on other people's streams and events.
//
// The loop's thread may not record an event, so a fence on a stream is placed when the pump
// reaches it, and every submission until then shares it.
#pragma once

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <vector>

#include "core/ordering/dependencies.hpp"

namespace aiogpu {

class Fences {
 public:
  Operation& fence_for(External external, Dependencies& dependencies) {
    static const Label kLabel{"the caller's stream or event", 0};
    Source& source = sources_[external.handle];
    if (!source.unplaced) {
      source.unplaced = &dependencies.add();
      source.unplaced->fence = external;
      source.unplaced->work.label = &kLabel;
      if (source.placed < kMaxDepth) due_.push_back(source.unplaced);
    }
    return *source.unplaced;
  }

  bool any_due() const { return !due_.empty(); }
  bool uses(void* handle) const { return sources_.count(handle) > 0; }
  const std::vector<Operation*>& watched() const { return watched_; }

  Operation& take_due() {
    Operation& fence = *due_.front();
    due_.pop_front();
    Source& source = sources_[fence.fence->handle];
    source.unplaced = nullptr;
    ++source.placed;
    return fence;
  }

  void watch(Operation& fence) { watched_.push_back(&fence); }

  void passed(Operation& fence) {
    const auto at = std::find(watched_.begin(), watched_.end(), &fence);
    if (at != watched_.end()) watched_.erase(at);
    const auto it = sources_.find(fence.fence->handle);
    Source& source = it->second;
    if (source.placed-- == kMaxDepth && source.unplaced) due_.push_back(source.unplaced);
    if (source.placed == 0 && !source.unplaced) sources_.erase(it);
  }

 private:
  struct Source {
    Operation* unplaced = nullptr;
    std::size_t placed = 0;
  };

  std::unordered_map<void*, Source> sources_;
  std::deque<Operation*> due_;
  std::vector<Operation*> watched_;
};

}  // namespace aiogpu

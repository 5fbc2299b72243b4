// Decides when the lanes of a warp that wait for one another may go on, and with what results.
// Sets of lanes are bit masks.
#pragma once

#include "aiogpu_cpu_executor.h"

using __aiogpu::WarpOperation;

inline unsigned lowest_lane(unsigned lanes) { return __builtin_ctz(lanes); }

class Warp {
 public:
  struct Request {
    WarpOperation operation;
    unsigned mask;
    long long value;
    unsigned source_lane;
  };

  unsigned live = 0;     // have not returned
  unsigned running = 0;  // of those, the ones that neither wait nor sleep

  void reset(unsigned lanes) {
    live = running = lanes;
    requesting_ = converging_ = convergences_ = 0;
  }

  unsigned requesting() const { return requesting_; }
  long long result(unsigned lane) const { return results_[lane]; }

  void request(unsigned lane, const Request& request) {
    requests_[lane] = request;
    requesting_ |= 1u << lane;
  }

  // Completes the operation that `lane` waits in, if everyone has arrived. Returns who may go on.
  unsigned complete(unsigned lane) {
    const Request& request = requests_[lane];
    const unsigned group = request.mask & live;
    if (group & ~requesting_) return 0;
    for (unsigned rest = group; rest; rest &= rest - 1) {
      const Request& other = requests_[lowest_lane(rest)];
      if (other.operation != request.operation || (other.mask & live) != group) return 0;
    }
    const long long combined = combine(request.operation, group);
    for (unsigned rest = group; rest; rest &= rest - 1) {
      results_[lowest_lane(rest)] = result_for(requests_[lowest_lane(rest)], group, combined);
    }
    requesting_ &= ~group;
    return group;
  }

  void ask_active_mask(unsigned lane, int site) {
    sites_[lane] = site;
    converging_ |= 1u << lane;
  }

  // Answers __activemask() once no further lane can arrive. Returns who may go on.
  unsigned converge() {
    if (running || !converging_) return 0;
    // The earliest call in the source goes first, so that lanes in a branch catch up with those
    // past it. Now and then the latest does, in case the earliest is in a loop that waits for it.
    const bool earliest = ++convergences_ % 1024 != 0;
    int site = sites_[lowest_lane(converging_)];
    unsigned group = 0;
    for (unsigned rest = converging_; rest; rest &= rest - 1) {
      const int other = sites_[lowest_lane(rest)];
      if (earliest ? other < site : other > site) site = other, group = 0;
      if (other == site) group |= rest & -rest;
    }
    for (unsigned rest = group; rest; rest &= rest - 1) results_[lowest_lane(rest)] = group;
    converging_ &= ~group;
    return group;
  }

 private:
  long long combine(WarpOperation operation, unsigned group) const {
    long long total = requests_[lowest_lane(group)].value;
    if (operation == WarpOperation::ballot) total = total ? group & -group : 0;
    for (unsigned rest = group & (group - 1); rest; rest &= rest - 1) {
      const long long value = requests_[lowest_lane(rest)].value;
      switch (operation) {
        case WarpOperation::ballot:
          total |= value ? rest & -rest : 0;
          break;
        case WarpOperation::add:
          total += value;
          break;
        case WarpOperation::min:
          total = value < total ? value : total;
          break;
        case WarpOperation::max:
          total = value > total ? value : total;
          break;
        case WarpOperation::bit_and:
          total &= value;
          break;
        case WarpOperation::bit_or:
          total |= value;
          break;
        case WarpOperation::bit_xor:
          total ^= value;
          break;
        default:
          return 0;
      }
    }
    return total;
  }

  long long result_for(const Request& request, unsigned group, long long combined) const {
    if (request.operation == WarpOperation::shuffle) {
      // CUDA leaves the value of a lane that takes no part undefined.
      return group >> request.source_lane & 1 ? requests_[request.source_lane].value : 0;
    }
    if (request.operation != WarpOperation::match) return combined;
    unsigned peers = 0;
    for (unsigned rest = group; rest; rest &= rest - 1) {
      if (requests_[lowest_lane(rest)].value == request.value) peers |= rest & -rest;
    }
    return peers;
  }

  unsigned requesting_ = 0;
  unsigned converging_ = 0;
  unsigned convergences_ = 0;
  Request requests_[32];
  int sites_[32];
  long long results_[32];
};

// Waits for other people's streams, without spoiling a capture that one of them is making.
//
// An event on the default stream follows every blocking stream, including the one that calls share.
// CUDA cannot list those streams, so nothing less will wait for them. But the default stream may
// not be touched while one of them is being captured. An idle blocking stream of ours then stands
// in for it: an event there follows the default stream's own work alone.
#pragma once

#include <mutex>

#include "cuda_driver.hpp"

namespace aiogpu {

class ExternalStreams {
 public:
  explicit ExternalStreams(const CudaDriver& driver) : driver_(driver) {}

  Status open(int priority) {
    Status status = driver_.create_stream(&calls_, CudaDriver::kBlockingStream, priority);
    if (status == kOk) status = driver_.create_stream(&stand_in_, CudaDriver::kBlockingStream, 0);
    if (status == kOk) status = driver_.create_stream(&idle_, CudaDriver::kNonBlockingStream, 0);
    return status == kOk ? driver_.create_event(&link_, CudaDriver::kUntimedEvent) : status;
  }

  Stream call_stream() const { return calls_; }

  Status query(Stream stream) {
    if (!stream) return can_touch_default() ? driver_.query_stream(nullptr) : kNotReady;
    if (stream == kPerThreadStream) return kNotReady;
    if (stream == kCallStream) return is_capturing(calls_) ? kOk : driver_.query_stream(calls_);
    if (is_capturing(stream)) return kCapturing;
    // Only an event tells whether a blocking stream would wait for the default one.
    unsigned flags = 0;
    if (Status status = driver_.stream_flags(stream, &flags)) return status;
    return flags == CudaDriver::kBlockingStream ? kNotReady : driver_.query_stream(stream);
  }

  Status record(Stream stream, Event event) {
    // Another thread's own default stream cannot be named here, but it is a blocking one.
    if (!stream || stream == kPerThreadStream) {
      const Relaxed relaxed(driver_);
      stream = can_touch_default() ? nullptr : stand_in_;
    }
    return driver_.record_event(event, stream == kCallStream ? calls_ : stream);
  }

  Status wait(Stream stream, Event event) const {
    return driver_.wait_event(stream == kPerThreadStream ? nullptr : stream, event, 0);
  }

  Status follow_default(Stream stream) {
    const std::lock_guard lock(link_mutex_);
    // The call stream follows the default stream by itself, but only this event makes that follow
    // other blocking streams. A leased stream must not wait for the calls.
    if (stream == calls_) return record(nullptr, link_);
    if (Status status = driver_.record_event(link_, stand_in_)) return status;
    return driver_.wait_event(stream, link_, 0);
  }

  // The default stream follows the stand-in, as it does every blocking stream.
  Status precede_default(Stream stream) {
    if (is_capturing(stream)) return kOk;
    const std::lock_guard lock(link_mutex_);
    if (Status status = driver_.record_event(link_, stream)) return status;
    if (Status status = driver_.wait_event(stand_in_, link_, 0)) return status;
    return driver_.record_event(link_, stand_in_);
  }

  // Throws away a capture that was left open, which would swallow all later work.
  Status end_capture(Stream stream) const {
    if (!is_capturing(stream)) return kOk;
    CudaDriver::Handle graph = nullptr;
    if (driver_.end_capture(stream, &graph) == kOk) driver_.destroy_graph(graph);
    return kCapturing;
  }

  Status health() const {
    const Relaxed relaxed(driver_);
    return driver_.query_stream(idle_);
  }

 private:
  static constexpr Status kCapturing = 900, kWouldJoinCapture = 906;
  static inline const Stream kPerThreadStream = reinterpret_cast<Stream>(2);

  // For threads that are not ours, on which a query would spoil anyone's capture in global mode.
  class Relaxed {
   public:
    explicit Relaxed(const CudaDriver& driver) : driver_(driver) {
      driver_.exchange_capture_mode(&mode_);
    }
    ~Relaxed() { driver_.exchange_capture_mode(&mode_); }

   private:
    const CudaDriver& driver_;
    int mode_ = CudaDriver::kRelaxedCapture;
  };

  bool is_capturing(Stream stream) const {
    int capture = 0;
    return driver_.is_capturing(stream, &capture) == kOk && capture != 0;
  }

  // A capture could begin just after the question, so once one is seen the answer stays no.
  bool can_touch_default() {
    int capture;
    if (!captures_seen_ && driver_.is_capturing(nullptr, &capture) == kWouldJoinCapture) {
      captures_seen_ = true;
    }
    return !captures_seen_;
  }

  const CudaDriver& driver_;
  Stream calls_ = nullptr, stand_in_ = nullptr, idle_ = nullptr;
  std::mutex link_mutex_;
  Event link_ = nullptr;  // from one stream to another
  std::atomic<bool> captures_seen_{false};
};

}  // namespace aiogpu

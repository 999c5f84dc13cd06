// What has been asked of the loop, and whether all ranks know of it yet.
#pragma once

#include <dshost/run.h>

#include <atomic>
#include <cstdint>
#include <optional>
#include <thread>

namespace dshost {

inline constexpr uint32_t kSaveRequests =
    DSH_REQUEST_SAVE | DSH_REQUEST_SAVE_BEST | DSH_REQUEST_SAVE_FINAL;

class Requests {
 public:
  // DSH_REQUEST_WEIGHTS_ONLY must yield to other requests, so it is kept as its opposite, which can
  // be joined with `or` like every other bit.
  static constexpr uint32_t kWhole = 1U << 7U;
  static constexpr uint32_t kWholeFinal = 1U << 8U;
  // A rank has media for rank 0. The media's router takes it at the end of each step.
  static constexpr uint32_t kMedia = 1U << 9U;
  // A rank has seen a sign that the data's files have changed.
  static constexpr uint32_t kCheckData = 1U << 10U;
  static constexpr int kBits = 11;
  static constexpr uint32_t kSaveNow = DSH_REQUEST_SAVE | DSH_REQUEST_SAVE_BEST | kWhole;
  // These wait for the end of the run. All others act at a boundary.
  static constexpr uint32_t kFinal = DSH_REQUEST_SAVE_FINAL | kWholeFinal;

  // What a plugin asks for.
  void add(uint32_t requests, int32_t from) {
    if (std::this_thread::get_id() == capturing_thread_) {
      capture_made_a_request_ = true;
      return;
    }
    uint32_t bits = requests & (DSH_REQUEST_WEIGHTS_ONLY - 1U);
    if ((requests & DSH_REQUEST_WEIGHTS_ONLY) == 0) {
      if ((bits & (DSH_REQUEST_SAVE | DSH_REQUEST_SAVE_BEST)) != 0) bits |= kWhole;
      if ((bits & DSH_REQUEST_SAVE_FINAL) != 0) bits |= kWholeFinal;
    }
    if (from == DSH_FROM_ALL_RANKS) {
      agree(bits);
    } else {
      propose(bits);
    }
  }

  // A request from the thread that captures a step rests on a false progress, and is only noted.
  void begin_capture() { capturing_thread_ = std::this_thread::get_id(); }
  void end_capture() { capturing_thread_ = std::thread::id(); }
  [[nodiscard]] bool capture_made_a_request() const { return capture_made_a_request_; }

  // This rank's requests that the others have not heard of.
  void propose(uint32_t bits) { proposed_ |= bits; }
  [[nodiscard]] uint32_t proposed() const { return proposed_; }
  uint32_t take_proposed() { return proposed_ != 0 ? proposed_.exchange(0) : 0; }

  void agree(uint32_t bits) { agreed_ |= bits; }
  [[nodiscard]] uint32_t agreed() const { return agreed_; }
  [[nodiscard]] bool is_agreed(uint32_t bits) const { return (agreed_ & bits) != 0; }

  uint32_t take(uint32_t bits) {
    const uint32_t taken = agreed_ & bits;
    agreed_ &= ~bits;
    return taken;
  }

  // The reasons for a checkpoint at this boundary, if one is due.
  std::optional<uint32_t> take_save(bool finishing, bool suspending) {
    uint32_t bits = take(kSaveNow);
    if (finishing) bits |= take(kFinal);
    if (suspending) return (bits & kSaveRequests) | DSH_REQUEST_SUSPEND;
    if ((bits & kSaveRequests) == 0) return std::nullopt;
    const bool whole = (bits & (kWhole | kWholeFinal)) != 0;
    return (bits & kSaveRequests) | (whole ? 0 : DSH_REQUEST_WEIGHTS_ONLY);
  }

 private:
  std::atomic<uint32_t> proposed_{0};
  uint32_t agreed_ = 0;
  std::atomic<std::thread::id> capturing_thread_;
  bool capture_made_a_request_ = false;
};

}  // namespace dshost

// The first meeting of a job's ranks, through their store.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <vector>

namespace dshost {

// A launcher's store may still hold the keys of an earlier attempt, so nothing found in it is
// believed: each rank shows a fresh token, and rank 0 answers it with this attempt's name.
class RollCall {
 public:
  using Store = c10::intrusive_ptr<c10d::Store>;

  RollCall(Store store, std::chrono::milliseconds timeout)
      : store_(std::move(store)), timeout_(timeout) {}

  // Returns a part of the store that only this attempt uses, or throws, naming the absent ranks.
  Store attend(int32_t rank, int32_t size) {
    const std::string attempt = rank == 0 ? call(size) : answer(rank);
    return c10::make_intrusive<c10d::PrefixStore>(attempt, store_);
  }

 private:
  static constexpr std::chrono::milliseconds kLongestPause{100};
  // Nodes that differ in these number the ranks differently, and wait for ones that do not exist.
  static constexpr const char* kHint =
      "; did every node start, with the same --nodes and --devices?";
  static constexpr const char* kAllPresent = "all present";

  static std::string fresh_token() {
    std::random_device entropy;
    return c10::str("dshost/", entropy(), ".", entropy());
  }

  static std::string token_key(int32_t rank) { return c10::str("dshost/token/", rank); }

  template <class Condition>
  static bool comes_true(std::chrono::milliseconds timeout, const Condition& condition) {
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    for (std::chrono::milliseconds pause{1}; !condition();) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::sleep_for(pause);
      pause = std::min(pause + std::chrono::milliseconds(1), kLongestPause);
    }
    return true;
  }

  std::string call(int32_t size) {
    std::string attempt = fresh_token();
    std::vector<int32_t> absent(size - 1);
    std::iota(absent.begin(), absent.end(), 1);
    const auto is_present = [&](int32_t rank) {
      if (store_->check({c10::str(attempt, "/present/", rank)})) return true;
      if (store_->check({token_key(rank)}))
        store_->set(store_->get_to_str(token_key(rank)), attempt);
      return false;
    };
    const bool complete = comes_true(timeout_, [&] {
      std::erase_if(absent, is_present);
      return absent.empty();
    });

    const std::string verdict =
        complete ? kAllPresent
                 : c10::str(absent.size() > 1 ? "ranks " : "rank ", c10::Join(", ", absent), " of ",
                            size, " never arrived within --timeout", kHint);
    store_->set(attempt + "/verdict", verdict);
    if (complete) return attempt;
    std::this_thread::sleep_for(2 * kLongestPause);  // the store may end with this process
    throw std::runtime_error(verdict);
  }

  std::string answer(int32_t rank) {
    const auto hear = [&](const std::string& key, std::chrono::milliseconds timeout) {
      if (comes_true(timeout, [&] { return store_->check({key}); })) return store_->get_to_str(key);
      throw std::runtime_error(c10::str("rank 0 never arrived within --timeout", kHint));
    };
    const std::string token = fresh_token();
    store_->set(token_key(rank), token);
    std::string attempt = hear(token, timeout_);
    store_->set(c10::str(attempt, "/present/", rank), std::string("yes"));
    const std::string verdict = hear(attempt + "/verdict", timeout_ + 5 * kLongestPause);
    if (verdict != kAllPresent) throw std::runtime_error(verdict);
    return attempt;
  }

  Store store_;
  std::chrono::milliseconds timeout_;
};

}  // namespace dshost

// Makes the items of a sequence ahead of time, on a thread of its own.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

namespace dshost {

template <class Item>
class Prefetcher {
 public:
  // `make` returns nothing after the last item.
  Prefetcher(size_t depth, std::function<std::optional<Item>()> make)
      : thread_([this, depth, make = std::move(make)](const std::stop_token& stop) {
          fill(stop, depth, make);
        }) {}

  // What `make` threw comes out here, in its turn: after the items that were made before it.
  std::optional<Item> take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !ready_.empty() || ended_; });
    if (ready_.empty()) {
      if (error_) std::rethrow_exception(error_);
      return std::nullopt;
    }
    Item item = std::move(ready_.front());
    ready_.pop_front();
    changed_.notify_all();
    return item;
  }

 private:
  void fill(const std::stop_token& stop, size_t depth,
            const std::function<std::optional<Item>()>& make) {
    std::exception_ptr error;
    try {
      while (std::optional<Item> item = make()) {
        std::unique_lock lock(mutex_);
        ready_.push_back(std::move(*item));
        changed_.notify_all();
        changed_.wait(lock, stop, [&] { return ready_.size() < depth; });
        if (stop.stop_requested()) break;
      }
    } catch (...) {
      error = std::current_exception();
    }
    const std::scoped_lock lock(mutex_);
    error_ = error;
    ended_ = true;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Item> ready_;
  bool ended_ = false;
  std::exception_ptr error_;
  std::jthread thread_;  // last, so that it is joined first
};

}  // namespace dshost

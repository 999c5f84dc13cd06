// Some of a split's samples, in rising order of their keys.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace dshost {

// Cheap to copy. Keys that follow each other take no memory.
class KeySet {
 public:
  KeySet(int64_t first, int64_t count) : first_(first), size_(count) {}
  explicit KeySet(std::vector<int64_t> rising)
      : size_(std::ssize(rising)),
        listed_(std::make_shared<const std::vector<int64_t>>(std::move(rising))) {}

  [[nodiscard]] int64_t size() const { return size_; }

  [[nodiscard]] int64_t operator[](int64_t index) const {
    return listed_ ? (*listed_)[index] : first_ + index;
  }

  [[nodiscard]] bool contains(int64_t key) const {
    return listed_ ? std::ranges::binary_search(*listed_, key)
                   : key >= first_ && key - first_ < size_;
  }

  template <class Predicate>
  [[nodiscard]] KeySet those_that(const Predicate& qualify) const {
    std::vector<int64_t> kept;
    for (int64_t i = 0; i < size_; ++i) {
      if (qualify((*this)[i])) kept.push_back((*this)[i]);
    }
    return std::ssize(kept) == size_ ? *this : KeySet(std::move(kept));
  }

 private:
  int64_t first_ = 0;
  int64_t size_;
  std::shared_ptr<const std::vector<int64_t>> listed_;
};

// A source of a training mixture, or a validation or test set.
struct NamedKeys {
  std::string name;
  KeySet keys;
};

}  // namespace dshost

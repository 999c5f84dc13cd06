// XXH3's 64-bit hash, as `xxhsum -H3` prints it.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

struct XXH3_state_s;

namespace dshost::store {

class Checksum {
 public:
  static constexpr size_t kDigits = 16;

  Checksum();
  void add(std::span<const std::byte> bytes);
  [[nodiscard]] std::string hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace dshost::store

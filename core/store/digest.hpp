// XXH3-64 of a sequence of byte strings, each seeded with the hash so far.
#pragma once

#include <xxhash.h>

#include <iomanip>
#include <span>
#include <sstream>
#include <string>

namespace dshost {

class Digest {
 public:
  void add(std::span<const std::byte> bytes) {
    hash_ = XXH3_64bits_withSeed(bytes.data(), bytes.size(), hash_);
  }

  [[nodiscard]] std::string text() const {
    std::ostringstream digits;
    digits << std::hex << std::setw(16) << std::setfill('0') << hash_;
    return digits.str();
  }

 private:
  XXH64_hash_t hash_ = 0;
};

}  // namespace dshost

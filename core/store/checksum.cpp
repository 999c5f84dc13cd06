#include "core/store/checksum.hpp"

#include <xxhash.h>

#include <cinttypes>
#include <cstdio>
#include <new>

namespace dshost::store {

Checksum::Checksum()
    : state_(XXH3_createState(), [](XXH3_state_s* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

void Checksum::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

std::string Checksum::hex() const {
  std::string text(kDigits, '0');
  std::snprintf(text.data(), kDigits + 1, "%016" PRIx64, XXH3_64bits_digest(state_.get()));
  return text;
}

}  // namespace dshost::store

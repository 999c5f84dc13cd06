#include "checksum.hpp"

#include <xxhash.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <memory>
#include <vector>

namespace dshost::ckpt {
namespace {

std::string in_digits(uint64_t hash) {
  std::string digits(16, '0');
  std::snprintf(digits.data(), digits.size() + 1, "%016" PRIx64, hash);
  return digits;
}

}  // namespace

std::string checksum_of(std::string_view bytes) {
  return in_digits(XXH3_64bits(bytes.data(), bytes.size()));
}

std::string checksum_of(std::istream& file, uint64_t offset, uint64_t size, std::ostream* copy) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(),
                                                                       XXH3_freeState);
  if (!state) throw std::bad_alloc();
  XXH3_64bits_reset(state.get());
  file.clear();
  file.seekg(static_cast<std::streamoff>(offset));
  std::vector<char> buffer;
  for (; size > 0; size -= buffer.size()) {
    buffer.resize(std::min(size, uint64_t{1} << 20));
    if (!file.read(buffer.data(), std::ssize(buffer))) return "";
    XXH3_64bits_update(state.get(), buffer.data(), buffer.size());
    if (copy != nullptr) copy->write(buffer.data(), std::ssize(buffer));
  }
  return in_digits(XXH3_64bits_digest(state.get()));
}

}  // namespace dshost::ckpt

// XXH3's 64-bit hash in 16 hexadecimal digits, as in a checkpoint's manifest.
#pragma once

#include <cstdint>
#include <istream>
#include <string>
#include <string_view>

namespace dshost::ckpt {

std::string checksum_of(std::string_view bytes);

// Of `size` bytes from `offset` on, which also go to `copy`. Empty if the file ends before that.
std::string checksum_of(std::istream& file, uint64_t offset, uint64_t size,
                        std::ostream* copy = nullptr);

}  // namespace dshost::ckpt

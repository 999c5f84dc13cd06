#pragma once

#include <string>

namespace cpu {

// This machine's address on the way to `host`. Other nodes that reach that host can reach it too,
// which is not so for the address of its own name: that is often a loopback one.
std::string own_address_towards(const std::string& host);

}  // namespace cpu

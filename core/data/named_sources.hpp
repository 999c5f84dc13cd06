// Reads and checks the named parts that a plugin gives for a split.
#pragma once

#include <dshost/data.h>

#include <span>
#include <string>
#include <vector>

#include "core/sampler/key_set.hpp"

namespace dshost {

// `data` is for errors, such as "training data".
std::vector<NamedKeys> read_sources(const dsh_split& split, const std::string& data);

// "web=1000, books=200"
std::string describe_sources(std::span<const NamedKeys> sources);

}  // namespace dshost

// Turns weights, classes, sources and the options that steer them into pools to draw from.
#pragma once

#include <string>
#include <vector>

#include "core/sampler/sampler.hpp"

namespace dshost {

// The samples of one class in one source, as far as the options tell those apart.
struct Pool {
  std::string source;  // empty unless sources are mixed
  KeySet keys;         // not empty, and none has the weight 0
  double share;        // of all draws; positive
};

// Throws for weights and options that cannot be used.
std::vector<Pool> make_pools(const SamplerSettings& settings, const SampleSource& data);

// How many draws an epoch has.
int64_t epoch_size(const SamplerSettings& settings, const std::vector<Pool>& pools);

// Tells the user what an epoch holds, and how often it repeats each source.
std::string describe_epoch(const std::vector<Pool>& pools, int64_t draws);

}  // namespace dshost

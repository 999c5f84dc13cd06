// Batches of samples of like length, within a budget of frames.
#pragma once

#include <memory>

#include "core/sampler/sampler.hpp"

namespace dshost {

std::unique_ptr<Sampler> make_length_sampler(const SamplerSettings& settings,
                                             std::span<const int32_t> lengths);

}  // namespace dshost

// Batches of samples of like length, within a budget of frames.
#pragma once

#include <memory>

#include "core/sampler/epoch_order.hpp"

namespace dshost {

std::unique_ptr<Sampler> make_length_sampler(const SamplerSettings& settings,
                                             const SampleSource& source,
                                             std::unique_ptr<EpochOrder> order);

}  // namespace dshost

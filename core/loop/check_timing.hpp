// When the loop learns whether a step was sound: at once, which on a GPU means waiting, or during
// the next step.
#pragma once

#include <vector>

#include "core/loop/optimizer.hpp"

namespace dshost {

// Collective. Follows --check-steps, unless something in this run needs each verdict at once.
bool checks_late(const Context& context, const Network& network,
                 const std::vector<Optimizer>& optimizers);

}  // namespace dshost

#pragma once

#include "core/loop/context.hpp"

namespace dshost {

// Collective. Ranks on several nodes are started by several commands; this refuses, naming the
// differences, unless they all ask for the same run.
void check_that_ranks_agree(const Context& context);

}  // namespace dshost

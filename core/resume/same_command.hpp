#pragma once

#include "core/run/ranks.hpp"

namespace dshost {

// Collective. Ranks on several nodes are started by several commands; this refuses, naming the
// differences, unless they all ask for the same run.
void require_same_command(const Job& job, const Ranks& ranks);

}  // namespace dshost

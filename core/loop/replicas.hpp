// The plugins that keep a copy of the run somewhere else.
#pragma once

#include "core/loop/run_directory.hpp"

namespace dshost {

// Collective. Lets a plugin that holds a copy of the run put back a directory that was lost.
void restore_lost_run(const Context& context, const RunDirectory& directory);

// Collective. The run had already finished, so they send what their copies still lack.
void let_replicas_catch_up(const Context& context);

}  // namespace dshost

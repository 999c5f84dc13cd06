// The commands that run a model, from their set-up to their last file.
#pragma once

#include "core/loop/checkpoint_writer.hpp"
#include "core/loop/context.hpp"
#include "core/loop/network.hpp"

namespace dshost {

// Both are collective, and return the exit status.
int fit(Context& context, Network& network, CheckpointWriter& writer);
int evaluate(Context& context, Network& network);  // validate, test and predict

}  // namespace dshost

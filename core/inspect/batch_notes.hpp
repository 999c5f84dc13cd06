// Traces what went wrong in a step to its samples or to its rank.
#pragma once

#include <string>
#include <vector>

#include "core/data/sample_names.hpp"
#include "core/step/accumulator.hpp"

namespace dshost {

// Both are collective. As in "rank 2 on node7"; empty if every rank's batches gave the same twice.
std::string ranks_that_differ(const BatchNotes& first, const BatchNotes& second,
                              const Ranks& ranks);
// The micro-batch with the largest gradient for its weight, as in "the samples 4, 8 and 15".
std::string worst_samples(const BatchNotes& notes, const Ranks& ranks);

// Of the gradient as backward left it.
double gradient_norm(const BatchNote& note);

// "rank 2 on node7"
std::string describe_this_rank(const Ranks& ranks);

}  // namespace dshost

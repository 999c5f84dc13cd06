// `dshost ckpt diff`.
#pragma once

#include <ostream>

#include "core/store/checkpoint.hpp"

namespace dshost::store {

// Prints a line for each difference, and returns how many there are. The run's id and directory,
// the reasons for saving and the metrics, which hold timings, are not compared.
int64_t print_differences(const Checkpoint& first, const Checkpoint& second, std::ostream& out);

}  // namespace dshost::store

// `dshost ckpt inspect`.
#pragma once

#include <ostream>

#include "core/store/checkpoint.hpp"

namespace dshost::store {

void print_summary(const Checkpoint& checkpoint, std::ostream& out);

// The manifest, with "path", "can_resume" and each section's "tensors".
void print_json(const Checkpoint& checkpoint, std::ostream& out);

}  // namespace dshost::store

// `dshost ckpt inspect`.
#pragma once

#include <ostream>

#include "core/store/checkpoint.hpp"

namespace dshost::host {

void print_summary(const store::Checkpoint& checkpoint, std::ostream& out);

// The manifest, with "path", "can_resume" and each section's "tensors".
void print_json(const store::Checkpoint& checkpoint, std::ostream& out);

}  // namespace dshost::host

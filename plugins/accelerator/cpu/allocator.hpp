#pragma once

namespace cpu {

// From now on, and for good, LibTorch takes large CPU tensors from an Arena.
void keep_freed_memory();

}  // namespace cpu

// An accelerator registers its kernels for the whole process, which is unsafe while other threads
// run LibTorch. So all models share one instance, which the first makes and nothing destroys.
#pragma once

#include "core/job/job.hpp"
#include "host/plan/plan.hpp"

namespace dshost::host {

// A plugin whose every instance is that one. Refuses other settings than the first plan had. Calls
// must not overlap.
JobPlugin shared_accelerator(const Plan& plan);

}  // namespace dshost::host

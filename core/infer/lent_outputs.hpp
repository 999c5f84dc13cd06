// A model's outputs as the arrays of dshost/infer.h.
#pragma once

#include <memory>

#include "core/job/called_model.hpp"
#include "core/model/model_call.hpp"

namespace dshost {

std::unique_ptr<dsh_outputs> lend_outputs(Outputs outputs);

}  // namespace dshost

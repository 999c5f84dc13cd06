// `dshost ckpt inspect|verify|diff|export`.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <ostream>
#include <string>
#include <vector>

#include "core/store/tensor_set.hpp"

namespace dshost::host {

// One file, with the model's share of the run's `settings`. It holds one tensor in memory at a
// time.
void write_weights(const store::TensorSet& weights, const nlohmann::json& settings,
                   const std::filesystem::path& target);

// `arguments` are those after "ckpt". Returns the exit status. Throws UsageError for bad arguments
// and other exceptions for failures.
int run_ckpt_command(const std::vector<std::string>& arguments, std::ostream& out);

}  // namespace dshost::host

// Writes an evaluation's outputs as safetensors, JSON lines or CSV.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "core/job/job.hpp"
#include "core/loop/predictions.hpp"

namespace dshost {

// Refuses, before any work is done, an --output that cannot be written or is one of the inputs.
void check_output_file(const std::filesystem::path& path, const Job& job);

// To `output` if that is given; a file that it replaces is set aside in `directory`. Otherwise
// tensors and texts go to a file each in `directory`.
void write_predictions(PredictionTable table, const std::optional<std::string>& output,
                       const std::filesystem::path& directory, const Host& host);

}  // namespace dshost

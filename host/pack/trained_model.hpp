// What `dshost pack` takes from a run, a checkpoint or an earlier pack.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "core/job/resume_from.hpp"
#include "core/store/tensor_set.hpp"

namespace dshost::host {

struct TrainedModel {
  store::TensorSet weights;  // with the model's own state
  std::string which;         // for the user: "the best checkpoint", say
  std::filesystem::path run;
  nlohmann::json settings;  // as in config.json
  nlohmann::json facts;     // pack.json's step, epoch, metrics, plugins and origin
};

// `auto` takes the best checkpoint, or else the latest weights.
TrainedModel find_trained_model(const std::filesystem::path& source, const ResumeFrom& from);

}  // namespace dshost::host

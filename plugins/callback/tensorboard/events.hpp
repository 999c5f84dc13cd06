// TensorBoard's Event messages, serialised.
#pragma once

#include <dshost/media.h>

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace dshost::tensorboard {

struct Moment {
  double time;  // seconds since 1970
  int64_t step;
};

// The first event of every file.
std::string version_event(double time);
// Makes a Python loader that is already running forget what it has read of this step and later.
std::string restart_event(Moment moment);

std::string scalars_event(Moment moment, const std::vector<std::pair<std::string, double>>& values);
std::string media_event(const std::string& tag, const dsh_media_item& item);

// `settings` is a flat object. Null values are left out.
std::string hparams_event(double time, const nlohmann::json& settings);
std::string outcome_event(Moment moment, bool succeeded);

// Throws if the event is malformed.
int64_t step_of_event(std::string_view event);

}  // namespace dshost::tensorboard

// Where a training run starts from.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "core/loop/run_directory.hpp"

namespace dshost {

struct Start {
  bool already_finished = false;
  std::optional<store::Checkpoint> checkpoint;
};

// Collective. It changes nothing on disk, and refuses a start that would change the run unasked.
Start agree_on_start(const Context& context, const RunDirectory& directory,
                     const nlohmann::json& conditions);

// Fits a state just restored to this invocation's settings.
void adapt_restored_state(Context& context, const nlohmann::json& conditions_before,
                          const nlohmann::json& conditions);

}  // namespace dshost

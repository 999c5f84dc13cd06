// Where a training run starts from.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "core/loop/replicas.hpp"
#include "core/loop/run_directory.hpp"

namespace dshost {

struct Start {
  bool already_finished = false;
  std::optional<store::Checkpoint> checkpoint;
};

// Whether the finished run of this summary leaves the command nothing to do.
bool is_complete(const Context& context, const nlohmann::json& summary);

// Collective. It changes nothing on disk, and refuses a start that would change the run unasked.
Start agree_on_start(const Context& context, const RunDirectory& directory,
                     const Restored& restored, const nlohmann::json& conditions);

// Whether a setting that has a say in the number of steps differs from the checkpoint's.
bool length_may_differ(const Context& context, const store::Checkpoint& checkpoint,
                       const nlohmann::json& conditions);

// Fits a state just restored to this invocation's settings.
void adapt_restored_state(Context& context, const nlohmann::json& conditions_before,
                          const nlohmann::json& conditions);

}  // namespace dshost

// Plugins' own state, on its way into a checkpoint or out of one.
#pragma once

#include <filesystem>

#include "core/model/model_weights.hpp"
#include "core/store/checkpoint.hpp"
#include "core/store/checkpoint_store.hpp"

namespace dshost {

// `path` must outlive the result.
dsh_checkpoint describe_checkpoint(const store::CheckpointInfo& info,
                                   const std::filesystem::path& path);

// Sends SAVE, and adds what the listeners put to the snapshot.
void save_plugin_state(const Ranks& ranks, Events& events, const ModelWeights& weights,
                       const dsh_checkpoint& checkpoint, store::Snapshot& snapshot);

// Sends SAVE to the model alone, and returns what goes into `file` beside its weights.
std::vector<store::Piece> collect_model_state(const Ranks& ranks, Events& events,
                                              const ModelWeights& weights, int64_t step,
                                              const std::filesystem::path& file);

// Sends LOAD, to every listener or to `only`.
void load_plugin_state(const Ranks& ranks, Events& events, const ModelWeights& weights,
                       const store::Checkpoint& checkpoint, const Instance* only = nullptr);

}  // namespace dshost

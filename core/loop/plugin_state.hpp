// Plugins' own state, on its way into a checkpoint or out of one.
#pragma once

#include <filesystem>

#include "core/loop/context.hpp"
#include "core/store/checkpoint.hpp"
#include "core/store/checkpoint_store.hpp"

namespace dshost {

// What the sections of a checkpoint hold: docs/checkpoints.md.
inline constexpr const char* kModelSection = "model";
inline constexpr const char* kOptimizerSection = "optimizer";
inline constexpr const char* kSharedSection = "state";
inline constexpr const char* kRanksSection = "ranks";

// A name in the ranks section.
std::string rank_key(int32_t rank, const std::string& key);

// `path` must outlive the result.
dsh_checkpoint describe_checkpoint(const store::CheckpointInfo& info,
                                   const std::filesystem::path& path);

// Sends SAVE, and adds what the listeners put to the snapshot.
void save_plugin_state(Context& context, const dsh_checkpoint& checkpoint,
                       store::Snapshot& snapshot);

// Sends LOAD, to every listener or to `only`.
void load_plugin_state(Context& context, const store::Checkpoint& checkpoint,
                       const Instance* only = nullptr);

}  // namespace dshost

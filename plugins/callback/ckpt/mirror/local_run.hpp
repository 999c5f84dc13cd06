// A run directory as the mirror reads it, while the run goes on changing it.
#pragma once

#include <optional>

#include "catalog.hpp"

namespace dshost::ckpt {

inline constexpr const char* kManifest = "manifest.json";
inline constexpr const char* kSummary = "summary.json";
inline constexpr const char* kFinalWeights = "model.safetensors";

// Empty if there is no such file.
std::string read_text(const std::filesystem::path& path);
void write_text(const std::filesystem::path& path, const std::string& text);

// Reads the run's id and writer from its directory, and makes up a writer if it has none.
void identify_directory(Identity& run);
// Makes `target` the directory of the run that `source` describes, with a writer of its own.
void mark_as_restored(const std::filesystem::path& target, const Identity& source);

// The checkpoints with a readable manifest, by step.
std::map<int64_t, CheckpointCopy> find_checkpoints(const std::filesystem::path& run_dir);
// -1 if there are none.
int64_t newest_step(const std::map<int64_t, CheckpointCopy>& checkpoints);
std::optional<int64_t> find_best(const std::filesystem::path& run_dir);
// The summary's step; without one, a step that no checkpoint is beyond.
int64_t finished_step(const std::filesystem::path& run_dir);

// Gives a checkpoint's files a second name in `target`, where retention cannot reach them. Returns
// false if it has been deleted or replaced since it was found.
bool pin_checkpoint(const std::filesystem::path& run_dir, const CheckpointCopy& checkpoint,
                    const std::filesystem::path& target);

// Puts the history, the settings and any results into `target`, as they are now.
Files pin_records(const std::filesystem::path& run_dir, const std::filesystem::path& target);

// Media and event files are many and mostly stay as they are, so the mirror has one copy of each.
bool is_media(const std::string& path);
Files find_media(const std::filesystem::path& run_dir);

}  // namespace dshost::ckpt

// A run directory as the mirror reads it, while the run goes on changing it.
#pragma once

#include <dshost/sdk/run_layout.hpp>
#include <optional>
#include <set>

#include "catalog.hpp"
#include "declared_files.hpp"

namespace dshost::ckpt {

// Empty if there is no such file.
std::string read_text(const std::filesystem::path& path);
void write_text(const std::filesystem::path& path, const std::string& text);
void sync(const std::filesystem::path& path);
// For files that are replaced, never changed. Not every file system has hard links.
void link_or_copy(const std::filesystem::path& from, const std::filesystem::path& to);

// Reads the run's id, writer and rewinds, and makes up a writer if it has none.
void identify_directory(const std::filesystem::path& run_dir, Identity& run);
// Makes `target` the directory of the run that `source` describes, with a writer of its own.
void mark_as_restored(const std::filesystem::path& target, const Identity& source);
// Records that the run starts from `step` on purpose, if it has ever had a mirror.
void note_rewind(const std::filesystem::path& run_dir, int64_t step);

// The newest step that the mirror at `address` is known to have received, or -1.
int64_t held_step(const std::filesystem::path& run_dir, const Identity& run,
                  const std::string& address);
void note_held_step(const std::filesystem::path& run_dir, const Identity& run,
                    const std::string& address, int64_t step);

// Relative to the run directory.
std::string checkpoint_folder(int64_t step);
std::filesystem::path best_link();
// Whether `path` is that of a checkpoint's folder, or of something in it.
bool is_checkpoint_path(const std::string& path);

// These pass over a checkpoint whose manifest is damaged, or whose files have other sizes.
std::optional<CheckpointCopy> find_checkpoint(const std::filesystem::path& run_dir, int64_t step);
Checkpoints find_checkpoints(const std::filesystem::path& run_dir);
std::optional<int64_t> find_best(const std::filesystem::path& run_dir);
// Where a run that went back has put its own copy of `checkpoint`.
std::optional<std::filesystem::path> find_set_aside(const std::filesystem::path& run_dir,
                                                    const CheckpointCopy& checkpoint);

// Damaged ones count.
bool has_checkpoints(const std::filesystem::path& run_dir);
std::optional<int64_t> finished_step(const std::filesystem::path& run_dir);

// Gives a checkpoint's files a second name in `target`, where retention cannot reach them. Returns
// false if it has been deleted or replaced since it was found.
bool pin_checkpoint(const std::filesystem::path& run_dir, const CheckpointCopy& checkpoint,
                    const std::filesystem::path& target);

// The few files that change as the run goes: its settings, histories and logs.
Files find_records(const std::filesystem::path& run_dir, const DeclaredFiles& declared);

// The files of collections are many and stay as they are, so the mirror has them under their own
// names.
Files find_collected(const std::filesystem::path& run_dir, const DeclaredFiles& declared);
// Those that the file `index` names from `offset` on. None if it is no collection's index.
std::set<std::string> find_indexed(const std::filesystem::path& run_dir,
                                   const DeclaredFiles& declared, const std::string& index,
                                   uint64_t offset);

}  // namespace dshost::ckpt

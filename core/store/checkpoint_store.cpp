#include "core/store/checkpoint_store.hpp"

#include <dshost/run.h>

#include <dshost/sdk/checkpoint_link.hpp>
#include <dshost/sdk/safetensors.hpp>
#include <ranges>
#include <utility>

#include "core/store/checkpoint_folder.hpp"
#include "core/store/checkpoint_manifest.hpp"
#include "core/store/layout.hpp"
#include "core/store/reader_lock.hpp"

namespace dshost::store {
namespace {

namespace fs = std::filesystem;

Checkpoint open_step(int64_t step, const fs::path& path) {
  Checkpoint checkpoint(path);
  if (checkpoint.info().step != step) {
    throw std::runtime_error(path.string() + " is misnamed: it holds step " +
                             std::to_string(checkpoint.info().step));
  }
  return checkpoint;
}

// Nothing if the manifest is damaged. One of a newer format is still thrown.
std::optional<Checkpoint> open_if_sound(int64_t step, const fs::path& path) {
  try {
    return open_step(step, path);
  } catch (const NewerFormatError&) {
    throw;
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

// One of a newer format is thrown: to pass over it would silently go back to older weights.
std::optional<Checkpoint> newest_sound(const fs::path& folder, bool to_resume, const Warn& warn) {
  const std::map<int64_t, fs::path> steps = find_steps(folder);
  for (const auto& [step, path] : std::views::reverse(steps)) {
    try {
      Checkpoint checkpoint = open_step(step, path);
      if (to_resume && !checkpoint.can_resume()) continue;
      checkpoint.verify();
      return checkpoint;
    } catch (const NewerFormatError&) {
      throw;
    } catch (const std::runtime_error& error) {
      // A live run has deleted it, and so has saved a later one.
      if (find_steps(folder) != steps) return newest_sound(folder, to_resume, warn);
      warn("skipping " + step_name(step) + ": " + error.what());
    }
  }
  return std::nullopt;
}

FileReceipt write_attachment(const fs::path& staging, const std::string& name,
                             std::string_view contents) {
  if (!stays_inside(name)) {
    throw std::runtime_error("cannot attach '" + name +
                             "' to a checkpoint: use a relative name without '.' or '..' parts");
  }
  const std::string relative = std::string(kAttachmentPrefix) + name;
  const fs::path path = staging / relative;
  make_directories(path.parent_path());
  FileReceipt receipt = write_file(path, contents);
  sync_path(path.parent_path());
  receipt.name = relative;
  return receipt;
}

void write_manifest(const fs::path& staging, const Manifest& manifest) {
  for (const FileReceipt& file : manifest.files) {
    if (!fs::exists(staging / file.name)) {
      throw std::runtime_error("rank 0 cannot see " + (staging / file.name).string() +
                               ": put --run-dir on a file system that all nodes share");
    }
  }
  try {
    const std::string text = format_manifest(manifest);
    parse_manifest(text);  // what could not be read back is not published
    write_file(staging / kCheckpointManifestFile, text);
  } catch (const safetensors::FormatError& error) {
    throw std::runtime_error("cannot write " + (staging / kCheckpointManifestFile).string() + ": " +
                             error.what());
  }
  sync_path(staging);
}

// NFS cannot exchange two folders, so an earlier one steps aside first. Until the new one is in its
// place, find_steps still sees it and recover puts it back.
void publish(const fs::path& staging, const fs::path& target) {
  const fs::path replaced = hidden(kReplacedPrefix, target);
  if (fs::exists(fs::symlink_status(target))) {
    discard(replaced);
    move_path(target, replaced);
  }
  move_path(staging, target);
  sync_path(target.parent_path());
  discard(replaced);
}

}  // namespace

CheckpointStore::CheckpointStore(fs::path directory) : directory_(std::move(directory)) {}

fs::path CheckpointStore::path_of(int64_t step) const { return directory_ / step_name(step); }

void CheckpointStore::recover() const {
  for (const auto& [step, path] : find_steps(directory_)) {
    if (path == path_of(step)) continue;
    move_path(path, path_of(step));
    sync_path(directory_);
  }
  for (const std::string& name : list_names(directory_)) {
    if (name.starts_with(kReplacedPrefix)) {
      discard(directory_ / name);
    } else if (name.starts_with(kStagingPrefix) || name.starts_with(kTrashPrefix)) {
      std::error_code ignored;  // litter that will not go does no harm
      fs::remove_all(directory_ / name, ignored);
    }
  }
  remove_dangling_links(directory_, links());
  repair_last();
}

std::optional<Checkpoint> CheckpointStore::newest(const Warn& warn) const {
  return newest_sound(directory_, /*to_resume=*/false, warn);
}

std::optional<Checkpoint> CheckpointStore::newest_resumable(const Warn& warn) const {
  size_t damaged = 0;
  auto checkpoint = newest_sound(directory_, /*to_resume=*/true, [&](const std::string& text) {
    ++damaged;
    warn(text);
  });
  if (checkpoint || find_steps(directory_).empty()) return checkpoint;
  throw std::runtime_error("no checkpoint in " + directory_.string() + " can resume the run: " +
                           (damaged == 0
                                ? "they hold only weights. Start from those with --init-from"
                                : "every full checkpoint is damaged. Restore one from a backup") +
                           ", or start afresh with --resume never");
}

std::map<int64_t, uint32_t> CheckpointStore::list(const std::string& run_id) const {
  std::map<int64_t, uint32_t> found;
  for (const auto& [step, path] : find_steps(directory_)) {
    const auto checkpoint = open_if_sound(step, path);
    if (checkpoint && checkpoint->info().run_id == run_id) found[step] = checkpoint->info().reasons;
  }
  return found;
}

std::set<std::string> CheckpointStore::links() const { return find_links(directory_); }

std::string CheckpointStore::stage(int64_t step, int32_t rank, Snapshot snapshot) const {
  const fs::path staging = hidden(kStagingPrefix, path_of(step));
  make_directories(staging);
  std::vector<FileReceipt> files;
  for (auto& [section, pieces] : snapshot.sections) {
    const std::string name = section_file(section, rank);
    if (section_of(name) != section) {
      throw std::invalid_argument("'" + section + "' cannot be the name of a section");
    }
    if (!pieces.empty()) files.push_back(write_tensors(staging / name, std::move(pieces)));
  }
  for (const auto& [name, contents] : snapshot.attachments) {
    files.push_back(write_attachment(staging, name, contents));
  }
  sync_path(staging);
  return format_receipt(files);
}

void CheckpointStore::commit(const CheckpointInfo& info,
                             const std::vector<std::string>& receipts) const {
  Manifest manifest{info};
  for (const std::string& receipt : receipts) {
    for (FileReceipt& file : parse_receipt(receipt)) manifest.files.push_back(std::move(file));
  }
  const fs::path staging = hidden(kStagingPrefix, path_of(info.step));
  write_manifest(staging, manifest);
  publish(staging, path_of(info.step));
  if ((info.reasons & DSH_REQUEST_WEIGHTS_ONLY) == 0) {
    point_link(directory_ / kLastLink, step_name(info.step));
  } else if (read_checkpoint_link(directory_ / kLastLink) == step_name(info.step)) {
    repair_last();
  }
}

void CheckpointStore::abandon(int64_t step) const noexcept {
  std::error_code ignored;
  fs::remove_all(hidden(kStagingPrefix, path_of(step)), ignored);
}

bool CheckpointStore::remove(int64_t step, const std::set<std::string>& links) const {
  const fs::path trash = hidden(kTrashPrefix, path_of(step));
  fs::remove_all(trash);
  // The deletion comes after the lock has gone, since NFS cannot delete an open file.
  const bool is_gone = unless_being_read(path_of(step), [&] {
    if (fs::exists(path_of(step))) move_path(path_of(step), trash);
  });
  if (!is_gone) return false;
  empty_trash(trash);
  remove_dangling_links(directory_, links);
  if (read_checkpoint_link(directory_ / kLastLink).value_or(step_name(step)) == step_name(step)) {
    repair_last();
  }
  return true;
}

void CheckpointStore::link(const std::string& name, int64_t step) const {
  if (!stays_inside(name) || name.find('/') != std::string::npos || name.starts_with('.') ||
      name.starts_with("step-") || name == kSetAsideFolder) {
    throw std::runtime_error("'" + name + "' cannot name a link to a checkpoint: use a plain " +
                             "word, such as 'best'");
  }
  if (!fs::exists(path_of(step))) {
    throw std::runtime_error("cannot link '" + name + "' to " + path_of(step).string() +
                             ": there is no such checkpoint");
  }
  point_link(directory_ / name, step_name(step));
}

std::vector<fs::path> CheckpointStore::set_aside_after(int64_t step) const {
  std::vector<fs::path> moved;
  for (const auto& [later, path] : find_steps(directory_)) {
    if (later > step) moved.push_back(set_aside(path));
  }
  remove_dangling_links(directory_, links());
  repair_last();
  return moved;
}

void CheckpointStore::repair_last() const {
  const fs::path last = directory_ / kLastLink;
  for (auto steps = find_steps(directory_); !steps.empty(); steps.erase(std::prev(steps.end()))) {
    const auto& [step, path] = *steps.rbegin();
    try {
      const auto checkpoint = open_if_sound(step, path);
      if (checkpoint && checkpoint->can_resume()) return point_link(last, step_name(step));
    } catch (const NewerFormatError&) {
      return;  // only the release that wrote it can tell
    }
  }
  if (read_checkpoint_link(last)) fs::remove(last);
}

}  // namespace dshost::store

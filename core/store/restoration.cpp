#include "core/store/restoration.hpp"

#include <dshost/replica.h>

#include <utility>

#include "core/store/checkpoint_folder.hpp"
#include "core/store/durable_file.hpp"
#include "core/store/layout.hpp"

namespace dshost::store {
namespace {

namespace fs = std::filesystem;

fs::path unused_name(const fs::path& wanted) {
  fs::path path = wanted;
  for (int copy = 2; fs::exists(fs::symlink_status(path)); ++copy) {
    path = wanted.string() + "." + std::to_string(copy);
  }
  return path;
}

}  // namespace

Restoration::Restoration(fs::path run_dir)
    : run_dir_(std::move(run_dir)),
      partial_(run_dir_ / ".restoring"),
      whole_(run_dir_ / ".restored") {}

void Restoration::restore(const std::function<void(const fs::path&)>& fill,
                          const Warn& warn) const {
  fs::create_directory(partial_);
  try {
    fill(partial_);
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(partial_, ignored);
    throw;
  }
  if (!fs::is_empty(partial_)) {
    for (const auto& entry : fs::recursive_directory_iterator(partial_)) {
      if (!entry.is_symlink()) sync_path(entry.path());
    }
    sync_path(partial_);
    move_path(partial_, whole_);
    sync_path(run_dir_);
  }
  recover(warn);
}

void Restoration::recover(const Warn& warn) const {
  fs::remove_all(partial_);
  if (!fs::exists(whole_)) return;
  std::string displaced;
  move_in({}, fs::exists(whole_ / DSH_MEND_FILE), displaced);
  fs::remove_all(whole_);
  if (displaced.empty()) return;
  warn("moved what was in the way of the restored run to " + (run_dir_ / kSetAsideFolder).string() +
       ":" + displaced);
}

void Restoration::move_in(const fs::path& folder, bool mends, std::string& displaced) const {
  for (const std::string& name : list_names(whole_ / folder)) {
    const fs::path path = folder / name;
    if (path == DSH_MEND_FILE) continue;
    if (mends && !parse_step_name(name) && fs::is_directory(fs::symlink_status(whole_ / path)) &&
        fs::is_directory(run_dir_ / path)) {
      move_in(path, mends, displaced);
      continue;
    }
    if (fs::exists(fs::symlink_status(run_dir_ / path))) {
      const fs::path target = unused_name(run_dir_ / kSetAsideFolder / path);
      make_directories(target.parent_path());
      move_path(run_dir_ / path, target);
      sync_path(target.parent_path());
      displaced += " " + (folder / target.filename()).string();
    }
    move_path(whole_ / path, run_dir_ / path);
  }
  sync_path(run_dir_ / folder);
}

}  // namespace dshost::store

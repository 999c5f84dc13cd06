#include "core/store/restoration.hpp"

#include <utility>

#include "core/store/checkpoint_folder.hpp"
#include "core/store/durable_file.hpp"
#include "core/store/layout.hpp"

namespace dshost::store {

namespace fs = std::filesystem;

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
  for (const std::string& name : list_names(whole_)) {
    const fs::path target = run_dir_ / name;
    if (fs::exists(fs::symlink_status(target))) {
      displaced += " " + set_aside(target).filename().string();
    }
    move_path(whole_ / name, target);
  }
  sync_path(run_dir_);
  fs::remove(whole_);
  if (displaced.empty()) return;
  warn("moved what was in the way of the restored run to " + (run_dir_ / kSetAsideName).string() +
       ":" + displaced);
}

}  // namespace dshost::store

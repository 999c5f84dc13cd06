#include "core/store/checkpoint_folder.hpp"

#include <dshost/sdk/checkpoint_link.hpp>
#include <system_error>

#include "core/store/durable_file.hpp"
#include "core/store/layout.hpp"

namespace dshost::store {

namespace fs = std::filesystem;

fs::path hidden(std::string_view prefix, const fs::path& path) {
  return path.parent_path() / (std::string(prefix) + path.filename().string());
}

void discard(const fs::path& path) {
  if (!fs::exists(fs::symlink_status(path))) return;
  const fs::path trash = hidden(kTrashPrefix, path);
  fs::remove_all(trash);
  move_path(path, trash);
  empty_trash(trash);
}

void empty_trash(const fs::path& trash) {
  sync_path(trash.parent_path());
  // NFS keeps a file that someone has open. That must not end the run: recover() tries again.
  std::error_code ignored;
  fs::remove_all(trash, ignored);
}

fs::path set_aside(const fs::path& path) {
  const fs::path folder = path.parent_path() / kSetAsideFolder;
  make_directories(folder);
  fs::path target = folder / path.filename();
  for (int copy = 2; fs::exists(fs::symlink_status(target)); ++copy) {
    target.replace_filename(path.filename().string() + "." + std::to_string(copy));
  }
  move_path(path, target);
  sync_path(folder);
  sync_path(path.parent_path());
  return target;
}

void point_link(const fs::path& link, const std::string& target) {
  if (read_checkpoint_link(link) == target) return;
  // Tools such as scp copy a run with its links turned into folders.
  if (fs::is_directory(fs::symlink_status(link))) set_aside(link);

  const fs::path staged = hidden(kStagingPrefix, link);
  fs::remove(staged);
  std::error_code unsupported;  // as on SMB, exFAT and mounted buckets
  fs::create_directory_symlink(target, staged, unsupported);
  if (unsupported) write_file(staged, target + "\n");
  move_path(staged, link);
  sync_path(link.parent_path());
}

std::set<std::string> find_links(const fs::path& folder) {
  std::set<std::string> links;
  for (const std::string& name : list_names(folder)) {
    if (!parse_step_name(name) && read_checkpoint_link(folder / name)) links.insert(name);
  }
  return links;
}

void remove_dangling_links(const fs::path& folder, const std::set<std::string>& links) {
  for (const std::string& name : links) {
    if (!fs::exists(follow_checkpoint_link(folder / name))) fs::remove(folder / name);
  }
}

}  // namespace dshost::store

#include "core/store/checkpoint_folder.hpp"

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
  sync_path(path.parent_path());
  // NFS keeps a file that someone has open. That must not end the run: recover() tries again.
  std::error_code ignored;
  fs::remove_all(trash, ignored);
}

fs::path set_aside(const fs::path& path) {
  const fs::path folder = path.parent_path() / kSetAsideName;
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
  std::error_code cause;
  if (fs::read_symlink(link, cause) == target) return;
  // Tools such as scp copy a run with its links turned into folders.
  if (fs::is_directory(fs::symlink_status(link))) set_aside(link);

  const fs::path staged = hidden(kStagingPrefix, link);
  fs::remove(staged);
  fs::create_directory_symlink(target, staged, cause);
  if (cause) throw std::system_error(cause, "cannot make the link " + link.string());
  move_path(staged, link);
  sync_path(link.parent_path());
}

void remove_dangling_links(const fs::path& folder) {
  for (const std::string& name : list_names(folder)) {
    const fs::path link = folder / name;
    if (fs::is_symlink(link) && parse_step_name(fs::read_symlink(link).string()) &&
        !fs::exists(link)) {
      fs::remove(link);
    }
  }
}

}  // namespace dshost::store

#include "media_folder.hpp"

#include "row.hpp"

namespace dshost::logger {

namespace fs = std::filesystem;

std::optional<Mark> MediaFolder::index_end() const {
  return index_ ? std::optional(index_->end()) : std::nullopt;
}

void MediaFolder::add(const dsh_media_item& item) {
  if (!index_) open_index();
  // The file comes first, so that a reader of the index finds it.
  if (item.kind == DSH_MEDIA_IMAGE || item.kind == DSH_MEDIA_AUDIO) write_file(item);
  try {
    index_->append(format_media_row(item));
  } catch (const std::system_error&) {
    index_.reset();
    throw;
  }
}

// Opening it again after a failure drops the line that was torn.
void MediaFolder::open_index() {
  if (!fs::exists(path_)) fs::create_directory(path_);
  History index(index_path());
  index.cut_after(INT64_MAX);
  index_ = std::move(index);
}

void MediaFolder::write_file(const dsh_media_item& item) const {
  const fs::path path = path_ / item.file_name;
  if (!fs::exists(path.parent_path())) fs::create_directory(path.parent_path());
  replace_file(path, [&](File& file) { file.append({item.data, item.length}); });
}

}  // namespace dshost::logger

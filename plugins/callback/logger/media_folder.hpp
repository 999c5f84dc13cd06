// The media folder: images and audio as files, and an index of everything.
#pragma once

#include <dshost/media.h>

#include <optional>
#include <utility>

#include "history.hpp"

namespace dshost::logger {

class MediaFolder {
 public:
  // It touches no file: a run without media gets no folder.
  explicit MediaFolder(std::filesystem::path path) : path_(std::move(path)) {}

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path index_path() const { return path_ / "index.jsonl"; }
  // Nothing until there is an index, and after a failure to write it.
  [[nodiscard]] std::optional<Mark> index_end() const;

  // Goes on with an index that is already there.
  void continue_index(History index) { index_ = std::move(index); }
  // Throws std::system_error.
  void add(const dsh_media_item& item);

 private:
  void open_index();
  void write_file(const dsh_media_item& item) const;

  std::filesystem::path path_;
  std::optional<History> index_;
};

}  // namespace dshost::logger

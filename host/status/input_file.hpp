// Reads the files of a run that may be live or damaged. A file that cannot be read seems empty.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "host/base/descriptor.hpp"

namespace dshost::host::status {

using nlohmann::json;

// Not a memory map, since a run that resumes cuts its history short under the reader.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  [[nodiscard]] bool exists() const { return exists_; }
  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] uint64_t inode() const { return inode_; }
  // Unix time, by the file server's clock.
  [[nodiscard]] double changed_at() const { return changed_at_; }

  [[nodiscard]] std::string read(int64_t offset, int64_t length) const;
  // The whole lines among the last `length` bytes.
  [[nodiscard]] std::string last_lines(int64_t length) const;
  // An empty object if the file is missing, and nothing if it holds no JSON object.
  [[nodiscard]] std::optional<json> object() const;

 private:
  Descriptor file_;
  bool exists_ = false;
  int64_t size_ = 0;
  uint64_t inode_ = 0;
  double changed_at_ = 0;
};

// Nothing unless it is a JSON object of a sane depth.
std::optional<json> parse_object(std::string_view text);

// These give null, nothing or an empty text for a member that is absent or of another type.
const json& member(const json& object, const std::string& key);
std::optional<int64_t> count_in(const json& object, const std::string& key);
std::optional<double> number_in(const json& object, const std::string& key);
std::string text_in(const json& object, const std::string& key);

template <class T>
json or_null(const std::optional<T>& value) {
  return value ? json(*value) : json();
}
inline json or_null(const std::string& text) { return text.empty() ? json() : json(text); }

}  // namespace dshost::host::status

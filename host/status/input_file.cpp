#include "host/status/input_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <dshost/sdk/safetensors.hpp>

#include "core/store/checkpoint_manifest.hpp"

namespace dshost::host::status {

// O_NONBLOCK is for a pipe in a file's place.
InputFile::InputFile(const std::filesystem::path& path)
    : file_(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)),
      exists_(file_ || (errno != ENOENT && errno != ENOTDIR)) {
  struct stat facts{};
  if (!file_ || ::fstat(file_.get(), &facts) != 0 || !S_ISREG(facts.st_mode)) return;
  size_ = facts.st_size;
  inode_ = facts.st_ino;
  changed_at_ =
      static_cast<double>(facts.st_mtim.tv_sec) + static_cast<double>(facts.st_mtim.tv_nsec) / 1e9;
}

std::string InputFile::read(int64_t offset, int64_t length) const {
  std::string text(std::clamp<int64_t>(size_ - offset, 0, length), '\0');
  size_t done = 0;
  while (done < text.size()) {
    const ssize_t count = ::pread(file_.get(), text.data() + done, text.size() - done,
                                  offset + static_cast<off_t>(done));
    if (count <= 0) break;
    done += static_cast<size_t>(count);
  }
  text.resize(done);
  return text;
}

std::string InputFile::last_lines(int64_t length) const {
  const int64_t start = std::max<int64_t>(0, size_ - length);
  std::string text = read(start, length);
  text.erase(text.rfind('\n') + 1);
  if (start > 0) text.erase(0, text.find('\n') + 1);
  return text;
}

std::optional<json> InputFile::object() const {
  return exists_ ? parse_object(read(0, store::kMaxManifestBytes)) : json::object();
}

std::optional<json> parse_object(std::string_view text) {
  try {
    json value = safetensors::parse_json(text, store::kMaxManifestDepth);
    if (value.is_object()) return value;
    return std::nullopt;
  } catch (const safetensors::FormatError&) {
    return std::nullopt;
  }
}

const json& member(const json& object, const std::string& key) {
  static const json kNull;
  const auto found = object.find(key);
  return found != object.end() ? *found : kNull;
}

std::optional<int64_t> count_in(const json& object, const std::string& key) {
  const json& value = member(object, key);
  if (!value.is_number_integer() || value.get<int64_t>() < 0) return std::nullopt;
  return value.get<int64_t>();
}

std::optional<double> number_in(const json& object, const std::string& key) {
  const json& value = member(object, key);
  return value.is_number() ? std::optional(value.get<double>()) : std::nullopt;
}

std::string text_in(const json& object, const std::string& key) {
  const json& value = member(object, key);
  return value.is_string() ? value.get<std::string>() : "";
}

}  // namespace dshost::host::status

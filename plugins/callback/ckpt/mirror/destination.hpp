// Where a mirror is: a folder or an rclone remote. Little is asked of it, since an object store
// cannot rename, and a transfer that is cut short may leave part of a file under its name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <stop_token>
#include <string>

namespace dshost::ckpt {

// Sizes, by relative path.
using Files = std::map<std::string, uint64_t>;

// A `folder` is relative to the destination, and `files` to the folder. All methods throw.
class Destination {
 public:
  static constexpr int kAnyDepth = 64;

  virtual ~Destination() = default;

  // The files at most `depth` names below it. A folder that does not exist has none.
  virtual Files list(const std::string& folder, int depth) = 0;
  virtual void upload(const std::filesystem::path& from, const std::string& folder,
                      const Files& files) = 0;
  virtual void download(const std::string& folder, const std::filesystem::path& to,
                        const Files& files) = 0;
  // Also removes the folders that this empties.
  virtual void remove(const std::string& folder, const Files& files) = 0;
};

std::unique_ptr<Destination> open_folder(const std::filesystem::path& root);

// Writes its lists of files to `scratch`, and gives up once `stop` is requested.
std::unique_ptr<Destination> open_rclone(const std::string& remote,
                                         const std::filesystem::path& scratch,
                                         const std::stop_token& stop);

// Another program's message without the passwords and queries of URLs, or the values of secrets in
// rclone's environment variables.
std::string without_secrets(std::string text);

}  // namespace dshost::ckpt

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
  // Those of `files` that exist, at a cost that does not depend on what else does.
  virtual Files find(const std::string& folder, const Files& files) = 0;
  virtual void upload(const std::filesystem::path& from, const std::string& folder,
                      const Files& files) = 0;
  virtual void download(const std::string& folder, const std::filesystem::path& to,
                        const Files& files) = 0;
  virtual void remove(const std::string& folder, const Files& files) = 0;
  // Removes the empty folders that `remove` may have left. It costs as much as a listing.
  virtual void tidy(const std::string& folder) = 0;
};

// Stands in a folder until that has a catalog.
inline constexpr const char* kPlaceholder = ".dshost-mirror";
void leave_placeholder(Destination& destination, const std::string& folder,
                       const std::filesystem::path& scratch);

// A missing bucket, or a proxy that answers 404, looks like an empty folder. So this believes an
// empty listing only once a placeholder that it writes there shows in the next.
Files list_for_certain(Destination& destination, const std::string& folder, int depth,
                       const std::filesystem::path& scratch);

std::unique_ptr<Destination> open_folder(const std::filesystem::path& root);

// Writes its lists of files to `scratch`, and gives up once `stop` is requested.
std::unique_ptr<Destination> open_rclone(const std::string& remote,
                                         const std::filesystem::path& scratch,
                                         const std::stop_token& stop);

// Another program's message without the passwords and queries of URLs, or the values of secrets in
// rclone's environment variables.
std::string without_secrets(std::string text);

}  // namespace dshost::ckpt

#include <unistd.h>

#include <fstream>
#include <set>
#include <system_error>
#include <utility>
#include <vector>

#include "destination.hpp"
#include "local_run.hpp"

namespace dshost::ckpt {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const std::string& action, const fs::path& path, int cause = errno) {
  throw std::system_error(cause, std::generic_category(), "cannot " + action + " " + path.string());
}

// Not fs::copy_file, which fails where permissions cannot be set, as on many mounted buckets.
void copy_bytes(const fs::path& from, const fs::path& to) {
  std::ifstream in(from, std::ios::binary);
  if (!in) fail("read", from);
  std::error_code cause;
  fs::create_directories(to.parent_path(), cause);
  if (cause) fail("make the folder", to.parent_path(), cause.value());
  std::ofstream out(to, std::ios::binary);
  std::vector<char> buffer(size_t{1} << 20);
  while (in && out) {
    out.write(buffer.data(), in.read(buffer.data(), std::ssize(buffer)).gcount());
  }
  if (in.bad()) fail("read", from);
  out.close();
  if (!out) fail("write", to);
}

class Folder : public Destination {
 public:
  explicit Folder(fs::path root) : root_(std::move(root)) {}

  Files list(const std::string& folder, int depth) override {
    const fs::path top = root_ / folder;
    if (::access(top.c_str(), R_OK | X_OK) != 0) {
      if (errno == ENOENT) return {};
      fail("read", top);
    }
    Files files;
    // The top of a file system has a lost+found that only root may read.
    for (fs::recursive_directory_iterator entry(top, fs::directory_options::skip_permission_denied);
         entry != fs::recursive_directory_iterator(); ++entry) {
      if (entry.depth() + 1 >= depth) entry.disable_recursion_pending();
      std::error_code gone;  // another run may be deleting its own
      const uint64_t size = entry->file_size(gone);
      if (!gone) files[entry->path().lexically_relative(top)] = size;
    }
    return files;
  }

  Files find(const std::string& folder, const Files& files) override {
    Files found;
    for (const auto& [name, size] : files) {
      const fs::path path = root_ / folder / name;
      if (fs::exists(path)) found[name] = fs::file_size(path);
    }
    return found;
  }

  void upload(const fs::path& from, const std::string& folder, const Files& files) override {
    std::set<fs::path> parents;
    for (const auto& [name, size] : files) {
      const fs::path target = root_ / folder / name;
      const fs::path partial = target.parent_path() / ".partial";
      copy_bytes(from / name, partial);
      sync(partial);
      fs::rename(partial, target);
      for (fs::path part = fs::path(folder) / name; part.has_relative_path();) {
        parents.insert(part = part.parent_path());
      }
    }
    for (const fs::path& parent : parents) sync(root_ / parent);
  }

  void download(const std::string& folder, const fs::path& to, const Files& files) override {
    for (const auto& [name, size] : files) copy_bytes(root_ / folder / name, to / name);
  }

  void remove(const std::string& folder, const Files& files) override {
    for (const auto& [name, size] : files) {
      fs::remove(root_ / folder / name);
      std::error_code not_empty;
      for (fs::path part = fs::path(name).parent_path(); !part.empty(); part = part.parent_path()) {
        fs::remove(root_ / folder / part, not_empty);
      }
    }
  }

  void tidy(const std::string&) override {}

 private:
  fs::path root_;
};

}  // namespace

std::unique_ptr<Destination> open_folder(const fs::path& root) {
  return std::make_unique<Folder>(root);
}

}  // namespace dshost::ckpt

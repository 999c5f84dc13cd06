// Files that report why they failed, and that no child process inherits. A stream does neither.
// Everything here throws std::system_error.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace dshost::logger {

// It reads anywhere, and writes at its end.
class File {
 public:
  // Makes the file if there is none.
  explicit File(const std::filesystem::path& path);

  // Fewer bytes if the file ends before.
  [[nodiscard]] std::string read(int64_t offset, size_t length) const;
  // From the start, until `visit` returns false. A line comes with its newline, if it has one.
  void for_each_line(const std::function<bool(std::string_view)>& visit) const;
  [[nodiscard]] int64_t size() const;

  void append(std::string_view bytes);
  void flush();
  void cut_to(int64_t length);
  // Some file systems report a failed write only here.
  void close();

 private:
  struct Close {
    void operator()(FILE* file) const { std::fclose(file); }
  };

  void seek(int64_t offset, int origin) const;

  std::unique_ptr<FILE, Close> file_;
};

// Readers see the old file or all of the new one.
void replace_file(const std::filesystem::path& path, const std::function<void(File&)>& fill);

// Renames NAME.EXT, if it exists, to the first free NAME.earlier-N.EXT.
void keep_as_earlier(const std::filesystem::path& path);

}  // namespace dshost::logger

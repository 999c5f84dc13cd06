// The event files of one run: one for its settings, and one for each time that it was started.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace dshost::tensorboard {

// Where the events ended at a checkpoint.
struct Mark {
  std::string file;
  uint64_t length = 0;
};

class EventFolder {
 public:
  // Lists the files that are there. Other programs' files are never touched.
  explicit EventFolder(std::filesystem::path path);

  [[nodiscard]] std::filesystem::path settings_file() const;
  // Loaders read in order of name, so it comes after every file there, whatever the clock says.
  [[nodiscard]] std::filesystem::path next_file(double time) const;

  // Drops what came after the mark or, if that is not to be found, after the step.
  void rewind(const std::optional<Mark>& mark, int64_t step) const;
  void clear() const;

 private:
  [[nodiscard]] bool holds(const std::optional<Mark>& mark) const;
  void cut(const std::string& file, uint64_t length) const;

  std::filesystem::path path_;
  std::map<int64_t, std::string> files_;  // by the time in their names
};

}  // namespace dshost::tensorboard

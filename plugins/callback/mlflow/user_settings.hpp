// Reads the variables and the files in which a user has set up other programs.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace dshost::mlflow {

using Text = std::optional<std::string>;

// The value of an environment variable without the space around it, unless that leaves nothing.
Text environment(const char* name);

// These throw a UsageError unless the value fits in a header, or is one of true, false, 1 and 0.
Text line_in_environment(const char* name);
bool flag_in_environment(const char* name);

// Empty if there is no home directory.
std::filesystem::path in_home(const char* path);

// One section of a file in the syntax of Python's configparser. It is empty if there is no file.
class IniSection {
 public:
  IniSection(const std::filesystem::path& file, const std::string& section);

  // `key` is in lower case.
  [[nodiscard]] Text find(const std::string& key) const;

 private:
  std::map<std::string, std::string> values_;
};

}  // namespace dshost::mlflow

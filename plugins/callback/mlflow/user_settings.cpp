#include "user_settings.hpp"

#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <boost/property_tree/ini_parser.hpp>
#include <cstdlib>
#include <dshost/sdk/host.hpp>
#include <fstream>
#include <sstream>

namespace dshost::mlflow {
namespace {

namespace fs = std::filesystem;
namespace tree = boost::property_tree;

// Python takes `key: value` too, and Boost does not.
std::stringstream with_equals_signs(const fs::path& file) {
  std::ifstream lines(file);
  std::stringstream text;
  for (std::string line; std::getline(lines, line);) {
    const size_t sign = line.find_first_of("[=:");
    if (sign != std::string::npos && line[sign] == ':') line[sign] = '=';
    text << line << '\n';
  }
  return text;
}

}  // namespace

Text environment(const char* name) {
  const char* value = std::getenv(name);
  const std::string text = boost::trim_copy(std::string(value != nullptr ? value : ""));
  return text.empty() ? std::nullopt : Text(text);
}

Text line_in_environment(const char* name) {
  Text value = environment(name);
  if (value && value->find_first_of("\r\n") != std::string::npos) {
    throw UsageError(std::string(name) + " has several lines; it must have one");
  }
  return value;
}

bool flag_in_environment(const char* name) {
  const std::string value = boost::to_lower_copy(environment(name).value_or("0"));
  if (value == "true" || value == "1") return true;
  if (value == "false" || value == "0") return false;
  throw UsageError(std::string(name) + " must be true, false, 1 or 0");
}

fs::path in_home(const char* path) {
  const Text home = environment("HOME");
  return home ? fs::path(*home) / path : fs::path();
}

IniSection::IniSection(const fs::path& file, const std::string& section) {
  std::stringstream text = with_equals_signs(file);
  tree::ptree sections;
  try {
    tree::read_ini(text, sections);
  } catch (const tree::ini_parser_error& error) {
    // Its message does not quote the line, which may hold a password.
    throw UsageError(file.string() + ":" + std::to_string(error.line()) + ": " + error.message());
  }
  const auto found = sections.find(section);
  if (found == sections.not_found()) return;
  for (const auto& [key, value] : found->second) values_[boost::to_lower_copy(key)] = value.data();
}

Text IniSection::find(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() || found->second.empty() ? std::nullopt : Text(found->second);
}

}  // namespace dshost::mlflow

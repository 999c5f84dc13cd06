// What was asked for, source by source, before anything is checked against a manifest.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "host/option.hpp"

namespace dshost::host {

enum class Form : uint8_t {
  kText,
  kNull,  // JSON's null
  kBare   // a flag with no value
};

struct Assignment {
  std::string key;
  std::string text;
  Form form = Form::kText;

  bool operator==(const Assignment&) const = default;
};

enum class Source : uint8_t { kModel, kFile, kFlags };

struct Layer {
  Source source = Source::kFlags;
  std::string origin;            // for messages: a file's name, or a model's
  std::filesystem::path folder;  // where relative paths start; empty for the working directory
  std::vector<Assignment> assignments;
  std::optional<std::string> model;
  Names plugins;
  Names excluded;
  Names plugin_dirs;

  // The last one, if there are several.
  const Assignment* find(const std::string& key) const;
  // "--key" or "FILE: key".
  std::string label(const std::string& key) const;
  // A plugin's name as it is, or its path made absolute.
  std::string reference(const std::string& name_or_path) const;
};

// Whether a reference to a plugin is a path rather than a name.
inline bool is_path(std::string_view text) {
  return text.find('/') != std::string_view::npos || text.ends_with(".so") ||
         text.ends_with(".pt2");
}

// "optim.lr" for "optim.critic.lr" in the scope "optim.critic"; otherwise the full name.
std::string general_key(const std::string& scope, const std::string& name);

// Lowest first: the model's defaults, the config files in order, the flags.
class Layers {
 public:
  static constexpr size_t kModelDefaults = 0;

  struct Found {
    size_t level;
    const Assignment* assignment;
  };

  Layers(std::vector<Layer> files, Layer flags);

  size_t size() const { return layers_.size(); }
  size_t top() const { return size() - 1; }
  Layer& operator[](size_t level) { return layers_[level]; }
  const Layer& operator[](size_t level) const { return layers_[level]; }
  auto begin() const { return layers_.begin(); }
  auto end() const { return layers_.end(); }

  // The assignment that decides an option: the highest layer's, and there the specific key's.
  std::optional<Found> find(const std::string& scope, const std::string& name) const;

  // The option's value by that assignment, or else its default. Errors name their source.
  Value value(const std::string& scope, const Option& option) const;

 private:
  std::vector<Layer> layers_;
};

}  // namespace dshost::host

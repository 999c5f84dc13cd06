// What was asked for, source by source, before anything is checked against a manifest.
#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "host/registry/registry.hpp"

namespace dshost::host {

enum class Source : uint8_t { kSite, kModel, kFile, kFlags };

struct Layer {
  Source source = Source::kFlags;
  std::string origin;            // for messages: a file's name, or a model's
  std::filesystem::path folder;  // where relative paths start; empty for the working directory
  std::vector<Assignment> assignments;
  std::optional<std::string> model;
  Names plugins;
  Names excluded;
  Names plugin_dirs;
  std::map<std::string, std::string> places;  // "FILE:LINE" by canonical key

  // The last one, if there are several.
  const Assignment* find(const std::string& key) const;
  // "FILE:LINE", or as much of that as is known.
  std::string place(const std::string& key) const;
  // "--key" or "FILE:LINE: key".
  std::string label(const std::string& key) const;

  // The errors of these name their source.
  Value read(const Option& option, const Assignment& given) const;
  // The value of `key` as an absolute path.
  std::string path(const std::string& key, const std::string& text) const;
  // A plugin's name as it is, or its path made absolute.
  std::string reference(const std::string& name_or_path, const Registry& registry) const {
    if (!registry.is_path(name_or_path)) return name_or_path;
    return path(name_or_path == model ? "model" : "plugin", name_or_path);
  }
  // Null if there is none; it may have a problem.
  PluginRef find_plugin(const std::string& name_or_path, const Registry& registry) const {
    return registry.find(reference(name_or_path, registry));
  }
  // plugin_dirs, made absolute.
  Names plugin_folders() const;
};

// Of a setting that dshost has recorded as JSON.
Assignment assignment_of(const std::string& key, const nlohmann::json& value);

// "optim.lr" for "optim.critic.lr" in the scope "optim.critic"; otherwise the full name.
std::string general_key(const std::string& scope, const std::string& name);

// Lowest first: the site's defaults, the model's, the config files in order, the flags.
class Layers {
 public:
  static constexpr size_t kSiteDefaults = 0;
  static constexpr size_t kModelDefaults = 1;

  struct Found {
    size_t level;
    const Assignment* assignment;
  };

  Layers(std::vector<Layer> files, Layer flags, Layer site = {.source = Source::kSite});

  // Above the other files.
  void add_file(Layer file) { layers_.insert(layers_.end() - 1, std::move(file)); }

  // Below them.
  void add_file_below(Layer file) {
    layers_.insert(layers_.begin() + kModelDefaults + 1, std::move(file));
  }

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

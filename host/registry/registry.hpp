// The plugins within reach, known by their manifests alone. Nothing here loads one.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "host/registry/manifest.hpp"

namespace dshost::host {

// What a model's file adds to the manifest of the plugin that opens it.
struct ModelFile {
  struct Target {
    std::string device;
    Names precisions;
  };

  std::filesystem::path runner;
  std::string identity;                // the runner's name, and a hash of the contents
  std::string hash;                    // of the contents, also where the identity leaves that out
  std::optional<Target> compiled_for;  // known only of a package
};

struct PluginFile {
  std::filesystem::path path;  // absolute
  // If it cannot be used, why, as a sentence. The manifest then holds only the file's name.
  std::string problem;
  Manifest manifest;
  std::optional<ModelFile> model_file;

  const std::filesystem::path& library() const { return model_file ? model_file->runner : path; }
  // The same wherever the file lies. A resume must find it unchanged.
  std::string identity() const { return model_file ? model_file->identity : manifest.name; }
  bool is_compiled() const { return model_file && model_file->compiled_for; }
};
using PluginRef = std::shared_ptr<const PluginFile>;

// Where this dshost's own files are.
struct Installation {
  std::filesystem::path core;
  std::filesystem::path plugins;
  // None of these need exist.
  std::filesystem::path site_defaults;
  std::filesystem::path site_libtorch;  // a link, which the site makes
  std::filesystem::path packaged_libtorch;
  std::filesystem::path chosen_libtorch;  // that of a model's environment, which goes before those
  std::filesystem::path
      loaded_libtorch;  // the folder of the libraries that the program has already

  static Installation at(const std::filesystem::path& prefix);
  // Where the program is not dshost, or a model brings its LibTorch, the launch amends this.
  static Installation& of_this_program();
};

// --plugin-dir, then DSHOST_PLUGIN_PATH (`variable`, which may be null), then the installation.
std::vector<std::filesystem::path> search_path(const Names& plugin_dirs, const char* variable,
                                               const Installation& installation);

class Registry {
 public:
  // `files` are in search order.
  Registry(PluginFile core, std::vector<PluginFile> files);
  static Registry scan(const std::filesystem::path& core,
                       const std::vector<std::filesystem::path>& folders);

  const PluginRef& core() const { return core_; }
  // The first of each name, broken ones included.
  const std::vector<PluginRef>& files() const { return files_; }

  // Whether a reference to a plugin is a path rather than a name.
  bool is_path(std::string_view reference) const;
  // By path, name or alias. Null if there is none; it may have a problem.
  PluginRef find(const std::string& reference) const;
  // The same, but usable, or else a UsageError that offers the nearest names of that kind.
  PluginRef get(const std::string& reference, std::optional<Kind> kind = {}) const;

  // Names and aliases.
  Names names(std::optional<Kind> kind = {}) const;
  // The full names of the core's options and of every plugin's.
  Names option_names() const;
  // Throws std::logic_error if the core lacks it.
  const Option& core_option(const std::string& name) const;

 private:
  PluginRef find_opener(std::string_view path) const;

  PluginRef core_;
  std::vector<PluginRef> files_;
};

}  // namespace dshost::host

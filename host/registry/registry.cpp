#include "host/registry/registry.hpp"

#include <span>
#include <sstream>

#include "host/base/error.hpp"
#include "host/registry/default_plugins.hpp"
#include "host/registry/model_file.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

void check_abi(const dsh_manifest_header& header) {
  if (header.abi_major == DSH_ABI_MAJOR && header.abi_minor <= DSH_ABI_MINOR) return;
  const bool newer = header.abi_major >= DSH_ABI_MAJOR;
  throw UsageError("was built for plugin ABI " + std::to_string(header.abi_major) + "." +
                   std::to_string(header.abi_minor) + ", but this dshost has ABI " +
                   std::to_string(DSH_ABI_MAJOR) + "." + std::to_string(DSH_ABI_MINOR) +
                   "; rebuild it with this dshost's headers" +
                   (newer ? ", or upgrade dshost" : ""));
}

void check_against_core(const Manifest& manifest, const Manifest& core) {
  if (manifest.kind == Kind::kCore) throw UsageError("is dshost's core library, not a plugin");
  if (!manifest.libtorch().empty() && manifest.libtorch() != core.libtorch()) {
    throw UsageError("was built with LibTorch " + manifest.libtorch() +
                     ", but this dshost uses LibTorch " + core.libtorch() +
                     "; rebuild it with that release");
  }
}

// `core` is null when reading the core itself.
PluginFile inspect(const fs::path& path, const Manifest* core) {
  try {
    const ManifestNote note = read_manifest_note(path);
    check_abi(note.header);
    Manifest manifest = parse_manifest(note);
    if (core != nullptr) check_against_core(manifest, *core);
    return {.path = path, .manifest = std::move(manifest)};
  } catch (const UsageError& error) {
    return {.path = path,
            .problem = path.string() + " " + error.what(),
            .manifest = {.name = path.stem().string()}};
  }
}

std::vector<fs::path> libraries_in(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(folder, unreadable)) {
    if (entry.path().extension() == ".so") paths.push_back(entry.path());
  }
  std::ranges::sort(paths);
  return paths;
}

// A fork or an older copy of a plugin takes its place, perhaps without saying what that needs.
void inherit_role(const Manifest& hidden, Manifest& manifest) {
  if (hidden.kind != manifest.kind) return;
  if (manifest.files.empty()) manifest.files = hidden.files;
  if (manifest.device.empty()) manifest.device = hidden.device;
  if (manifest.opens.empty()) manifest.opens = hidden.opens;
  manifest.steers |= hidden.steers;
}

}  // namespace

Installation Installation::at(const fs::path& prefix) {
  const fs::path site = (prefix == "/usr" ? "/" : prefix) / "etc/dshost";
  return {.core = prefix / "lib/libdshost-core.so",
          .plugins = prefix / "lib/dshost",
          .site_defaults = site / "defaults.yaml",
          .site_libtorch = site / "libtorch",
          .packaged_libtorch = prefix / "lib/dshost/libtorch"};
}

Installation& Installation::of_this_program() {
  static Installation installation =
      at(fs::read_symlink("/proc/self/exe").parent_path().parent_path());
  return installation;
}

std::vector<fs::path> search_path(const Names& plugin_dirs, const char* variable,
                                  const Installation& installation) {
  std::vector<fs::path> folders;
  for (const std::string& folder : plugin_dirs) {
    std::error_code error;
    if (const fs::directory_iterator listing(folder, error); error) {
      throw UsageError("cannot search the plugin-dir " + quote(folder) + ": " + error.message());
    }
    folders.push_back(absolute_path(folder));
  }
  std::istringstream entries(variable == nullptr ? "" : variable);
  for (std::string entry; std::getline(entries, entry, ':');) {
    // In PATH an empty entry means the working directory, which must not supply code unasked.
    if (!entry.empty()) folders.push_back(absolute_path(entry));
  }
  folders.push_back(installation.plugins);
  return folders;
}

Registry::Registry(PluginFile core, std::vector<PluginFile> files)
    : core_(std::make_shared<const PluginFile>(std::move(core))) {
  for (auto file = files.begin(); file != files.end(); ++file) {
    const std::string& name = file->manifest.name;
    const auto name_of_file = [](const PluginRef& each) { return each->manifest.name; };
    if (std::ranges::count(files_, name, name_of_file) > 0) continue;
    for (const PluginFile& hidden : std::span(file + 1, files.end())) {
      if (hidden.manifest.name == name) inherit_role(hidden.manifest, file->manifest);
    }
    files_.push_back(std::make_shared<const PluginFile>(std::move(*file)));
  }
}

Registry Registry::scan(const fs::path& core, const std::vector<fs::path>& folders) {
  PluginFile library = inspect(core, nullptr);
  if (!library.problem.empty()) {
    throw UsageError("this installation of dshost is incomplete: " + library.problem);
  }
  std::vector<PluginFile> files;
  for (const fs::path& folder : folders) {
    for (const fs::path& path : libraries_in(folder)) {
      files.push_back(inspect(path, &library.manifest));
    }
  }
  return {std::move(library), std::move(files)};
}

PluginRef Registry::find_opener(std::string_view path) const {
  const auto found = std::ranges::find_if(files_, [&](const PluginRef& file) {
    return !file->manifest.opens.empty() && names_a_file(path, file->manifest.opens);
  });
  return found == files_.end() ? nullptr : *found;
}

bool Registry::is_path(std::string_view reference) const {
  return reference.find('/') != std::string_view::npos || reference.ends_with(".so") ||
         is_package(reference) || find_opener(reference);
}

PluginRef Registry::find(const std::string& reference) const {
  if (const PluginRef opener = find_opener(reference); opener || is_package(reference)) {
    // The usual runner may be installed but unusable, and the user should then hear why.
    return std::make_shared<const PluginFile>(
        inspect_model_file(reference, opener ? opener : find(kPackageRunner)));
  }
  if (is_path(reference)) {
    return std::make_shared<const PluginFile>(inspect(absolute_path(reference), &core_->manifest));
  }
  const auto found = std::ranges::find_if(files_, [&](const PluginRef& file) {
    return file->manifest.name == reference || file->manifest.aliases.contains(reference);
  });
  return found == files_.end() ? nullptr : *found;
}

PluginRef Registry::get(const std::string& reference, std::optional<Kind> kind) const {
  PluginRef file = find(reference);
  if (!file) {
    const std::string unknown =
        "unknown " + (kind ? name_of(*kind) : "plugin") + " " + quote(reference);
    // The nearest name to "gpu" is "cpu", which is the opposite of what was meant.
    if (kind == Kind::kAccelerator && reference == "gpu")
      throw UsageError(unknown + "; did you mean cuda?");
    if (reference == "wandb") {
      throw UsageError(
          "Weights & Biases needs no plugin: train without it, and run `dshost-wandb RUN` during "
          "the run or afterwards. `pip install 'dshost[wandb]'` installs that command");
    }
    std::string listing = "; `dshost plugins" + (kind ? " --kind " + name_of(*kind) : "") +
                          "` lists them, and --plugin-dir adds a folder";
    if (kind == Kind::kModel) {
      listing +=
          ". A Python model is given as FILE.py:NAME, a config file with --config, and a run with "
          "--config RUN/config.json";
    }
    throw UsageError(unknown + suggest(reference, names(kind), listing));
  }
  if (!file->problem.empty()) throw UsageError(file->problem);
  const Kind actual = file->manifest.kind;
  if (kind && actual != *kind) {
    throw UsageError(quote(file->manifest.name) + " is " + with_article(name_of(actual)) +
                     " plugin, not " + with_article(name_of(*kind)) + " plugin; " +
                     (actual == Kind::kModel ? "give it as MODEL" : "add it with --plugin"));
  }
  return file;
}

Names Registry::names(std::optional<Kind> kind) const {
  Names result;
  for (const PluginRef& file : files_) {
    if (!file->problem.empty() || (kind && file->manifest.kind != *kind)) continue;
    result.push_back(file->manifest.name);
    for (const auto& [alias, implied] : file->manifest.aliases) result.push_back(alias);
  }
  return result;
}

Names Registry::option_names() const {
  Names result;
  for (const Option& option : core_->manifest.options) result.push_back(option.name);
  for (const PluginRef& file : files_) {
    for (const Option& option : file->manifest.options) {
      result.push_back(scoped(file->manifest.scope(), option.name));
    }
  }
  return result;
}

const Option& Registry::core_option(const std::string& name) const {
  if (const Option* option = core_->manifest.find_option(name)) return *option;
  throw std::logic_error("the core has no option " + quote(name));
}

}  // namespace dshost::host

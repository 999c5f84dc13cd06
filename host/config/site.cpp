#include "host/config/site.hpp"

#include "host/base/error.hpp"
#include "host/config/config_file.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLeftToRuns = "is for each run to choose, and cannot be a site's default";

[[noreturn]] void blame_site(const UsageError& error) {
  throw UsageError(std::string(error.what()) +
                   "\n  The fault is in the site's defaults, not in your command. Tell whoever " +
                   "keeps that file; " + kSiteVariable + "=none runs without it.");
}

// Besides the options that alter the result, these decide what a run is and where it ends.
bool is_left_to_runs(const std::string& key) {
  const std::string name = canonical(key);
  return contains({"devices", "run-dir", "max-steps", "max-epochs", "non-finite"}, name) ||
         name.starts_with("monitor") || name.starts_with("limit-") || name.starts_with("val-") ||
         contains({"model", "optim", "sched"}, name.substr(0, name.find('.')));
}

std::string ignored(const Layer& site, const std::string& key, const std::string& cause) {
  return site.place(key) + ": this site default is ignored: " + cause;
}

// A run directory keeps the site's defaults, and must not be able to name code by its path.
void refuse_path(const Layer& site, const std::string& key, const std::string& reference,
                 const Registry& registry) {
  if (!registry.is_path(reference)) return;
  throw UsageError(site.label(key) + ": " + quote(reference) +
                   " is a path; give the plugin's name, and its folder as plugin-dir");
}

// The installed plugin whose name `key` begins with, or null.
const Manifest* find_owner(const std::string& key, const Registry& registry) {
  const std::string name = canonical(key.substr(0, key.find('.')));
  for (const PluginRef& file : registry.files()) {
    if (canonical(file->manifest.name) == name) return &file->manifest;
  }
  return nullptr;
}

// Whether to keep it.
bool check_setting(const Layer& site, const Assignment& given, const Registry& registry,
                   Names& warnings) {
  const Option* option = find_installed_option(given.key, registry);
  if (option == nullptr && given.form == Form::kNull) return false;  // an empty section
  const Manifest* owner = find_owner(given.key, registry);
  if (is_left_to_runs(given.key) || (owner != nullptr && owner->steers) ||
      (option != nullptr && (option->alters_result || option->transient))) {
    throw UsageError(site.label(given.key) + " " + kLeftToRuns);
  }
  if (option == nullptr) {
    Names keys{"plugin", "no-plugin", "plugin-dir"};
    append(keys, registry.option_names());
    warnings.push_back(ignored(
        site, given.key,
        "nothing installed has the option " + quote(given.key) + suggest(given.key, keys, "")));
    return false;
  }
  if (option->secret) {
    throw UsageError(site.label(given.key) + " is a secret, and cannot be a site's default");
  }
  site.read(*option, given);
  if (given.key != "accelerator" || given.text == "auto") return true;
  refuse_path(site, given.key, given.text, registry);
  const bool is_installed = contains(registry.names(Kind::kAccelerator), given.text);
  if (!is_installed) {
    warnings.push_back(ignored(site, given.key, "there is no accelerator " + quote(given.text)));
  }
  return is_installed;
}

// Whether to keep it.
bool check_plugin(const Layer& site, const std::string& key, const std::string& name,
                  const Registry& registry, Names& warnings) {
  refuse_path(site, key, name, registry);
  const PluginRef file = registry.find(name);
  if (!file || !file->problem.empty()) {
    const std::string cause = file ? file->problem
                                   : "the plugin " + quote(name) + " is not installed" +
                                         suggest(name, registry.names(Kind::kCallback), "");
    if (key == "plugin") warnings.push_back(ignored(site, key, cause));
    return key != "plugin";
  }
  const Manifest& manifest = file->manifest;
  if (manifest.kind != Kind::kCallback || manifest.steers || is_left_to_runs(manifest.name) ||
      std::ranges::any_of(manifest.options, &Option::alters_result)) {
    throw UsageError(site.label(key) + ": " + quote(name) + " " + kLeftToRuns +
                     "; only callbacks that do not affect the result can");
  }
  if (key == "no-plugin" && manifest.cluster) {
    throw UsageError(site.label(key) + ": without " + quote(name) + ", a requeued job would not " +
                     "find its run directory; leave it in, and set its options instead");
  }
  return true;
}

}  // namespace

Layer read_site_defaults(const fs::path& installed, const char* variable) {
  const std::string named = variable == nullptr ? "" : variable;
  std::error_code error;
  if (named == "none" || (named.empty() && !fs::exists(installed, error) && !error)) {
    return {.source = Source::kSite};
  }
  if (!named.empty() && !fs::exists(named, error) && !error) {
    throw UsageError(std::string(kSiteVariable) + " names " + quote(named) +
                     ", which does not exist; set it to a file, or to none");
  }
  try {
    Layer site = read_config(named.empty() ? installed : fs::path(named), Source::kSite);
    site.plugin_dirs = site.plugin_folders();
    return site;
  } catch (const UsageError& fault) {
    blame_site(fault);
  }
}

Layer checked_site_defaults(Layer site, const Registry& registry, Names& warnings) {
  for (const std::string& folder : site.plugin_dirs) {
    std::error_code error;
    if (const fs::directory_iterator listing(folder, error); error) {
      warnings.push_back(
          ignored(site, "plugin-dir", "cannot search " + quote(folder) + ": " + error.message()));
    }
  }
  try {
    if (site.model) throw UsageError(site.label("model") + " " + kLeftToRuns);
    std::erase_if(site.assignments, [&](const Assignment& given) {
      return !check_setting(site, given, registry, warnings);
    });
    for (const auto& list : {std::pair{"plugin", &site.plugins}, {"no-plugin", &site.excluded}}) {
      std::erase_if(*list.second, [&](const std::string& name) {
        return !check_plugin(site, list.first, name, registry, warnings);
      });
    }
  } catch (const UsageError& fault) {
    blame_site(fault);
  }
  return site;
}

const Option* find_installed_option(const std::string& key, const Registry& registry) {
  if (const Option* option = registry.core()->manifest.find_option(key)) return option;
  const size_t dot = key.find('.');
  const Manifest* owner = dot == std::string::npos ? nullptr : find_owner(key, registry);
  return owner == nullptr ? nullptr : owner->find_option(key.substr(dot + 1));
}

}  // namespace dshost::host

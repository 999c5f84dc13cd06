#include "host/check/setup.hpp"

#include <cstdlib>

#include "host/base/error.hpp"
#include "host/config/site.hpp"

namespace dshost::host::check {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultSteps = 12;
constexpr double kDefaultSeconds = 120;

Value value_of(const CommandLine& line, const Option& option) {
  Value value = option.fallback;
  for (const Flag& flag : line.flags) {
    if (canonical(flag.name) != option.name) continue;
    try {
      value = parse_value(option, flag.value.value_or(""));
    } catch (const UsageError& error) {
      throw UsageError("--" + option.name + ": " + error.what());
    }
  }
  if (!is_set(value)) throw UsageError("--" + option.name + ": needs a number");
  return value;
}

std::vector<Flag> flags_for_runs(const CommandLine& line) {
  const Names own{"subject", "only", "skip", "ignore", "time-limit", "keep", "max-steps"};
  const Names fixed{"run-dir", "devices",   "resume",     "stop-at-step", "max-time",
                    "nodes",   "node-rank", "rendezvous", "dry-run",      "print-config"};
  std::vector<Flag> flags;
  for (const Flag& flag : line.flags) {
    if (contains(fixed, canonical(flag.name))) {
      throw UsageError(
          "`dshost check` decides where and how its runs start and stop; leave out --" + flag.name);
    }
    if (!contains(own, canonical(flag.name))) flags.push_back(flag);
  }
  return flags;
}

PluginRef find_plugin(const CommandLine& line, const Registry& registry) {
  if (line.operands.empty()) {
    throw UsageError("no PLUGIN was given: `dshost check PLUGIN [OPTION...]`");
  }
  if (line.operands.size() > 1) {
    throw UsageError("`dshost check` takes one plugin, but " + quote(line.operands[1]) +
                     " is a second; a model to train with it goes after --subject");
  }
  const std::string& reference = line.operands.front();
  std::error_code error;
  if (registry.is_path(reference) && !fs::is_regular_file(reference, error)) {
    throw UsageError("there is no file " + quote(reference) + " to check");
  }
  // One that cannot be used fails a check. It is no bad usage.
  const PluginRef file = registry.find(reference);
  return file ? file : registry.get(reference);
}

// In the order of the search. One with a colon in its name cannot be part of a search path.
Names folders_in_reach(const Registry& registry) {
  Names folders;
  for (const PluginRef& file : registry.files()) {
    const std::string folder = file->path.parent_path();
    if (folder.find(':') == std::string::npos && !contains(folders, folder)) {
      folders.push_back(folder);
    }
  }
  return folders;
}

}  // namespace

Setup read_setup(const CommandLine& line, const Registry& registry) {
  Setup setup{.plugin = find_plugin(line, registry),
              .flags = flags_for_runs(line),
              .ignored = line.values("ignore"),
              .known_options = registry.option_names()};
  for (std::string& name : setup.known_options) name = canonical(name);
  const std::string& given = line.operands.front();
  setup.reference = registry.is_path(given) ? setup.plugin->path.string() : given;
  setup.steps = std::get<int64_t>(value_of(
      line, {.name = "max-steps", .type = OptionType::kInt, .fallback = kDefaultSteps, .min = 4}));
  setup.time_limit = std::get<double>(value_of(line, {.name = "time-limit",
                                                      .type = OptionType::kDuration,
                                                      .fallback = kDefaultSeconds,
                                                      .min = 0.1,
                                                      .max = 1e7}));
  if (line.has("subject")) {
    if (setup.plugin->manifest.kind == Kind::kModel) {
      throw UsageError(
          "--subject names a model to train with the plugin, but this plugin is itself a model; "
          "leave out --subject");
    }
    setup.subject = registry.get(line.values("subject").back(), Kind::kModel)->path;
  }
  return setup;
}

void isolate_runs(const Registry& registry, const PluginFile& plugin) {
  ::setenv(kSiteVariable, "none", /*overwrite=*/1);
  // The site's folders would go with its defaults, and the plugin may rest on others in them.
  ::setenv("DSHOST_PLUGIN_PATH", join(folders_in_reach(registry), ":").c_str(), /*overwrite=*/1);
  // By these, a run knows torchrun and mpirun.
  for (const char* variable : {"RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"}) ::unsetenv(variable);
  for (const PluginRef& file : registry.files()) {
    const std::string& variable = file->manifest.default_if_env;
    if (variable != plugin.manifest.default_if_env) ::unsetenv(variable.c_str());
  }
}

Workspace::Workspace(const CommandLine& line) : is_kept_(line.has("keep")) {
  if (is_kept_) {
    path_ = absolute_path(line.values("keep").back());
    std::error_code error;
    if (fs::create_directories(path_, error)) return;
    throw UsageError("--keep needs a new folder, but " + quote(path_.string()) +
                     (error ? " cannot be made: " + error.message() : " exists"));
  }
  std::string name = fs::absolute(fs::temp_directory_path() / "dshost-check-XXXXXX");
  if (::mkdtemp(name.data()) == nullptr) throw_errno("cannot make a folder in TMPDIR");
  path_ = name;
}

Workspace::~Workspace() {
  std::error_code ignored;
  // If no run was made, the same command can be given again.
  if (is_kept_) {
    fs::remove(path_, ignored);
  } else {
    fs::remove_all(path_, ignored);
  }
}

}  // namespace dshost::host::check

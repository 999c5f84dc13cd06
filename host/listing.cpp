#include "host/listing.hpp"

#include <iomanip>
#include <nlohmann/json.hpp>
#include <sstream>
#include <tuple>

#include "core/job/version.hpp"
#include "host/base/error.hpp"
#include "host/check/check.hpp"
#include "host/config/command_line.hpp"
#include "host/pack/pack.hpp"
#include "host/registry/conditional_defaults.hpp"

namespace dshost::host {
namespace {

constexpr size_t kHelpColumn = 34;
constexpr size_t kLineWidth = 100;

constexpr const char* kUsage =
    R"(dshost trains a model. A run that is stopped or killed resumes exactly.

Usage:
  dshost [fit] [OPTION...] MODEL        trains, or resumes the run in --run-dir
  dshost validate|test|predict [OPTION...] MODEL
                                        evaluates the weights in --run-dir or --init-from
  dshost status RUN                     shows how a run is doing, and how to resume it
  dshost runs [DIR]                     lists the runs in a folder; see `dshost runs --help`
  dshost compare RUN...                 shows how runs differ in settings and metrics
  dshost rerun RUN STEP [OPTION...]     shows the samples, loss and gradients of a run's step
  dshost pack RUN -o DIR                writes a trained C++ model as one folder, to use as MODEL
  dshost plugins [FILTER] [--kind KIND] [--json]
                                        lists the installed models, optimizers, callbacks, ...
  dshost help [NAME]                    explains a command, a plugin such as ckpt, or an option
  dshost ckpt inspect|verify PATH       describes a checkpoint, or verifies its checksums
  dshost ckpt diff A B                  compares two checkpoints
  dshost ckpt export PATH OUT.safetensors
                                        writes a checkpoint's weights to one file
  dshost new callback|cpp-callback|model|classifier|strategy NAME
                                        starts a plugin of your own; see `dshost new --help`
  dshost check PLUGIN [OPTION...]       tests a plugin; see `dshost check --help`

MODEL is a model plugin's name or path, a Python model as FILE.py:NAME, or a FILE.pt2 from
dshost-export. A plugin's options are written --NAME.OPTION, and the model's --model.OPTION.
A TIME is in seconds, or as in 90m, 1h30m or 1:30:00.

Example: dshost fashion_mnist --max-epochs 2 --run-dir runs/first

Exit status: 0 finished, 1 failed, 2 bad usage, config or plugin, 75 stopped and resumable.

Options:
)";

constexpr const char* kCheckUsage =
    R"(Tests that a plugin keeps the rules of the ABI, in short runs.

Usage:
  dshost check PLUGIN [OPTION...]       PLUGIN is a path or a name

Other options, such as the plugin's own, go to those runs. --max-steps is their length (default: 12).

Exit status: 0 no check failed, 1 one did, 2 bad usage.

Options:
)";

constexpr const char* kStatusUsage = R"(Shows how a run is doing, and the command that resumes it.

Usage:
  dshost status RUN [OPTION...]         RUN is a run directory, or a search of dshost-tune

A run is running, queued, stopped, finished, failed or dead. A queued run waits for its SLURM job to
start again. A dead run was killed before it could save. This command changes nothing, and works on
any node that sees the directory.

Options:
)";

constexpr const char* kRunsUsage = R"(Lists the runs in a folder and in the folders below it.

Usage:
  dshost runs [DIR] [OPTION...]         DIR is runs by default, or . if there is no such folder

A COLUMN is the name of a metric or a setting, or one of these: run, model, state, step, left (the
time left), changed (when the run was last active) and score (of a trial in a search).
A STATE is running, queued, stopped, finished, failed, dead or unknown.

Example: dshost runs --sort val/accuracy --reverse --column optim.lr

Options:
)";

constexpr const char* kCompareUsage =
    R"(Shows the settings in which runs differ, their metrics side by side, and the first step at
which each run's metrics differ from the first run's.

Usage:
  dshost compare RUN RUN... [OPTION...]

Options:
)";

constexpr const char* kNewUsage =
    R"(Writes a small working plugin into the new folder NAME, with its CMakeLists.txt and README.md.

Usage:
  dshost new KIND NAME

KIND is one of these:
  callback                        a callback in C, which counts validations
  cpp-callback                    a callback in C++, which ends a run at a target loss
  model                           a small network in C++, which makes up its own data
  classifier                      a text classifier in C++, with data and a program that calls it
  strategy                        a plain data-parallel strategy in C++

Example: dshost new model my_model
)";

constexpr const char* kRerunUsage =
    R"(Runs one step of an earlier run again, and shows its samples, its loss and each parameter's
gradient norm. Use it to find the cause of a spike or of a NaN.

Usage:
  dshost rerun RUN STEP [OPTION...]     RUN is a run directory, and steps count from 1

It trains on one rank, from the last checkpoint before STEP, and writes only to RUN/rerun. The
options are those of `dshost --help`, and override the run's settings. Python models cannot be rerun.

Example: dshost rerun runs/first 1200 --precision fp32
)";

Names alias_names(const Manifest& manifest) {
  Names names;
  for (const auto& [alias, implied] : manifest.aliases) names.push_back(alias);
  return names;
}

// A term, and its description wrapped in a second column.
std::string entry(const std::string& term, const std::string& description) {
  std::string text;
  std::string line = "  " + term;
  bool is_first = true;
  for (const std::string& word : split_words(description)) {
    if (std::exchange(is_first, false) ? line.size() >= kHelpColumn
                                       : line.size() + word.size() >= kLineWidth) {
      text += std::exchange(line, "") + "\n";
    }
    line.resize(std::max(kHelpColumn, line.size() + 1), ' ');
    line += word;
  }
  return text + line + "\n";
}

std::string placeholder(const Option& option) {
  if (option.type == OptionType::kChoice) return " " + join(option.choices, "|");
  constexpr std::array kByType{" N", " X", "[=false]", " TEXT", " PATH", " TIME", "", " ADDRESS"};
  return kByType.at(static_cast<size_t>(option.type));
}

// Those that are called `topic`, or whose names begin with it and a dot. By default, all.
std::string option_entries(const Manifest& manifest, const std::string& topic = "") {
  std::string text;
  for (const Option& option : manifest.options) {
    const std::string name = scoped(manifest.scope(), option.name);
    if (!topic.empty() && !(canonical(name) + ".").starts_with(canonical(topic) + ".")) continue;
    std::string description = option.help;
    if (option.required) description += " (required)";
    if (is_set(option.fallback) && !option.secret) {
      description += " (default: " + shell_quote(to_text(option.fallback)) + ")";
    }
    text += entry("--" + name + placeholder(option), description);
  }
  return text;
}

std::string as_flags(const std::string& scope, const std::vector<Assignment>& assignments) {
  Names flags;
  for (const auto& [key, text, form] : assignments) {
    flags.push_back("--" + scoped(scope, key) + "=" +
                    shell_quote(form == Form::kNull ? "none" : text));
  }
  return join(flags, " ");
}

std::string defaults_section(const std::string& heading, const std::vector<Assignment>& defaults) {
  std::string text = defaults.empty() ? "" : "\n" + heading + ":\n";
  for (const Assignment& each : defaults) text += "  " + as_flags("", {each}) + "\n";
  return text;
}

}  // namespace

std::vector<PluginRef> matching_plugins(const Registry& registry, const std::string& filter,
                                        const std::optional<std::string>& kind) {
  if (kind && !contains(plugin_kinds(), *kind)) {
    throw UsageError("unknown kind " + quote(*kind) +
                     suggest(*kind, plugin_kinds(), "; use " + either(plugin_kinds())));
  }
  std::vector<PluginRef> files;
  for (const PluginRef& file : registry.files()) {
    const Manifest& manifest = file->manifest;
    const std::string names = manifest.name + "\n" + join(alias_names(manifest), "\n");
    if (canonical(names).find(canonical(filter)) == std::string::npos) continue;
    if (!kind || (file->problem.empty() && name_of(manifest.kind) == *kind)) files.push_back(file);
  }
  std::ranges::sort(files, {}, [](const PluginRef& file) {
    return std::tuple(!file->problem.empty(), file->manifest.kind, file->manifest.name);
  });
  return files;
}

std::string plugin_table(const std::vector<PluginRef>& files) {
  size_t width = 0;
  for (const PluginRef& file : files) width = std::max(width, file->manifest.name.size());
  std::ostringstream out;
  for (const PluginRef& file : files) {
    const Manifest& manifest = file->manifest;
    const bool usable = file->problem.empty();
    out << std::left << std::setw(static_cast<int>(width) + 2) << manifest.name << std::setw(13)
        << (usable ? name_of(manifest.kind) : "unusable")
        << (usable ? manifest.help : file->problem);
    if (!manifest.aliases.empty()) out << " (also " << join(alias_names(manifest), ", ") << ")";
    out << '\n';
  }
  return out.str();
}

std::string plugin_json(const std::vector<PluginRef>& files) {
  using nlohmann::json;
  json list = json::array();
  for (const PluginRef& file : files) {
    const Manifest& manifest = file->manifest;
    json item{{"name", manifest.name}, {"kind", nullptr}, {"error", file->problem}};
    if (file->problem.empty()) {
      item = json::parse(manifest.note.json);
      item["abi"] = manifest.abi();
      item["libtorch"] = manifest.libtorch().empty() ? json() : json(manifest.libtorch());
    }
    item["path"] = file->path.string();
    list.push_back(std::move(item));
  }
  return list.dump(2, ' ', false, json::error_handler_t::replace) + "\n";
}

std::string command_help(const std::string& command, const Registry& registry) {
  if (command == "check") {
    return kCheckUsage + check_flags_help() + "\n" +
           entry("CHECK", "is " + either(check::check_names()));
  }
  if (command == "status") return kStatusUsage + status_flags_help(command);
  if (command == "runs") return kRunsUsage + status_flags_help(command);
  if (command == "compare") return kCompareUsage + status_flags_help(command);
  if (command == "new") return kNewUsage;
  if (command == "rerun") return kRerunUsage;
  if (command == "pack") return pack_help();
  return kUsage + host_flags_help() + "\nSettings:\n" + option_entries(registry.core()->manifest);
}

std::string option_help(const std::string& topic, const Registry& registry) {
  std::string text = option_entries(registry.core()->manifest, topic);
  for (const PluginRef& file : registry.files()) {
    const Manifest& manifest = file->manifest;
    const std::string entries = option_entries(manifest, topic);
    if (entries.empty()) continue;
    text += (text.empty() ? "" : "\n") + manifest.name + " (" + name_of(manifest.kind) + "):\n" +
            entries;
  }
  return text;
}

std::string plugin_help(const PluginFile& file) {
  const Manifest& manifest = file.manifest;
  std::string text = manifest.name + " (" + name_of(manifest.kind) + "): " + manifest.help + "\n" +
                     file.path.string() + "\n";
  if (!manifest.options.empty()) text += "\nOptions:\n" + option_entries(manifest);
  if (!manifest.aliases.empty()) text += "\nAliases:\n";
  for (const auto& [alias, implied] : manifest.aliases) {
    text += entry(alias, as_flags(manifest.scope(), implied));
  }
  text += defaults_section("Defaults", manifest.defaults);
  for (const auto& [option, device, defaults] : conditional_defaults(manifest)) {
    text += defaults_section(
        option.empty() ? "Defaults on a " + device + " device" : "Defaults with --model." + option,
        defaults);
  }
  if (!manifest.optimizers.empty()) text += "\nOptimizers:\n";
  for (const std::string& name : manifest.optimizers) {
    text += entry(name, "--optim." + name + ".OPTION and --sched." + name + ".OPTION");
  }
  return text;
}

std::string version_text(const Registry& registry) {
  const Manifest& core = registry.core()->manifest;
  const bool has_cuda =
      !std::string_view(DSHOST_CUDA_VERSION).empty() &&
      std::ranges::any_of(registry.files(), &Manifest::uses_gpus, &PluginFile::manifest);
  return std::string("dshost ") + kVersion + " (plugin ABI " + core.abi() + ", LibTorch " +
         core.libtorch() + (has_cuda ? ", CUDA " DSHOST_CUDA_VERSION : ", no CUDA") + ")\n";
}

}  // namespace dshost::host

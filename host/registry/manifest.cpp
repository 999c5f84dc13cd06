#include "host/registry/manifest.hpp"

#include <dshost/directory.h>

#include <dshost/sdk/run_layout.hpp>
#include <nlohmann/json.hpp>

#include "core/job/kept_plugins.hpp"
#include "core/store/layout.hpp"
#include "host/base/error.hpp"
#include "host/base/host_files.hpp"
#include "host/registry/conditional_defaults.hpp"

namespace dshost::host {
namespace {

using nlohmann::json;

constexpr int kMaxDepth = 16;
constexpr size_t kLongestName = 64;
constexpr size_t kLongestList = 1024;

[[noreturn]] void invalid(const std::string& key, const std::string& problem) {
  throw UsageError("has an invalid manifest: " + quote(key) + " " + problem);
}

// One JSON object, which remembers the keys that were asked of it.
class Fields {
 public:
  Fields(const json& object, std::string path) : object_(object), path_(std::move(path)) {
    if (!object.is_object()) invalid(path_.empty() ? "manifest" : path_, "must be an object");
  }

  std::string path(const std::string& key) const { return scoped(path_, key); }

  const json* find(const char* key) {
    known_.emplace_back(key);
    const auto found = object_.find(key);
    return found == object_.end() ? nullptr : &*found;
  }

  const json* find(const char* key, bool (json::*has_type)() const noexcept, const char* type) {
    const json* value = find(key);
    if (value == nullptr) return nullptr;
    if (!(value->*has_type)()) invalid(path(key), "must be " + with_article(type));
    if (value->size() > kLongestList) invalid(path(key), "has more than 1024 entries");
    return value;
  }

  // Empty if it is absent.
  std::span<const json> list(const char* key) {
    const json* value = find(key, &json::is_array, "list");
    if (value == nullptr) return {};
    return value->get_ref<const json::array_t&>();
  }

  std::string text(const char* key) {
    const json* value = find(key, &json::is_string, "string");
    return value == nullptr ? "" : value->get<std::string>();
  }

  bool flag(const char* key, bool fallback = false) {
    const json* value = find(key, &json::is_boolean, "boolean");
    return value == nullptr ? fallback : value->get<bool>();
  }

  std::optional<double> number(const char* key) {
    const json* value = find(key, &json::is_number, "number");
    return value == nullptr ? std::nullopt : std::optional(value->get<double>());
  }

  size_t one_of(const char* key, std::span<const std::string_view> words) {
    const auto found = std::ranges::find(words, text(key));
    if (found == words.end()) invalid(path(key), "must be " + either({words.begin(), words.end()}));
    return static_cast<size_t>(found - words.begin());
  }

  void refuse_other_keys() const {
    for (const auto& [key, value] : object_.items()) {
      if (!contains(known_, key)) invalid(path(key), "is unknown here" + suggest(key, known_, ""));
    }
  }

 private:
  const json& object_;
  std::string path_;
  Names known_;
};

std::string checked_name(std::string name, const std::string& key, const char* also = "") {
  if (!is_plugin_name(name, also)) invalid(key, std::string("must be a name of ") + kNameRule);
  return name;
}

Names strings(const json& list, const std::string& key) {
  if (!list.is_array() || !std::ranges::all_of(list, &json::is_string)) {
    invalid(key, "must be a list of strings");
  }
  return list.get<Names>();
}

std::string scalar_text(const json& value, const std::string& key) {
  if (value.is_structured()) invalid(key, "must be a single value");
  return value.is_string() ? value.get<std::string>() : value.dump();
}

std::vector<Assignment> assignments(const json& object, const std::string& path) {
  if (!object.is_object()) invalid(path, "must be an object");
  std::vector<Assignment> result;
  for (const auto& [key, value] : object.items()) {
    result.push_back({.key = key,
                      .text = scalar_text(value, scoped(path, key)),
                      .form = value.is_null() ? Form::kNull : Form::kText});
  }
  return result;
}

Value checked_value(const Option& option, const std::string& text, const std::string& key) {
  try {
    return parse_value(option, text);
  } catch (const UsageError& error) {
    invalid(key, std::string("is wrong: ") + error.what());
  }
}

Option read_option(const json& object, const Manifest& manifest, bool strict) {
  const std::string name =
      checked_name(Fields(object, "options").text("name"), "options.name", ".");
  Fields fields(object, scoped("options", name));
  const bool decides_weights = manifest.kind != Kind::kCallback &&
                               manifest.kind != Kind::kStrategy &&
                               manifest.kind != Kind::kAccelerator;
  Option option{.name = fields.text("name"),
                .type = static_cast<OptionType>(fields.one_of("type", kOptionTypeNames)),
                .help = fields.text("help"),
                .min = fields.number("min"),
                .max = fields.number("max"),
                .required = fields.flag("required"),
                .alters_result = fields.flag("alters-result", decides_weights),
                .transient = fields.flag("transient"),
                .secret = fields.flag("secret"),
                .per_node = fields.flag("per-node"),
                .takes_share = fields.flag("takes-share"),
                .core_step = manifest.kind == Kind::kCore && fields.flag("core-step"),
                .packed = fields.flag("packed"),
                .credentials = fields.text("credentials")};
  if (manifest.find_option(name) != nullptr) invalid(scoped("options", name), "appears twice");
  if ((option.min || option.max) && !option.is_numeric()) {
    invalid(fields.path(option.min ? "min" : "max"), "is for numbers only");
  }
  if (option.takes_share && option.type != OptionType::kInt) {
    invalid(fields.path("takes-share"), "is for the type 'int' only");
  }
  if (option.packed && option.type != OptionType::kPath) {
    invalid(fields.path("packed"), "is for the type 'path' only");
  }
  if (option.min && option.max && option.min > option.max) {
    invalid(fields.path("min"), "is above max");
  }
  if (const json* choices = fields.find("choices")) {
    option.choices = strings(*choices, fields.path("choices"));
  }
  if ((option.type == OptionType::kChoice) == option.choices.empty()) {
    invalid(fields.path("choices"), "must be given with the type 'choice', and only then");
  }
  if (const json* fallback = fields.find("default"); fallback != nullptr && !fallback->is_null()) {
    const std::string key = fields.path("default");
    option.fallback = checked_value(option, scalar_text(*fallback, key), key);
  }
  if (strict) fields.refuse_other_keys();
  return option;
}

void read_aliases(const json& aliases, Manifest& manifest) {
  if (!aliases.is_object()) {
    for (const auto& alias : strings(aliases, "aliases")) {
      manifest.aliases[checked_name(alias, "aliases")];
    }
    return;
  }
  for (const auto& [alias, options] : aliases.items()) {
    const std::string path = scoped("aliases", checked_name(alias, "aliases"));
    for (const auto& implied : manifest.aliases[alias] = assignments(options, path)) {
      const Option* option = manifest.find_option(implied.key);
      if (option == nullptr) invalid(scoped(path, implied.key), "is not one of its options");
      if (implied.form != Form::kNull) {
        checked_value(*option, implied.text, scoped(path, implied.key));
      }
    }
  }
}

ConditionalDefaults read_conditional_entry(const json& object, const Manifest& model, bool strict) {
  Fields fields(object, "defaults-when");
  ConditionalDefaults entry{.option = fields.text("option"), .device = fields.text("device")};
  const json* defaults = fields.find("defaults");
  if (strict) fields.refuse_other_keys();
  if (entry.option.empty() == entry.device.empty()) {
    invalid("defaults-when", "needs either 'option' or 'device' in each entry");
  }
  if (!entry.option.empty() && model.find_option(entry.option) == nullptr) {
    invalid(fields.path("option"),
            "names " + quote(entry.option) + ", which is not one of its options");
  }
  if (defaults == nullptr) invalid(fields.path("defaults"), "is missing");
  entry.defaults = assignments(*defaults, fields.path("defaults"));
  if (defaults->contains("accelerator")) {
    invalid(fields.path("defaults"),
            "cannot choose the accelerator, which decides the entries that apply");
  }
  return entry;
}

void read_model_keys(Fields& fields, Manifest& manifest, bool strict) {
  manifest.data = fields.text("data");
  if (const json* defaults = fields.find("defaults")) {
    manifest.defaults = assignments(*defaults, "defaults");
  }
  for (const json& entry : fields.list("defaults-when")) {
    read_conditional_entry(entry, manifest, strict);
  }
  manifest.routine = fields.flag("routine");
  manifest.environment = fields.flag("environment");
  manifest.takes_arguments = fields.flag("arguments");
  manifest.opens = fields.text("opens");
  const std::string& suffix = manifest.opens;
  if (!suffix.empty() &&
      (suffix[0] != '.' || !is_plugin_name(suffix.substr(1), ".") || suffix.ends_with(".so"))) {
    invalid("opens", "must be the suffix of a model's file, such as .onnx");
  }
  for (const json& object : fields.list("optimizers")) {
    Fields optimizer(object, "optimizers");
    std::string name = checked_name(optimizer.text("name"), "optimizers.name");
    if (contains(manifest.optimizers, name)) invalid(optimizer.path(name), "appears twice");
    manifest.optimizers.push_back(std::move(name));
    optimizer.text("loss");
    if (strict) optimizer.refuse_other_keys();
  }
}

void read_metric_keys(Fields& fields, Manifest& manifest) {
  if (const json* metrics = fields.find("metrics")) {
    for (const Assignment& each : assignments(*metrics, "metrics")) {
      if (!contains({"min", "max"}, each.text)) {
        invalid(scoped("metrics", each.key), "must be min or max");
      }
      manifest.metrics[each.key] = each.text;
    }
  }
  manifest.monitors = fields.flag("monitors");
  if (manifest.monitors &&
      (manifest.find_option("monitor") == nullptr || manifest.find_option("mode") == nullptr)) {
    invalid("monitors", "needs the options 'monitor' and 'mode'");
  }
}

// Hidden names are all dshost's. An evaluation writes to a folder that is named for its command.
bool is_dshosts_own(const std::string& name) {
  return name.starts_with('.') ||
         contains(
             {kConfigFile, kSummaryFile, kModelFile, kPredictedTensorsFile, kPredictedTextsFile,
              kCheckpointsFolder, kLogsFolder, kSetAsideFolder, kCheckpointManifestFile,
              kSiteRecordFile, kKeptPluginsFolder, "validate", "test", "predict"},
             name);
}

DeclaredFile read_file_entry(const json& object, const Manifest& manifest, bool strict) {
  // In the order of DSH_FILE_HISTORY, DSH_FILE_LOG, ...
  constexpr std::array<std::string_view, 4> kKinds{"history", "log", "collection", "outbox"};
  const std::string name = Fields(object, "files").text("path");
  if (!is_plugin_name(lower(name), ".")) {
    invalid("files.path", "must be one name of letters, digits, '.', '-' and '_'");
  }
  Fields fields(object, scoped("files", name));
  DeclaredFile file{.kind = static_cast<int32_t>(fields.one_of("kind", kKinds)),
                    .path = fields.text("path"),
                    .index = fields.text("index"),
                    .sign = fields.text("sign")};
  if (is_dshosts_own(name))
    invalid(fields.path("path"), "names one of dshost's own files; choose another");
  if (std::ranges::count(manifest.files, name, &DeclaredFile::path) > 0) {
    invalid(fields.path("path"), "appears twice");
  }
  if ((file.kind == DSH_FILE_COLLECTION) == file.index.empty()) {
    invalid(fields.path("index"), "must be given with the kind 'collection', and only then");
  }
  if (!file.index.empty() &&
      !(file.index.starts_with(name + "/") && store::stays_inside(file.index))) {
    invalid(fields.path("index"), "must lie in that folder, as " + name + "/index.jsonl does");
  }
  if (file.sign.empty()) file.sign = file.index;
  if (strict) fields.refuse_other_keys();
  return file;
}

json parse_json(const std::string& text) {
  const auto limit_depth = [](int depth, json::parse_event_t, json&) {
    if (depth > kMaxDepth) throw UsageError("has an invalid manifest: it is nested too deeply");
    return true;
  };
  try {
    return json::parse(text, limit_depth);
  } catch (const json::exception& error) {
    throw UsageError("has an invalid manifest: " + describe_json_error(error));
  }
}

}  // namespace

std::string Manifest::scope() const {
  if (kind == Kind::kModel) return "model";
  if (kind == Kind::kOptimizer) return "optim";
  if (kind == Kind::kSchedule) return "sched";
  return kind == Kind::kCore ? "" : name;
}

const Option* Manifest::find_option(std::string_view option_name) const {
  const auto found = std::ranges::find(options, canonical(option_name),
                                       [](const Option& option) { return canonical(option.name); });
  return found == options.end() ? nullptr : &*found;
}

std::optional<Option> Manifest::argument_for(const std::string& key) const {
  const std::string prefix = scope() + ".";
  if (!takes_arguments || !key.starts_with(prefix)) return std::nullopt;
  const std::string argument = canonical(key.substr(prefix.size()));
  if (argument.empty() || find_option(argument) != nullptr) return std::nullopt;
  return Option{.name = argument, .alters_result = true};
}

std::string Manifest::abi() const {
  return std::to_string(note.header.abi_major) + "." + std::to_string(note.header.abi_minor);
}

std::string Manifest::libtorch() const {
  if (note.header.libtorch_major == 0) return "";
  return join(
      {std::to_string(note.header.libtorch_major), std::to_string(note.header.libtorch_minor),
       std::to_string(note.header.libtorch_patch)},
      ".");
}

std::vector<ConditionalDefaults> conditional_defaults(const Manifest& manifest) {
  if (manifest.kind != Kind::kModel) return {};
  const json object = parse_json(manifest.note.json);
  Fields fields(object, "");
  std::vector<ConditionalDefaults> entries;
  for (const json& entry : fields.list("defaults-when")) {
    entries.push_back(read_conditional_entry(entry, manifest, /*strict=*/false));
  }
  return entries;
}

bool is_plugin_name(std::string_view name, std::string_view also) {
  const std::string letters = "abcdefghijklmnopqrstuvwxyz0123456789-_" + std::string(also);
  return !name.empty() && name.size() <= kLongestName && !name.starts_with('-') &&
         name.find_first_not_of(letters) == std::string_view::npos;
}

bool is_reserved_name(std::string_view name) {
  return contains({"model", "optim", "sched", "data"}, name);
}

Manifest parse_manifest(const ManifestNote& note) {
  // A later ABI may have added keys.
  const bool strict = note.header.abi_minor <= DSH_ABI_MINOR;
  const json object = parse_json(note.json);
  Fields fields(object, "");
  Manifest manifest{.note = note,
                    .name = checked_name(fields.text("name"), "name"),
                    .kind = static_cast<Kind>(fields.one_of("kind", kKindNames)),
                    .help = fields.text("help"),
                    .version = fields.text("version"),
                    .default_if_env = fields.text("default-if-env"),
                    .cluster = fields.flag("cluster"),
                    .steers = fields.flag("steers")};
  if (manifest.kind != Kind::kCore && is_reserved_name(manifest.name)) {
    invalid("name", "is a prefix of dshost's own options; choose another");
  }
  for (const json& option : fields.list("options")) {
    manifest.options.push_back(read_option(option, manifest, strict));
  }
  for (const json& file : fields.list("files")) {
    manifest.files.push_back(read_file_entry(file, manifest, strict));
  }
  if (const json* aliases = fields.find("aliases")) read_aliases(*aliases, manifest);
  read_metric_keys(fields, manifest);
  if (manifest.kind == Kind::kModel) read_model_keys(fields, manifest, strict);
  if (manifest.kind == Kind::kAccelerator) manifest.device = fields.text("device");
  if (manifest.kind == Kind::kStrategy && fields.find("ranks") != nullptr) {
    manifest.one_rank = fields.one_of("ranks", std::array<std::string_view, 1>{"one"}) == 0;
  }
  if (manifest.kind == Kind::kStrategy) {
    manifest.differs_from_single = fields.text("differs-from-single");
  }
  if (strict) fields.refuse_other_keys();
  return manifest;
}

}  // namespace dshost::host

#include "host/config/site_record.hpp"

#include <dshost/sdk/run_layout.hpp>
#include <nlohmann/json.hpp>

#include "core/store/durable_file.hpp"
#include "core/store/layout.hpp"
#include "host/base/error.hpp"
#include "host/base/host_files.hpp"
#include "host/config/config_file.hpp"
#include "host/config/site.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

// Until it has saved something, a run starts afresh each time, and may have a mended site file.
bool has_begun(const fs::path& run_directory) {
  const fs::path checkpoints = run_directory / kCheckpointsFolder;
  return is_there(run_directory / kModelFile) ||
         (is_there(checkpoints) && !store::find_steps(checkpoints).empty());
}

bool names_a_place(const Assignment& given, const Registry& registry) {
  const OptionType type = find_installed_option(given.key, registry)->type;
  return type == OptionType::kPath || type == OptionType::kAddress;
}

// Values are in dshost's own spelling, so that rewriting the site's file is not yet a change.
json kept_part(const Layer& site, const Registry& registry) {
  json kept = json::object();
  if (!site.plugins.empty()) kept["plugin"] = site.plugins;
  if (!site.excluded.empty()) kept["no-plugin"] = site.excluded;
  for (const Assignment& given : site.assignments) {
    if (names_a_place(given, registry)) continue;
    const Value value = site.read(*find_installed_option(given.key, registry), given);
    if (is_set(value)) kept[canonical(given.key)] = to_text(value);
  }
  return kept;
}

Names changed_keys(const json& before, const json& now) {
  json both = before;
  both.update(now);
  Names keys;
  for (const auto& [key, value] : both.items()) {
    if (before.value(key, json()) != now.value(key, json())) keys.push_back(key);
  }
  return keys;
}

Layer read_record(const fs::path& file, const Registry& registry, Names& warnings) {
  if (!is_there(file)) return {.source = Source::kSite};
  try {
    Layer record = read_config(file, Source::kSite);
    record.plugin_dirs.clear();
    record = checked_site_defaults(std::move(record), registry, warnings);
    std::erase_if(record.assignments,
                  [&](const Assignment& given) { return names_a_place(given, registry); });
    return record;
  } catch (const UsageError& error) {
    const std::string message = error.what();
    throw UsageError(
        message.substr(0, message.find('\n')) +
        "\n  That file holds the site's defaults with which this run began. Correct it, " +
        "or remove it to go on without them.");
  }
}

}  // namespace

std::string site_record_of(const Layer& site, const Registry& registry) {
  const json kept = kept_part(site, registry);
  return kept.empty() ? "" : kept.dump(2) + "\n";
}

void keep_site_record(const std::string& record, const fs::path& run_directory) {
  if (has_begun(run_directory)) return;
  if (record.empty()) {
    fs::remove(run_directory / kSiteRecordFile);  // of a start that came to nothing
  } else {
    store::replace_file(run_directory / kSiteRecordFile, record);
  }
}

std::optional<Layer> recall_site_defaults(const Layer& site, const Registry& registry,
                                          const fs::path& run_directory, Names& warnings) {
  if (!has_begun(run_directory)) return std::nullopt;
  Layer record = read_record(run_directory / kSiteRecordFile, registry, warnings);
  const Names changed = changed_keys(kept_part(record, registry), kept_part(site, registry));
  if (changed.empty()) return std::nullopt;

  warnings.push_back("the site's defaults for " + join(changed, ", ") +
                     " have changed since this run began; it keeps the earlier ones");
  for (const Assignment& given : site.assignments) {
    if (!names_a_place(given, registry)) continue;
    const Value value = site.read(*find_installed_option(given.key, registry), given);
    if (!is_set(value)) continue;
    record.assignments.push_back({given.key, to_text(value)});
    record.places[canonical(given.key)] = site.place(given.key);
  }
  return record;
}

}  // namespace dshost::host

#include "host/plan/plan.hpp"

#include <xxhash.h>

#include <ctime>
#include <iomanip>
#include <sstream>

#include "host/base/error.hpp"
#include "host/config/site.hpp"
#include "host/config/site_record.hpp"
#include "host/plan/trained_settings.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

// A scheduler that binds each process has shared out the node's processors already.
int default_threads(const Machine& machine, const Topology& topology) {
  const int own = std::min(topology.placement.cores, machine.cores);
  return std::max(1, own > 0 ? own / topology.ranks : machine.cores / topology.local_size());
}

// Of those that are loaded or left out. The highest layer's word counts.
std::map<std::string, std::string> origins_of_plugins(const Selection& selection,
                                                      const Registry& registry) {
  std::map<std::string, std::string> origins;
  const auto trace = [&](const std::string& key, Names Layer::* list, const Names& names) {
    for (const Layer& layer : selection.layers()) {
      for (const std::string& given : layer.*list) {
        const PluginRef file = layer.find_plugin(given, registry);
        const std::string name = file ? file->manifest.name : given;
        if (contains(names, name)) origins[name] = layer.place(key);
      }
    }
  };
  trace("plugin", &Layer::plugins, selection.loaded());
  trace("no-plugin", &Layer::excluded, selection.excluded());
  return origins;
}

// A plugin that is not loaded counts too, since an earlier start may have had it.
std::vector<DeclaredFile> declared_files(const Selection& selection, const Registry& registry) {
  std::vector<DeclaredFile> files;
  const auto add = [&](const Manifest& manifest) {
    for (const DeclaredFile& file : manifest.files) {
      if (std::ranges::count(files, file.path, &DeclaredFile::path) == 0) files.push_back(file);
    }
  };
  for (const Choice& choice : selection.all()) add(choice.manifest());
  for (const PluginRef& file : registry.files()) add(file->manifest);
  return files;
}

// A run that has begun keeps the site's defaults that it began with.
Layer site_defaults_for(const Request& request, const fs::path& job_run, Names& warnings) {
  const Registry& registry = request.registry;
  Layer site = checked_site_defaults(request.layers[Layers::kSiteDefaults], registry, warnings);
  if (!request.line.is_fit()) return site;
  const Value named = request.layers.value("", registry.core_option("run-dir"));
  const fs::path directory = is_set(named) ? fs::path(to_text(named)) : job_run;
  if (directory.empty()) return site;
  return recall_site_defaults(site, registry, directory, warnings).value_or(site);
}

Layers with_site(Layers layers, Layer site) {
  for (auto& [key, place] : site.places) place += kSiteMark;
  layers[Layers::kSiteDefaults] = std::move(site);
  return layers;
}

Selection select_plugins(const Request& request, Layers layers, const Machine& machine) {
  const Registry& registry = request.registry;
  Selection named(layers, registry, machine);
  if (request.line.is_fit()) {
    refuse_forgotten_settings(named, registry);
    return named;
  }
  // Once more, since the options that the weights were trained with may bring other defaults.
  layers[Layers::kModelDefaults] = trained_settings(named, registry);
  return {std::move(layers), registry, machine};
}

Settings final_settings(const Request& request, const Selection& selection,
                        const Topology& topology, const Machine& machine) {
  Settings settings(selection.layers(), selection, request.registry, request.plugin_dirs);
  settings.set("devices", int64_t{topology.local_size()});
  if (!is_set(settings["threads"])) {
    // LibTorch's sums depend on the number of threads, so that must not follow the ranks.
    const bool is_invariant = settings.text("invariant") == "true";
    settings.set("threads", int64_t{is_invariant ? 1 : default_threads(machine, topology)});
  }
  settings.job_json();  // refuses text that JSON cannot hold
  return settings;
}

fs::path default_directory(const Plan& plan, const std::string& id) {
  return fs::current_path() / "runs" / plan.model().name / id;
}

}  // namespace

Plan make_plan(const Request& request, const Machine& machine,
               const std::optional<Placement>& placement, const fs::path& job_run) {
  const Registry& registry = request.registry;
  Names warnings;
  const Layer site = site_defaults_for(request, job_run, warnings);
  const Selection named = select_plugins(request, with_site(request.layers, site), machine);
  const Topology topology = arrange_ranks(named, machine, placement.value_or(Placement{}));
  const Selection selection =
      named.with_strategy(topology.world_size(), placement.has_value(), registry);
  const Settings settings = final_settings(request, selection, topology, machine);

  append(warnings, selection.warnings());
  if (topology.placement.process_count > 1 && topology.placement.process == 0 &&
      !topology.placement.restarts_all && std::get<int64_t>(settings["max-restarts"]) > 0) {
    warnings.emplace_back(
        "--max-restarts has no effect in a job of several dshost processes; under SLURM, start "
        "it with dshost-srun in place of srun");
  }
  return {.command = request.line.is_fit() ? "fit" : request.line.command,
          .core = registry.core(),
          .plugins = selection.all(),
          .settings = settings,
          .topology = topology,
          .warnings = std::move(warnings),
          .site_record = site_record_of(site, registry),
          .plugin_origins = origins_of_plugins(selection, registry),
          .declared_files = declared_files(selection, registry)};
}

Plan with_setting(Plan plan, const std::string& name, const std::string& text) {
  plan.settings.set(name, text);
  return plan;
}

fs::path job_directory(const Plan& plan, const Placement& placement) {
  std::string job = placement.job_id;
  if (job.empty() || is_set(plan.settings["run-dir"])) return {};
  std::ranges::replace_if(
      job, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-'; }, '_');
  const std::string settings = plan.settings.result_json();
  std::ostringstream id;
  id << job << '-' << std::hex << std::setw(8) << std::setfill('0')
     << XXH32(settings.data(), settings.size(), 0);
  return default_directory(plan, id.str());
}

fs::path intended_run_directory(const Plan& plan) {
  if (is_set(plan.settings["run-dir"])) return plan.settings.text("run-dir");
  const Placement& placement = plan.topology.placement;
  if (!placement.job_id.empty()) return job_directory(plan, placement);
  if (placement.process_count > 1) {
    throw UsageError(
        "this job has several processes, but no job id from which to name their run directory; "
        "pass --run-dir, the same for all and on a file system that they share");
  }
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::ostringstream id;
  id << std::put_time(::localtime_r(&now, &local), "%Y%m%d-%H%M%S");
  return default_directory(plan, id.str());
}

}  // namespace dshost::host

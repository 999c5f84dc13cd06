#include "host/plan.hpp"

#include <iomanip>
#include <sstream>

#include "host/config/site.hpp"
#include "host/config/site_record.hpp"
#include "host/error.hpp"
#include "host/run_directory.hpp"
#include "host/trained_settings.hpp"

namespace dshost::host {
namespace {

bool offers_discovery(const Choice& choice) { return choice.manifest().cluster; }

// A scheduler that binds each process has shared out the node's processors already.
int default_threads(const Machine& machine, const Topology& topology) {
  const int own = std::min(topology.placement.cores, machine.cores);
  return std::max(1, own > 0 ? own / topology.ranks : machine.cores / topology.local_size());
}

// A general key such as optim.token stands for each optimizer's own.
const Option* option_for(const std::string& key, const Plan& plan) {
  if (const Setting* setting = plan.settings.find(key)) return &setting->option;
  for (const Choice& choice : plan.plugins) {
    const std::string prefix = choice.manifest().scope() + ".";
    if (!key.starts_with(prefix)) continue;
    if (const Option* option = choice.manifest().find_option(key.substr(prefix.size()))) {
      return option;
    }
  }
  return nullptr;
}

// A config file's `"resume": "never"` would apply again, so a flag must undo it.
void undo_transient_keys(const Layer& file, const Plan& plan, Names& words) {
  for (const Assignment& given : file.assignments) {
    const Option* option = option_for(given.key, plan);
    if (option == nullptr || !option->transient || option->secret) continue;
    if (is_set(option->fallback)) {
      words.push_back("--" + given.key + "=" + to_text(option->fallback));
    } else if (option->takes_none()) {
      words.push_back("--" + given.key + "=none");
    }
  }
}

// Of those that are loaded or left out. The highest layer's word counts.
std::map<std::string, std::string> origins_of_plugins(const Layers& layers,
                                                      const Selection& selection,
                                                      const Registry& registry) {
  std::map<std::string, std::string> origins;
  const auto trace = [&](const std::string& key, Names Layer::* list, const Names& names) {
    for (const Layer& layer : layers) {
      for (const std::string& given : layer.*list) {
        const PluginRef file = registry.find(layer.reference(given));
        const std::string name = file ? file->manifest.name : given;
        if (contains(names, name)) origins[name] = layer.place(key);
      }
    }
  };
  Names loaded;
  for (const Choice& choice : selection.all()) loaded.push_back(choice.manifest().name);
  trace("plugin", &Layer::plugins, loaded);
  trace("no-plugin", &Layer::excluded, selection.excluded());
  return origins;
}

std::string describe_origins(const Plan& plan) {
  std::ostringstream out;
  const auto row = [&](const std::string& key, const std::string& value,
                       const std::string& origin) {
    out << std::left << std::setw(23) << key << ' ' << std::setw(23) << value << ' ' << origin
        << '\n';
  };
  auto origins = plan.plugin_origins;
  for (const Choice& choice : plan.plugins) {
    const auto loaded = origins.extract(choice.manifest().name);
    if (loaded) row("plugin", loaded.key(), loaded.mapped());
  }
  for (const auto& [name, origin] : origins) row("no-plugin", name, origin);
  for (const auto& [name, setting] : plan.settings.all()) {
    if (setting.origin.empty()) continue;
    const std::string value = is_set(setting.value) ? shell_quote(setting.text) : "none";
    row(name, setting.option.secret ? "(secret)" : value, setting.origin);
  }
  return out.str() + "Every other setting has its default; --print-config lists them.\n";
}

Plan plan_with_site(const Request& request, const Layer& site, const Machine& machine,
                    const std::optional<Placement>& placement) {
  const Registry& registry = request.registry;
  Layers layers = request.layers;
  layers[Layers::kSiteDefaults] = site;
  for (auto& [key, place] : layers[Layers::kSiteDefaults].places) place += kSiteMark;
  Selection selection(layers, registry, machine);
  const std::string command = request.line.command.empty() ? "fit" : request.line.command;
  if (command != "fit") adopt_trained_settings(layers, selection, registry);
  // The scheduler may yet report several processes, which would bring ddp in.
  if (!placement && selection.find(Kind::kStrategy) == nullptr &&
      std::ranges::any_of(selection.all(), offers_discovery)) {
    selection.retire(registry.find("ddp"), layers.top());
  }
  const Topology topology =
      arrange_ranks(selection, layers, registry, machine, placement.value_or(Placement{}));

  auto plugin_origins = origins_of_plugins(layers, selection, registry);
  Settings settings(std::move(layers), selection, registry, request.plugin_dirs);
  settings.set("devices", int64_t{topology.local_size()});
  if (!is_set(settings["threads"])) {
    settings.set("threads", int64_t{default_threads(machine, topology)});
  }
  Names warnings = selection.warnings();
  if (topology.placement.process_count > 1 && topology.placement.process == 0 &&
      std::get<int64_t>(settings["max-restarts"]) > 0) {
    warnings.emplace_back(
        "--max-restarts has no effect in a job of several dshost processes; have the scheduler "
        "requeue it");
  }
  settings.job_json();  // refuses text that JSON cannot hold
  return {.command = command,
          .core = registry.core(),
          .plugins = selection.all(),
          .settings = std::move(settings),
          .topology = topology,
          .warnings = std::move(warnings),
          .site_record = site_record_of(site, registry),
          .plugin_origins = std::move(plugin_origins)};
}

// Nothing for a directory that a timestamp will name, which is new. The site's defaults have no
// part in a default directory's name, so either set of them leads to it.
std::optional<std::filesystem::path> known_run_directory(
    const Request& request, const Layer& site, const Machine& machine,
    const std::optional<Placement>& placement) {
  const Value named =
      request.layers.value("", *request.registry.core()->manifest.find_option("run-dir"));
  if (is_set(named)) return to_text(named);
  if (!placement || placement->job_id.empty()) return std::nullopt;
  return intended_run_directory(plan_with_site(request, site, machine, placement));
}

}  // namespace

Plan make_plan(const Request& request, const Machine& machine,
               const std::optional<Placement>& placement) {
  const Registry& registry = request.registry;
  Names warnings;
  Layer site = checked_site_defaults(request.layers[Layers::kSiteDefaults], registry, warnings);
  if (request.line.command.empty() || request.line.command == "fit") {
    if (const auto directory = known_run_directory(request, site, machine, placement)) {
      site = recall_site_defaults(site, registry, *directory, warnings).value_or(site);
    }
  }
  Plan plan = plan_with_site(request, site, machine, placement);
  plan.warnings.insert(plan.warnings.begin(), warnings.begin(), warnings.end());
  return plan;
}

std::string describe_plan(const Plan& plan) {
  std::ostringstream out;
  const auto row = [&](const std::string& title) -> std::ostream& {
    return out << std::left << std::setw(15) << title;
  };
  row("command") << plan.command << '\n';
  for (const Choice& choice : plan.plugins) {
    const Manifest& manifest = choice.manifest();
    const std::string role = choice.scope == manifest.scope() ? "" : " (" + choice.scope + ")";
    row(name_of(manifest.kind)) << std::setw(15) << manifest.name + role << ' '
                                << choice.file->path.string() << '\n';
  }
  row("ranks") << plan.topology.world_size() << '\n';
  row("threads") << plan.settings.text("threads") << " a rank\n";
  row("run directory") << intended_run_directory(plan).string() << '\n';
  if (std::ranges::any_of(plan.plugins, offers_discovery)) {
    out << "The scheduler was not asked; it may change the ranks, strategy and run directory.\n";
  }
  return out.str() + "\n" + describe_origins(plan);
}

std::string resume_command(const std::string& program, const Request& request, const Plan& plan) {
  const CommandLine& line = request.line;
  Names words{program};
  Names secrets;
  if (!line.command.empty()) words.push_back(line.command);
  for (const Flag& flag : line.flags) {
    const Option* option = flag.is_setting ? option_for(flag.name, plan) : nullptr;
    if (option != nullptr && option->secret) {
      secrets.push_back("--" + flag.name);
    } else if (option == nullptr || !(option->transient || canonical(flag.name) == "run-dir")) {
      words.push_back("--" + flag.name);
      if (flag.took_next_word) words.push_back(*flag.value);
      if (flag.value && !flag.took_next_word) words.back() += "=" + *flag.value;
    }
  }
  for (const Layer& layer : request.layers) {
    if (layer.source == Source::kFile) undo_transient_keys(layer, plan, words);
  }
  words.insert(words.end(), {"--run-dir", plan.settings.text("run-dir")});
  words.insert(words.end(), line.operands.begin(), line.operands.end());
  for (std::string& word : words) word = shell_quote(word);
  return join(words, " ") + (secrets.empty() ? "" : "  # add " + join(secrets, ", ") + " again");
}

}  // namespace dshost::host

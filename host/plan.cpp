#include "host/plan.hpp"

#include <iomanip>
#include <sstream>

#include "host/error.hpp"
#include "host/run_directory.hpp"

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

}  // namespace

Plan make_plan(const Request& request, const Machine& machine,
               const std::optional<Placement>& placement) {
  const Registry& registry = request.registry;
  Layers layers = request.layers;
  Selection selection(layers, registry, machine);
  // The scheduler may yet report several processes, which would bring ddp in.
  if (!placement && selection.find(Kind::kStrategy) == nullptr &&
      std::ranges::any_of(selection.all(), offers_discovery)) {
    selection.retire(registry.find("ddp"), layers.top());
  }
  const Topology topology =
      arrange_ranks(selection, layers, registry, machine, placement.value_or(Placement{}));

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
  return {.command = request.line.command.empty() ? "fit" : request.line.command,
          .core = registry.core(),
          .plugins = selection.all(),
          .settings = std::move(settings),
          .topology = topology,
          .warnings = std::move(warnings)};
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
  return out.str();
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

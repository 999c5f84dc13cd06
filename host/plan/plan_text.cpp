#include "host/plan/plan_text.hpp"

#include <iomanip>
#include <sstream>

namespace dshost::host {
namespace {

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

}  // namespace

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
  row("threads") << plan.settings.text("threads") << " per rank\n";
  row("run directory") << intended_run_directory(plan).string() << '\n';
  if (std::ranges::any_of(plan.plugins, &Manifest::cluster, &Choice::manifest)) {
    out << "The scheduler was not asked; it may change the ranks, strategy and run directory.\n";
  }
  return out.str() + "\n" + describe_origins(plan);
}

Names repeatable_flags(const CommandLine& line, const Plan& plan, Names& secrets) {
  Names words;
  for (const Flag& flag : line.flags) {
    const Option* option = flag.is_setting ? option_for(flag.name, plan) : nullptr;
    if (option != nullptr && option->secret) {
      secrets.push_back("--" + flag.name);
    } else if (option == nullptr || !option->transient) {
      words.push_back("--" + flag.name);
      if (flag.took_next_word) words.push_back(*flag.value);
      if (flag.value && !flag.took_next_word) words.back() += "=" + *flag.value;
    }
  }
  return words;
}

std::string resume_command(const std::string& program, const Request& request, const Plan& plan) {
  CommandLine line = request.line;
  std::erase_if(line.flags, [](const Flag& flag) { return canonical(flag.name) == "run-dir"; });
  Names words{program};
  Names secrets;
  if (!line.command.empty()) words.push_back(line.command);
  append(words, repeatable_flags(line, plan, secrets));
  for (const Layer& layer : request.layers) {
    if (layer.source == Source::kFile) undo_transient_keys(layer, plan, words);
  }
  words.insert(words.end(), {"--run-dir", plan.settings.text("run-dir")});
  append(words, line.operands);
  for (std::string& word : words) word = shell_quote(word);
  return join(words, " ") + (secrets.empty() ? "" : "  # add " + join(secrets, ", ") + " again");
}

}  // namespace dshost::host

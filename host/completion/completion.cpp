#include "host/completion/completion.hpp"

#include <map>
#include <set>

#include "host/check/check.hpp"
#include "host/config/request.hpp"
#include "host/new/project.hpp"
#include "host/pack/pack.hpp"
#include "host/plan/selection.hpp"
#include "host/registry/default_plugins.hpp"
#include "host/status/runs.hpp"

namespace dshost::host {
namespace {

Names prefixed(const std::string& prefix, Names names) {
  for (std::string& name : names) name.insert(0, prefix);
  return names;
}

Names ckpt_words(const Names& operands, const std::string& typed) {
  if (operands.empty()) return {"inspect", "verify", "diff", "export"};
  return operands.front() == "inspect" && typed.starts_with('-') ? Names{"--json"} : Names{};
}

Names pack_words(const std::string& previous, const std::string& typed) {
  if (previous == "--resume") return {"best", "last"};
  return typed.starts_with('-') ? prefixed("--", pack_flag_names()) : Names{};
}

// `check` names its plugin where a run names its model.
CommandLine as_a_run(CommandLine line) {
  if (contains(status_commands(), line.command)) line.operands.clear();
  if (line.command != "check") return line;
  for (const std::string& plugin : line.operands) line.flags.push_back({"plugin", plugin});
  line.operands = line.values("subject");
  return line;
}

// The plugins that a run would load. Unlike a Selection, it needs no model and refuses nothing.
struct Cast {
  std::set<std::string> callbacks{kCheckpointCallback, kProgressCallback, kLoggerCallback};
  std::map<Kind, std::string> others{{Kind::kStrategy, kParallelStrategy}};

  void assign(const std::vector<Assignment>& assignments) {
    for (const Assignment& each : assignments) {
      for (const Kind kind : {Kind::kOptimizer, Kind::kSchedule, Kind::kAccelerator}) {
        if (each.key == choosing_key(kind)) others[kind] = each.text;
      }
    }
  }

  void apply(const Layer& layer, const Registry& registry) {
    assign(layer.assignments);
    for (const std::string& given : layer.plugins) {
      const std::string reference = layer.reference(given, registry);
      const PluginRef file = registry.find(reference);
      if (file && file->manifest.kind != Kind::kCallback) {
        others[file->manifest.kind] = reference;
      } else {
        callbacks.insert(reference);
      }
    }
    for (const std::string& given : layer.excluded) {
      callbacks.erase(layer.reference(given, registry));
    }
  }
};

// The words before the one being typed.
class Line {
 public:
  explicit Line(CommandLine line)
      : line_(std::move(line)), request_(read_request(as_a_run(line_))) {
    if (line_.command.empty() || line_.command == "check" ||
        contains(run_commands(), line_.command)) {
      gather_options();
    }
  }

  Names flags() const {
    Names names = flag_names(line_.command);
    for (const auto& [name, option] : options_) names.push_back(name);
    return prefixed("--", names);
  }

  Names operands(bool is_first_word) const {
    if (line_.command == "new") return line_.operands.empty() ? template_kinds() : Names{};
    if (!line_.operands.empty() || line_.command == "rerun") return {};
    if (contains(status_commands(), line_.command)) return {};
    if (contains({"help", "plugins", "check"}, line_.command)) return registry().names();
    Names names = registry().names(Kind::kModel);
    if (line_.command.empty()) append(names, all_commands());
    if (!is_first_word)
      std::erase_if(names,
                    [](const std::string& name) { return name == "ckpt" || name == "pack"; });
    return names;
  }

  bool is_switch(const std::string& flag) const {
    const auto found = options_.find(flag);
    return found != options_.end() ? found->second.type == OptionType::kBool
                                   : is_host_switch(line_.command, flag);
  }

  Names values(const std::string& flag) const {
    if (flag == "plugin" || flag == "no-plugin") {
      Names names = registry().names();
      const Names models = registry().names(Kind::kModel);
      std::erase_if(names, [&](const std::string& name) { return contains(models, name); });
      return names;
    }
    if (flag == "state" && line_.command == "runs") return status::state_names();
    if (flag == "sort" && line_.command == "runs") return status::own_columns();
    if (flag == "kind" && line_.command == "plugins") return plugin_kinds();
    if (flag == "subject" && line_.command == "check") return registry().names(Kind::kModel);
    if ((flag == "only" || flag == "skip") && line_.command == "check") return check::check_names();
    if (flag == "optim.name") return registry().names(Kind::kOptimizer);
    if (flag == "sched.name") return registry().names(Kind::kSchedule);
    if (flag == "resume") return {"auto", "never", "best", "last"};
    if (flag == "accelerator") {
      Names names = registry().names(Kind::kAccelerator);
      names.emplace_back("auto");
      return names;
    }
    const auto found = options_.find(flag);
    if (found == options_.end()) return {};
    return found->second.type == OptionType::kBool ? Names{"true", "false"} : found->second.choices;
  }

 private:
  const Registry& registry() const { return request_.registry; }

  void gather_options() {
    add_options(registry().core());
    Cast cast;
    for (const PluginRef& file : registry().files()) {
      if (is_default_here(file->manifest)) cast.callbacks.insert(file->manifest.name);
    }
    for (const Option& option : registry().core()->manifest.options) {
      cast.assign({{option.name, to_text(option.fallback)}});
    }
    for (const PluginRef& model : models()) add_options(model);
    if (const PluginRef model = named_model()) {
      cast.others[Kind::kData] = model->manifest.data;
      cast.assign(model->manifest.defaults);
    }
    for (const Layer& layer : request_.layers) cast.apply(layer, registry());

    // To learn which one `auto` means would wake the GPU's driver.
    if (cast.others[Kind::kAccelerator] == "auto") {
      for (const char* name : {kCpuAccelerator, kGpuAccelerator}) {
        add_options(registry().find(name));
      }
    }
    for (const auto& [kind, reference] : cast.others) add_options(registry().find(reference));
    for (const std::string& reference : cast.callbacks) add_options(registry().find(reference));
  }

  PluginRef named_model() const {
    PluginRef model;
    for (const Layer& layer : request_.layers) {
      if (layer.model) model = layer.find_plugin(*layer.model, registry());
    }
    return model;
  }

  // MODEL tends to come last, so until it is named any model's options may be meant.
  std::vector<PluginRef> models() const {
    if (const PluginRef model = named_model()) return {model};
    std::vector<PluginRef> files;
    for (const std::string& name : registry().names(Kind::kModel)) {
      if (line_.command != "check") files.push_back(registry().find(name));
    }
    return files;
  }

  void add_options(const PluginRef& file) {
    if (!file) return;
    for (const Option& option : file->manifest.options) {
      options_.emplace(scoped(file->manifest.scope(), option.name), option);
    }
  }

  CommandLine line_;
  Request request_;
  std::map<std::string, Option> options_;
};

Names candidates(Names before, const std::string& typed) {
  const bool is_first_word = before.empty();
  if (!is_first_word && before.front() == "ckpt") {
    return ckpt_words({before.begin() + 1, before.end()}, typed);
  }
  if (!is_first_word && before.front() == "pack") return pack_words(before.back(), typed);
  std::string open_flag;
  if (!is_first_word && before.back().starts_with("--") &&
      before.back().find('=') == std::string::npos) {
    open_flag = before.back().substr(2);
    before.pop_back();
  }
  const Line line(parse_command_line(before));
  if (const size_t equals = typed.find('='); typed.starts_with("--") && equals != typed.npos) {
    return prefixed(typed.substr(0, equals + 1), line.values(typed.substr(2, equals - 2)));
  }
  if (typed.starts_with('-')) return line.flags();
  if (!open_flag.empty() && !line.is_switch(open_flag)) return line.values(open_flag);
  return line.operands(is_first_word);
}

}  // namespace

Names completions(const Names& words) {
  Names before = words.empty() ? Names{""} : words;
  const std::string typed = before.back();
  before.pop_back();
  Names found;
  try {
    found = candidates(std::move(before), typed);
  } catch (const std::exception&) {
    return {};
  }
  std::erase_if(found, [&](const std::string& name) {
    return !name.starts_with(typed) || name.find('\n') != std::string::npos;
  });
  const std::set<std::string> sorted(found.begin(), found.end());
  return {sorted.begin(), sorted.end()};
}

}  // namespace dshost::host

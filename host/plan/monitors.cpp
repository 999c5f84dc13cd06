#include "host/plan/monitors.hpp"

#include "host/base/error.hpp"

namespace dshost::host {
namespace {

constexpr const char* kDefaultMetric = "val/loss";

struct Given {
  std::string text;
  size_t level;
};

// Null, as config.json has for an option that is unset, gives nothing.
std::optional<Given> find_given(const Layers& layers, const std::string& scope, const char* name) {
  const auto found = layers.find(scope, name);
  if (!found || found->assignment->form == Form::kNull) return std::nullopt;
  return Given{found->assignment->text, found->level};
}

// As with other general keys, the higher layer wins, and within a layer the plugin's own.
std::optional<Given> higher(const std::optional<Given>& own, const std::optional<Given>& general) {
  return own && (!general || own->level >= general->level) ? own : general;
}

// A mode belongs to the metric that its own layer names, so one from a config.json does not pass
// to another metric that a flag brings in.
std::optional<Given> mode_for(const std::string& metric, const Layers& layers,
                              const std::string& scope, const char* name) {
  std::optional<Given> mode = find_given(layers, scope, name);
  const Assignment* beside = mode ? layers[mode->level].find(scoped(scope, "monitor")) : nullptr;
  if (beside == nullptr) return mode;
  return metric == (beside->form == Form::kNull ? kDefaultMetric : beside->text) ? mode
                                                                                 : std::nullopt;
}

// "f1" for val/f1, and for val/val_f1 as Lightning's users log it.
std::string without_split(std::string name) {
  for (const char* prefix : {"val/", "train/", "val_", "valid_", "train_"}) {
    if (name.starts_with(prefix)) name.erase(0, std::string_view(prefix).size());
  }
  return name;
}

std::optional<std::string> declared_mode(const std::string& metric,
                                         const std::vector<Choice>& plugins) {
  for (const Choice& plugin : plugins) {
    for (const auto& [name, mode] : plugin.manifest().metrics) {
      if (without_split(name) == without_split(metric)) return mode;
    }
  }
  if (auto mode = usual_mode(metric)) return mode;
  // val/NAME/f1 is the f1 of one named validation set.
  const size_t set_ends = metric.starts_with("val/") ? metric.find('/', 4) : std::string::npos;
  if (set_ends == std::string::npos) return std::nullopt;
  return declared_mode("val" + metric.substr(set_ends), plugins);
}

// --monitor, or else the first metric that a callback names.
std::string metric_of_run(const Layers& layers, const std::vector<Choice>& plugins) {
  if (const auto general = find_given(layers, "", "monitor")) return general->text;
  for (const Choice& plugin : plugins) {
    if (!plugin.manifest().monitors || plugin.manifest().kind != Kind::kCallback) continue;
    const auto own = find_given(layers, plugin.scope, "monitor");
    if (own && own->text != kDefaultMetric) return own->text;
  }
  return kDefaultMetric;
}

Monitor read_monitor(const Choice& plugin, const Layers& layers, const std::string& run_metric) {
  Monitor monitor{.scope = plugin.scope};
  if (const auto given =
          higher(find_given(layers, plugin.scope, "monitor"), find_given(layers, "", "monitor"))) {
    monitor.metric = given->text;
  } else if (plugin.manifest().kind == Kind::kCallback && run_metric != kDefaultMetric) {
    monitor.metric = run_metric;  // not so a schedule, since it decides the weights
  }
  const std::string metric = monitor.metric.value_or(kDefaultMetric);
  const auto general =
      metric == run_metric ? mode_for(metric, layers, "", "monitor-mode") : std::nullopt;
  if (const auto mode = higher(mode_for(metric, layers, plugin.scope, "mode"), general)) {
    monitor.mode = mode->text;
  }
  return monitor;
}

}  // namespace

std::optional<std::string> usual_mode(const std::string& metric) {
  const std::string name = lower(without_split(metric));
  if (contains({"accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "iou", "miou",
                "map", "bleu", "psnr", "ssim", "r2"},
               name)) {
    return "max";
  }
  const bool is_loss = name.ends_with("loss") && name.find("neg") == std::string::npos;
  if (is_loss ||
      contains({"error", "perplexity", "ppl", "nll", "mse", "rmse", "mae", "wer", "cer", "fid"},
               name)) {
    return "min";
  }
  return std::nullopt;
}

std::vector<Monitor> choose_monitors(const Layers& layers, const std::vector<Choice>& plugins) {
  const std::string run_metric = metric_of_run(layers, plugins);
  std::vector<Monitor> monitors;
  std::map<std::string, std::string> given_modes;  // by metric
  for (const Choice& plugin : plugins) {
    if (!plugin.manifest().monitors) continue;
    const Monitor& monitor = monitors.emplace_back(read_monitor(plugin, layers, run_metric));
    if (monitor.metric && !monitor.mode.empty()) given_modes.emplace(*monitor.metric, monitor.mode);
  }
  given_modes.erase(kDefaultMetric);  // whatever one plugin makes of the loss, the others lower it

  for (Monitor& monitor : monitors) {
    if (!monitor.mode.empty()) continue;
    const std::string metric = monitor.metric.value_or(kDefaultMetric);
    const auto mode =
        given_modes.contains(metric) ? given_modes[metric] : declared_mode(metric, plugins);
    if (!mode) {
      const std::string flag = metric == run_metric ? "monitor-mode" : monitor.scope + ".mode";
      throw UsageError("dshost cannot tell whether a lower or a higher " + quote(metric) +
                       " is better; add --" + flag + " min or --" + flag + " max");
    }
    monitor.mode = *mode;
  }
  return monitors;
}

}  // namespace dshost::host

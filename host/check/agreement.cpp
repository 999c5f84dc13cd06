// Whether a strategy equals `single` to rounding.
#include <cmath>
#include <sstream>

#include "core/store/checkpoint.hpp"
#include "host/check/checks.hpp"
#include "host/check/comparison.hpp"
#include "host/check/verdict.hpp"

namespace dshost::host::check {
namespace {

namespace fs = std::filesystem;
using Overrides = std::map<std::string, std::string>;
using Values = std::map<std::string, std::vector<float>>;

constexpr int64_t kSteps = 20;
constexpr double kGradientLimit = 1e-5;
constexpr double kWeightLimit = 1e-5;
constexpr double kLossLimit = 1e-4;

// After one step, SGD's momentum is the gradient. Clipping shows a wrong norm, and weight decay
// shows zeros given to a weight that should have no gradient.
Overrides sgd() {
  return {{"optim.name", "sgd"},           {"optim.lr", "0.05"},  {"optim.momentum", "0.9"},
          {"optim.weight-decay", "0.001"}, {"clip-norm", "0.25"}, {"sched.name", "constant"}};
}

Overrides adamw() {
  return {{"optim.name", "adamw"}, {"optim.lr", "0.003"}, {"clip-norm", "none"}};
}

struct Pair {
  fs::path expected;
  fs::path actual;
};

Pair run_both(Trials& trials, int ranks, Overrides settings) {
  const std::string optimizer = settings.at("optim.name");
  settings.insert({{"max-steps", std::to_string(kSteps)},
                   {"max-epochs", std::to_string(kSteps)},
                   {"log-every", "1"},
                   {"precision", "fp32"},
                   {"ckpt.permanent-start", "1"},
                   {"ckpt.permanent-every", std::to_string(kSteps - 1)}});
  if (!trials.setup().subject) settings["model.plain"] = "true";
  // Whatever the ranks, a step must have the same samples.
  settings.insert({{"global-batch-size", "14"}, {"batch-size", "4"}, {"accumulate", "1"}});
  return {
      trials.finish({.name = "single-" + optimizer, .reference = true, .settings = settings}),
      trials.finish(
          {.name = optimizer + "-" + std::to_string(ranks), .ranks = ranks, .settings = settings})};
}

Values read_values(const fs::path& run, int64_t step, const std::string& section) {
  const auto checkpoints = checkpoints_of(run);
  if (!checkpoints.contains(step)) {
    throw Failed(
        "the run " + quote(run.filename().string()) + " ended before step " + std::to_string(step),
        "leave out the options or plugins that end it");
  }
  const store::TensorSet set = store::Checkpoint(checkpoints.at(step)).section(section);
  Values values;
  for (const auto& [name, tensor] : set.tensors()) {
    if (tensor.dtype != "F32" || name.ends_with("/step")) continue;
    size_t count = 1;
    for (const int64_t length : tensor.shape) count *= static_cast<size_t>(length);
    values[name].resize(count);
    set.read(name, 0, std::as_writable_bytes(std::span(values[name])));
  }
  return values;
}

// The norm of the difference over the norm of what was expected. An absent tensor is zeros.
double tensor_gap(const Pair& runs, int64_t step, const std::string& section) {
  Values expected = read_values(runs.expected, step, section);
  Values actual = read_values(runs.actual, step, section);
  for (const auto& [name, values] : actual) expected[name].resize(values.size());
  double error = 0;
  double size = 0;
  for (const auto& [name, values] : expected) {
    std::vector<float>& others = actual[name];
    others.resize(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      error += std::pow(double{values[i]} - others[i], 2);
      size += std::pow(values[i], 2);
    }
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

// The largest relative difference in a metric, up to a step. NaN if one is missing.
double metric_gap(const Pair& runs, const std::string& prefix, int64_t last_step) {
  const auto number = [](const std::string& text) {
    return text.empty() || text == "null" ? std::nan("") : std::stod(text);
  };
  History actual = read_history(runs.actual);
  double largest = -1;
  for (const auto& [key, text] : read_history(runs.expected)) {
    if (key.first > last_step || !key.second.starts_with(prefix)) continue;
    const double difference = std::abs(number(actual[key]) - number(text));
    const double gap = difference == 0 ? 0 : difference / std::abs(number(text));
    if (std::isnan(gap) || gap > largest) largest = gap;
  }
  return largest < 0 ? std::nan("") : largest;
}

std::string shortly(double number) {
  std::ostringstream text;
  text.precision(2);
  text << number;
  return text.str();
}

std::string agree(Trials& trials, int ranks) {
  const std::string where = "on " + count_of(ranks, "rank") + " ";
  const auto within = [&](double gap, double limit, const std::string& what, const char* fix) {
    if (gap <= limit) return shortly(gap);
    throw Failed(where + what + " from the strategy 'single' by " + shortly(gap) +
                     ", relatively; the limit is " + shortly(limit),
                 fix + std::string(ranks == 1 ? ""
                                              : "; if it is meant to differ, say why under "
                                                "\"differs-from-single\" in the manifest"));
  };
  const Pair clipped = run_both(trials, ranks, sgd());
  within(metric_gap(clipped, "grad_norm", 1), kGradientLimit, "the first gradient's norm differs",
         "reduce must sum, not average, both the gradients and its `tally` argument (the loss and "
         "its count), and squared_norm must count each element once");
  const std::string gradients =
      within(tensor_gap(clipped, 1, "optimizer"), kGradientLimit, "the first gradient differs",
             "sum every micro-batch's gradient at full precision, and give none to a parameter "
             "that no rank used");
  const std::string weights =
      within(tensor_gap(clipped, kSteps, "model"), kWeightLimit, "SGD's weights differ",
             "drop the gradients in end_pass, send the updated parameter shards to every rank, and "
             "give no gradient to a parameter that no rank used");
  const std::string losses = within(
      metric_gap(run_both(trials, ranks, adamw()), "train/loss", kSteps), kLossLimit,
      "AdamW's losses differ", "sum the gradients and reduce's `tally` argument at full precision");
  return where + "it differs from 'single' by " + gradients + " in gradients, " + weights +
         " in weights, " + losses + " in losses";
}

}  // namespace

std::string check_agreement(Trials& trials) { return agree(trials, 1); }

std::string check_agreement_on_ranks(Trials& trials) {
  const Manifest& manifest = trials.plugin().manifest;
  if (manifest.one_rank) throw Skipped("its manifest says that it runs one rank");
  if (!manifest.differs_from_single.empty()) {
    throw Skipped("it differs from single by design: " + manifest.differs_from_single);
  }
  return agree(trials, 2);
}

}  // namespace dshost::host::check

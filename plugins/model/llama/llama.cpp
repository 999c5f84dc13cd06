// Trains a model of Llama's family from a Hugging Face folder, and writes one back.
#include <dshost/pretrained.h>

#include <dshost/sdk/data_files.hpp>
#include <dshost/sdk/directory.hpp>
#include <dshost/sdk/media.hpp>
#include <dshost/sdk/model.hpp>

#include "batch.hpp"
#include "generation.hpp"
#include "head.hpp"
#include "result_weights.hpp"

namespace {

namespace fs = std::filesystem;
using dshost::Split;
using dshost::UsageError;
using namespace llama;

constexpr int64_t kUsualContext = 2048;
constexpr int64_t kSampleTokens = 48;
constexpr int64_t kAnswerTokens = 512;

class Llama : public dshost::Model {
 public:
  explicit Llama(dshost::Host host)
      : Model(host),
        folder_(host, host.option<std::string>("from"), !host.option<bool>("scratch")),
        corpus_(host.option<std::string>("data")),
        lora_(read_lora(host)),
        method_(choose_method(host, config(), at::Device(run().device))) {
    check_settings();
    promise(method_ == Method::kDocuments ? DSH_PROMISE_LATE_CHECKS : DSH_PROMISE_REPLAYABLE);
    on(DSH_EVENT_EVAL_START, [this](const dsh_event& event) { begin_evaluation(event); });
    on(DSH_EVENT_EVAL_END, [this](const dsh_event& event) { end_evaluation(event); });
    on(DSH_EVENT_RUN_START, [this](const dsh_event&) {
      if (trains() && run().rank == 0) begin_training();
    });
  }

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_pretrained kTable{
        .size = DSH_PRETRAINED_SIZE,
        .path =
            [](void* self) {
              return as<Llama>(self).is_pretrained() ? as<Llama>(self).folder_.weights().c_str()
                                                     : nullptr;
            },
        .origin = [](void* self, const char* name) { return as<Llama>(self).origin_of(name); },
        .write_result = forward<&Llama::write_results>};
    return id == DSH_PRETRAINED ? &kTable : Model::find_interface(id);
  }

  int64_t open(Split split) override {
    RowOptions options{.context = static_cast<int32_t>(context()),
                       .packs = host().option<bool>("pack"),
                       .val_fraction = host().option<double>("val-fraction"),
                       .vocabulary = config().vocabulary};
    Rows rows(host(), corpus_, split, options);
    if (rows.size() == 0 && export_) {
      warn_once(
          "no documents are held out for validation, so these metrics come from training "
          "documents");
      options.val_fraction = 1;
      rows = Rows(host(), corpus_, split, options);
    }
    // A resume must notice if the model's settings have changed.
    if (split == Split::kTrain) dshost::add_data_file(host(), folder_.path() / "config.json");
    return rows_.emplace(split, std::move(rows)).first->second.size();
  }

  void load(const dshost::BatchRequest& request) override {
    rows_.at(request.split()).load(request);
  }

  void build(dshost::Builder& builder) override {
    const Maker maker{is_pretrained(), config().deviation, frozen_type(), lora_};
    network_.emplace(config(), maker, builder, at::Device(run().device));
    if (!rows_.contains(Split::kTrain)) return;
    const Rows& rows = rows_.at(Split::kTrain);
    traits().weight_per_sample = rows.trained_tokens() / static_cast<double>(rows.size());
    traits().flops_per_weight = flops_per_trained_token(rows);
  }

  void step(const dshost::Step& step) override {
    if (step.split() == Split::kPredict) return predict(step);
    const FlatBatch batch(step, method_, config());
    auto [features, head] = network().run(step, batch.tokens, batch.positions, batch.attention);
    at::Tensor targets = batch.targets;
    const at::Tensor is_trained = targets.ne(kIgnored);
    if (method_ == Method::kDocuments) {
      const at::Tensor wanted = is_trained.nonzero().flatten();
      features = features.index_select(0, wanted);
      targets = targets.index_select(0, wanted);
    }
    const at::Tensor count = is_trained.sum();
    if (step.training()) {
      step.loss(training_loss(features, head, targets), count);
      step.metric("tokens", step["lengths"].sum(), step.size());
      return;
    }
    const Scores scores = score(features, head, targets);
    step.loss(scores.loss, count);
    step.metric("accuracy", scores.correct, count);
    if (!step.filler()) totals_ += at::stack({scores.loss.to(at::kDouble), count.to(at::kDouble)});
    if (std::exchange(samples_are_due_, false)) log_samples(step);
  }

 private:
  [[nodiscard]] const Config& config() const { return folder_.config(); }
  [[nodiscard]] bool is_pretrained() const { return !folder_.weights().empty(); }
  [[nodiscard]] bool trains() const { return run().command == DSH_FIT; }
  [[nodiscard]] int64_t context() const {
    return host().option<std::optional<int64_t>>("context").value_or(
        std::min(kUsualContext, config().positions));
  }
  [[nodiscard]] std::optional<fs::path> result_folder() const {
    if (trains()) return dshost::output_directory(host()) / "hf";
    return export_;
  }
  void warn_once(const std::string& message) const {
    if (run().rank == 0) host().warn(message);
  }
  Network& network() { return network_.value(); }

  void check_settings() const {
    if (is_pretrained()) {
      folder_.refuse_another_tokenizer(corpus_.tokenizer());
    } else if (lora_) {
      throw UsageError(
          "LoRA adapts trained weights, and this model would start from scratch; give --model.from "
          "a folder with weights and drop --model.scratch, or drop --model.lora-rank");
    } else if (trains() && !host().option<bool>("scratch")) {
      warn_once(folder_.path().string() +
                " has no weights, so the model starts from scratch. Pass --model.scratch to get a "
                "learning rate that suits that");
    }
    if (context() > config().positions) {
      warn_once(c10::str("--model.context is above the model's max_position_embeddings, ",
                         config().positions));
    }
    if (export_ && trains()) {
      throw UsageError(
          "--model.export is not for training, which writes the model to hf/ in the run directory; "
          "pass --model.export to `dshost validate`");
    }
    if (const auto folder = result_folder(); folder && run().rank == 0) check_room(*folder);
  }

  void check_room(const fs::path& folder) const {
    if (!trains() || !is_a_result(folder)) return require_room(folder);
    if (fs::equivalent(folder, folder_.path())) {
      throw UsageError("--model.from is this run's own result; use another --run-dir");
    }
  }

  void begin_training() const {
    constexpr int64_t kFewSteps = 20;
    if (const int64_t steps = run().progress->planned_steps; 0 < steps && steps < kFewSteps) {
      host().info(c10::str("the run ends at step ", steps,
                           "; for more steps, raise --max-epochs or lower --model.context"));
    }
    if (const fs::path folder = result_folder().value(); is_a_result(folder)) {
      host().info("moved the earlier result to " + set_aside(folder).string());
    }
  }

  [[nodiscard]] int32_t origin_of(std::string_view name) const {
    if (!lora_) return DSH_ORIGIN_FILES;
    return is_adapter(name) ? DSH_ORIGIN_MODEL : DSH_ORIGIN_FILES_ONLY;
  }

  // A file in fp32 stays so in an fp32 run, since rounding it would change the model.
  [[nodiscard]] at::ScalarType frozen_type() const {
    if (folder_.stored_type() == "BF16") return at::kBFloat16;
    if (folder_.stored_type() == "F16") return at::kHalf;
    const auto precision = host().setting<std::string>("precision");
    return precision == "fp32" ? at::kFloat : precision == "bf16" ? at::kBFloat16 : at::kHalf;
  }

  // Only what the loss needs: the head counts for trained tokens, and attention as causal.
  [[nodiscard]] double flops_per_trained_token(const Rows& rows) const {
    const Config& model = config();
    const double per_weight = lora_ ? 4 : 6;
    const double layers =
        per_weight * static_cast<double>(model.layer_weights()) +
        6 * static_cast<double>(model.layers * model.heads * model.head_size) * rows.mean_length();
    return layers * rows.tokens() / rows.trained_tokens() +
           per_weight * static_cast<double>(model.vocabulary * model.width);
  }

  void begin_evaluation(const dsh_event& event) {
    totals_ = at::zeros({2}, at::device(network().device()).dtype(at::kDouble));
    samples_are_due_ = (event.flags & DSH_FLAG_SANITY) == 0 && media_.wanted(DSH_MEDIA_TEXT) &&
                       host().option<int64_t>("samples") > 0;
  }

  void end_evaluation(const dsh_event& event) {
    const bool has_row = (event.flags & (DSH_FLAG_SANITY | DSH_FLAG_INTERRUPTED)) == 0;
    if (!has_row || event.split == DSH_SPLIT_PREDICT) return;
    const at::Tensor totals = totals_.cpu();
    std::array sums{totals[0].item<double>(), totals[1].item<double>()};
    host().check(run().sum_over_ranks(&run(), sums.data(), sums.size()));
    if (run().rank != 0) return;
    log_metric(event.split == DSH_SPLIT_VAL ? "val/perplexity" : "test/perplexity",
               std::exp(sums[0] / sums[1]));
  }

  std::vector<Tokens> answer(const dshost::Step& step, const std::vector<Tokens>& prompts) {
    return generate(network(), step, prompts, corpus_.stop_tokens(),
                    host()
                        .option<std::optional<int64_t>>("new-tokens")
                        .value_or(step.split() == Split::kPredict ? kAnswerTokens : kSampleTokens),
                    run().world_size == 1);
  }

  // The same prompts every time. Packing leaves the shortest documents to the last rows.
  void log_samples(const dshost::Step& step) {
    const Rows& rows = rows_.at(step.split());
    std::vector<Tokens> prompts(std::min(rows.size(), host().option<int64_t>("samples")));
    for (int64_t i = 0; i < std::ssize(prompts); ++i) prompts[i] = rows.prompt(rows.size() - 1 - i);
    const std::vector<Tokens> answers = answer(step, prompts);
    for (size_t i = 0; i < prompts.size(); ++i) {
      media_.text(c10::str("sample/", i), corpus_.decode(prompts[i]) + corpus_.decode(answers[i]));
    }
  }

  void predict(const dshost::Step& step) {
    if (host().option<std::string>("output") == "logits") {
      const FlatBatch batch(step, Method::kMasked, config());
      const at::Tensor features =
          network().run(step, batch.tokens, batch.positions, batch.attention).features;
      return step.output("logits", last_logits(features, step));
    }
    std::vector<Tokens> prompts;
    for (const int64_t key : step.keys()) prompts.push_back(rows_.at(Split::kPredict).prompt(key));
    std::vector<std::string> texts;
    for (const Tokens& tokens : answer(step, prompts)) texts.push_back(corpus_.decode(tokens));
    step.output("text", texts);
  }

  // For the token that would follow each prompt.
  at::Tensor last_logits(const at::Tensor& features, const dshost::Step& step) {
    const at::Tensor lengths = step["lengths"].select(1, 0);
    const at::Tensor starts = at::arange(step.size(), lengths.options()) * step["tokens"].size(1);
    return project(features.index_select(0, starts + lengths - 1), network().head()).to(at::kFloat);
  }

  void write_results() {
    if (const auto folder = result_folder()) write_result_to(*folder);
  }

  void write_result_to(const fs::path& folder) {
    const bool is_bf16 = host().option<std::string>("save-as") == "bf16";
    const Lora* adapter = lora_ && !host().option<bool>("merge") ? &*lora_ : nullptr;
    ResultWeights weights(host(), network(), is_bf16 ? at::kBFloat16 : at::kFloat);
    const Result result{folder_, corpus_, adapter, is_bf16,
                        adapter != nullptr ? weights.adapters()
                        : lora_            ? weights.merged_model(folder_, lora_->scale())
                                           : weights.whole_model()};
    if (run().rank != 0) {
      for (const ResultWeight& weight : result.weights) weight.fetch();
      return;
    }
    write_result(folder, result);
    host().info((adapter != nullptr ? "the adapter is in " : "the model is in ") + folder.string());
  }

  ModelFolder folder_;
  Corpus corpus_;
  std::optional<Lora> lora_;
  Method method_;
  std::optional<std::string> export_ = host().option<std::optional<std::string>>("export");
  std::map<Split, Rows> rows_;
  std::optional<Network> network_;
  dshost::Media media_{host()};
  at::Tensor totals_;  // of an evaluation's loss and its weight, on this rank
  bool samples_are_due_ = false;
};

}  // namespace

DSHOST_PLUGIN(Llama, {
  "name": "llama", "kind": "model",
  "help": "Llama 2 and 3, Mistral, Qwen2, Qwen3 or SmolLM2, from a Hugging Face folder",
  "options": [
    {"name": "from", "type": "path", "required": true, "packed": true,
     "help": "The Hugging Face model folder, with config.json and the weights"},
    {"name": "data", "type": "path", "required": true,
     "help": "The folder of tokens that dshost-tokenize wrote"},
    {"name": "scratch", "type": "bool", "default": false,
     "help": "Start from random weights, and ignore those in --model.from"},
    {"name": "context", "type": "int", "min": 1, "max": 16777216,
     "help": "The sequence length in tokens; by default 2048, or the model's limit if lower"},
    {"name": "pack", "type": "bool", "default": true,
     "help": "Pack several documents into each sequence, to avoid padding"},
    {"name": "val-fraction", "type": "float", "default": 0.05, "min": 0, "max": 1,
     "help": "The fraction of documents held out, at most 1000, if the data has no val split"},
    {"name": "lora-rank", "type": "int", "min": 1, "max": 4096,
     "help": "Freeze the model and train LoRA adapters of this rank; unset trains all parameters"},
    {"name": "lora-alpha", "type": "float", "min": 1e-6,
     "help": "LoRA's alpha: adapters are scaled by alpha / rank; by default twice the rank"},
    {"name": "lora-dropout", "type": "float", "min": 0, "max": 0.99,
     "help": "The dropout probability of the LoRA adapters' inputs; by default 0"},
    {"name": "lora-targets", "type": "string",
     "help": "The projections that LoRA adapts, such as q_proj,v_proj; by default all seven"},
    {"name": "attention", "type": "choice", "choices": ["auto", "documents", "masked", "flash"],
     "default": "auto", "alters-result": false,
     "help": "How attention keeps packed documents apart; the results differ only by rounding"},
    {"name": "save-as", "type": "choice", "choices": ["fp32", "bf16"], "default": "fp32",
     "alters-result": false,
     "help": "The type of the weights in the resulting Hugging Face folder, RUN/hf"},
    {"name": "merge", "type": "bool", "default": false, "alters-result": false,
     "help": "Write the whole model with the LoRA adapters merged in, not the adapters alone"},
    {"name": "export", "type": "path", "alters-result": false, "transient": true,
     "help": "With validate, test or predict, also write the model to this new folder"},
    {"name": "samples", "type": "int", "default": 3, "min": 0, "max": 64, "alters-result": false,
     "help": "How many generated texts each evaluation logs; 0 is off"},
    {"name": "new-tokens", "type": "int", "min": 1, "max": 1048576, "alters-result": false,
     "help": "The most tokens to generate; by default 48 in a logged text, and 512 in predict"},
    {"name": "output", "type": "choice", "choices": ["text", "logits"], "default": "text",
     "alters-result": false,
     "help": "What predict writes: generated text, or the logits of each next token"}
  ],
  "metrics": {"perplexity": "min"},
  "files": [{"path": "hf", "kind": "log", "sign": "hf/written-by-dshost.txt"}],
  "defaults": {"batch-size": 1, "clip-norm": 1, "log-every": 10, "optim.lr": 5e-5,
               "optim.beta2": 0.95, "optim.weight-decay": 0, "sched.name": "cosine",
               "sched.warmup": 0.05, "sched.warmup-min": 0.1},
  "defaults-when": [
    {"option": "lora-rank", "defaults": {"optim.lr": 3e-4}},
    {"option": "scratch", "defaults": {"optim.lr": 6e-4, "optim.weight-decay": 0.1}},
    {"device": "cuda", "defaults": {"precision": "bf16"}}
  ]
});

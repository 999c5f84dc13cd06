// A GPT-2 language model over the bytes of a text, its lines, or token ids.
#include <algorithm>
#include <dshost/sdk/media.hpp>
#include <dshost/sdk/model.hpp>
#include <optional>

#include "generation.hpp"
#include "network.hpp"
#include "samples.hpp"
#include "text.hpp"

namespace {

using dshost::Split;
using dshost::UsageError;
using namespace gpt;

constexpr int64_t kGpt2Vocabulary = 50257;
constexpr int64_t kMostSamplesLogged = 16;

// The top 53 bits, as a number in [0, 1).
double draw(uint64_t seed, int64_t index) {
  return static_cast<double>(dsh_mix(seed, index) >> 11) * 0x1p-53;
}

Format format_of(const dshost::Host& host) {
  const auto name = host.option<std::string>("format");
  if (name == "tokens") return Format::kTokens;
  return name == "lines" ? Format::kLines : Format::kBytes;
}

Shape shape_of(const dshost::Host& host, Format format) {
  const Shape shape{.vocabulary = host.option<std::optional<int64_t>>("vocab").value_or(
                        format == Format::kTokens ? kGpt2Vocabulary : kByteValues),
                    .context = host.option<int64_t>("context"),
                    .layers = host.option<int64_t>("layers"),
                    .width = host.option<int64_t>("width"),
                    .heads = host.option<int64_t>("heads"),
                    .dropout = host.option<double>("dropout")};
  if (shape.width % shape.heads != 0) {
    throw UsageError(c10::str("--model.width ", shape.width, " is not a multiple of --model.heads ",
                              shape.heads));
  }
  if (format != Format::kTokens && shape.vocabulary <= '\n') {
    throw UsageError("--model.vocab is too small for text: it must reach the newline, byte 10");
  }
  return shape;
}

int64_t window_of(const dshost::Host& host, const Shape& shape) {
  const int64_t window = host.option<std::optional<int64_t>>("window").value_or(shape.context);
  if (window > shape.context) {
    throw UsageError(
        c10::str("--model.window ", window, " is more than --model.context ", shape.context));
  }
  return window;
}

class Gpt : public dshost::Model {
 public:
  explicit Gpt(dshost::Host host)
      : Model(host),
        format_(format_of(host)),
        shape_(shape_of(host, format_)),
        samples_(host, format_, window_of(host, shape_), shape_.vocabulary) {
    promise(DSH_PROMISE_REPLAYABLE);
    if (preview_tokens_ == 0 || run().command == DSH_PREDICT) return;
    read_prompt();
    on(DSH_EVENT_EVAL_START, [this](const dsh_event& event) {
      preview_due_ = (event.flags & DSH_FLAG_SANITY) == 0 && media_.wanted(DSH_MEDIA_TEXT);
    });
    on(DSH_EVENT_EVAL_END, [this](const dsh_event&) { preview_due_ = false; });
  }

  int64_t open(Split split) override {
    if (split != Split::kPredict) return samples_.open(split);
    read_prompt();
    return host().option<int64_t>("samples");
  }

  const int32_t* lengths(Split split) override {
    return split == Split::kPredict ? nullptr : samples_.lengths(split).data();
  }

  void load(const dshost::BatchRequest& request) override {
    if (request.split() == Split::kPredict) {
      load_prompts(request);
    } else {
      samples_.load(request);
    }
  }

  void build(dshost::Builder& builder) override {
    network_.emplace(shape_, builder);
    const double length = samples_.mean_length();
    traits().weight_per_sample = length;
    traits().flops_per_weight = shape_.flops_per_token(length);
  }

  void step(const dshost::Step& step) override {
    if (step.split() == Split::kPredict) {
      predict(step);
      return;
    }
    const at::Tensor logits = network_->logits(step, step["inputs"]);
    const at::Tensor targets = step["targets"];
    const at::Tensor tokens = targets.ne(kIgnored).sum();
    step.loss(at::cross_entropy_loss(logits.flatten(0, 1), targets.flatten(), {},
                                     at::Reduction::Sum, kIgnored),
              tokens);
    if (!step.training()) step.metric("accuracy", logits.argmax(2).eq(targets).sum(), tokens);
    if (std::exchange(preview_due_, false)) preview(step, targets.device());
  }

 private:
  void read_prompt() {
    prompt_ = encode_prompt(host().option<std::string>("prompt"), format_, shape_.vocabulary);
  }

  void load_prompts(const dshost::BatchRequest& request) const {
    const auto count = host().option<int64_t>("new-tokens");
    auto* prompts = static_cast<int64_t*>(
        request.allocate("prompts", "I64", {request.size(), std::ssize(prompt_)}));
    auto* draws = static_cast<double*>(request.allocate("draws", "F64", {request.size(), count}));
    for (const int64_t key : request.keys()) {
      prompts = std::ranges::copy(prompt_, prompts).out;
      for (int64_t i = 0; i < count; ++i) *draws++ = draw(request.seed_of(key), i);
    }
  }

  [[nodiscard]] Sampling sampling() const {
    const bool writes_text = format_ != Format::kTokens;
    return {.temperature = host().option<double>("temperature"),
            .top_k = host().option<int64_t>("top-k"),
            .choices = writes_text ? std::min(shape_.vocabulary, kByteValues) : shape_.vocabulary};
  }

  // Each row of new tokens as text, after its prompt. That of a model of tokens is their ids.
  [[nodiscard]] std::vector<std::string> texts_of(const at::Tensor& prompts,
                                                  const at::Tensor& added) const {
    const at::Tensor rows = at::cat({prompts, added}, 1).cpu();
    const auto length = static_cast<size_t>(prompts.size(1));
    // encode_prompt has put a newline before a line, and in place of an empty prompt.
    const bool is_empty = length == 1 && host().option<std::string>("prompt").empty();
    std::vector<std::string> texts;
    for (const at::Tensor& row : rows.unbind()) {
      const std::span tokens(row.const_data_ptr<int64_t>(), row.numel());
      const size_t skipped = tokens[0] == '\n' && (format_ == Format::kLines || is_empty) ? 1 : 0;
      texts.push_back(format_ == Format::kTokens
                          ? c10::Join(",", tokens)
                          : decode(tokens.subspan(skipped, length - skipped), Format::kBytes) +
                                decode(tokens.subspan(length), format_));
    }
    return texts;
  }

  // The same draws every time, so that what changes is the model's doing.
  void preview(const dshost::Step& step, at::Device device) {
    std::vector<double> draws(preview_tokens_);
    for (int64_t i = 0; i < preview_tokens_; ++i) draws[i] = draw(run().seed, i);
    const at::Tensor prompt = at::tensor(prompt_, at::kLong).unsqueeze(0).to(device);
    const at::Tensor added =
        generate(*network_, step, prompt, at::tensor(draws, at::kDouble).unsqueeze(0).to(device),
                 sampling());
    media_.text("preview", texts_of(prompt, added).front());
  }

  void predict(const dshost::Step& step) {
    const at::Tensor added = generate(*network_, step, step["prompts"], step["draws"], sampling());
    const std::vector<std::string> texts = texts_of(step["prompts"], added);
    if (format_ == Format::kTokens) {
      step.output("tokens", at::cat({step["prompts"], added}, 1));
    } else {
      step.output("text", texts);
    }
    if (!media_.wanted(DSH_MEDIA_TEXT)) return;
    for (size_t i = 0; i < texts.size(); ++i) {
      const int64_t key = step.keys()[i];
      if (key < kMostSamplesLogged) media_.every_rank().text(c10::str("sample/", key), texts[i]);
    }
  }

  Format format_;
  Shape shape_;
  Samples samples_;
  std::vector<int64_t> prompt_;
  std::optional<Network> network_;
  dshost::Media media_{host()};
  int64_t preview_tokens_ = host().option<int64_t>("preview");
  bool preview_due_ = false;
};

}  // namespace

DSHOST_PLUGIN(Gpt, {
  "name": "gpt", "kind": "model",
  "help": "A GPT-2 language model over the bytes of a text, its lines, or token ids",
  "options": [
    {"name": "data", "type": "path",
     "help": "The file of text or token ids to train on; predict needs none"},
    {"name": "format", "type": "choice", "choices": ["bytes", "lines", "tokens"],
     "default": "bytes",
     "help": "What a sample is: a window of bytes, a line, or a window of little-endian token ids"},
    {"name": "token-bits", "type": "choice", "choices": ["auto", "16", "32", "64"],
     "default": "auto", "help": "Bits per token id in the file; auto detects it from the contents"},
    {"name": "binary", "type": "bool", "default": false, "alters-result": false,
     "help": "Accept a file with zero bytes in the formats bytes and lines, though it is not text"},
    {"name": "val-fraction", "type": "float", "default": 0.05, "min": 0, "max": 1,
     "help": "The fraction of the file, at its end, that is held out for validation and test"},
    {"name": "val-data", "type": "path",
     "help": "A separate file for validation and test, in place of --model.val-fraction"},
    {"name": "vocab", "type": "int", "min": 2, "max": 1048576,
     "help": "The vocabulary size; by default 256, or GPT-2's 50257 with --model.format tokens"},
    {"name": "layers", "type": "int", "default": 4, "min": 1, "max": 1024,
     "help": "The number of transformer blocks"},
    {"name": "width", "type": "int", "default": 128, "min": 1, "max": 65536,
     "help": "The hidden size, which is also that of the embeddings"},
    {"name": "heads", "type": "int", "default": 4, "min": 1, "max": 1024,
     "help": "The number of attention heads, which must divide --model.width"},
    {"name": "context", "type": "int", "default": 128, "min": 1, "max": 1048576,
     "help": "The context length in tokens"},
    {"name": "window", "type": "int", "min": 1, "max": 1048576,
     "help": "The most tokens in a sample; by default --model.context"},
    {"name": "dropout", "type": "float", "default": 0, "min": 0, "max": 0.99,
     "help": "The dropout probability of the embeddings, attention and residual branches"},
    {"name": "prompt", "type": "string", "default": "", "alters-result": false,
     "help": "The text that predict continues, or its token ids separated by commas"},
    {"name": "samples", "type": "int", "default": 1, "min": 1, "max": 16777216,
     "alters-result": false, "help": "How many continuations of the prompt predict generates"},
    {"name": "new-tokens", "type": "int", "default": 200, "min": 1, "max": 1048576,
     "alters-result": false, "help": "How many tokens predict generates in each continuation"},
    {"name": "preview", "type": "int", "default": 0, "min": 0, "max": 1048576,
     "alters-result": false,
     "help": "At each evaluation, generate and log this many tokens after the prompt; 0 is off"},
    {"name": "temperature", "type": "float", "default": 1, "min": 0, "alters-result": false,
     "help": "The sampling temperature; 0 always takes the likeliest token"},
    {"name": "top-k", "type": "int", "default": 0, "min": 0, "alters-result": false,
     "help": "Sample only from this many of the likeliest tokens; 0 samples from all"}
  ],
  "defaults": {"batch-size": 8, "max-steps": 600, "clip-norm": 1, "optim.lr": 0.003,
               "optim.beta2": 0.95, "optim.weight-decay": 0.1, "sched.name": "cosine",
               "sched.warmup": 50}
});

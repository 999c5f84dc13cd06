// A GPT-2 language model over the bytes of a text, its lines, or 16-bit tokens.
#include <algorithm>
#include <dshost/sdk/model.hpp>
#include <numeric>
#include <optional>

#include "corpus.hpp"
#include "generation.hpp"
#include "network.hpp"
#include "text.hpp"

namespace {

using dshost::Split;
using dshost::UsageError;
using namespace gpt;

constexpr int64_t kGpt2Vocabulary = 50257;
constexpr int64_t kIgnored = -100;  // the target that cross_entropy_loss leaves out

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
    throw UsageError(
        c10::str("--model.width ", shape.width, " is no multiple of --model.heads ", shape.heads));
  }
  if (format != Format::kTokens && shape.vocabulary <= '\n') {
    throw UsageError("--model.vocab is too small for text: it must reach the newline, byte 10");
  }
  return shape;
}

// Consecutive samples of a corpus.
struct Part {
  const Corpus* corpus = nullptr;
  int64_t first = 0;
  int64_t count = 0;

  [[nodiscard]] std::span<const int32_t> lengths() const {
    return corpus->lengths().subspan(first, count);
  }
};

class Gpt : public dshost::Model {
 public:
  explicit Gpt(dshost::Host host)
      : Model(host),
        format_(format_of(host)),
        shape_(shape_of(host, format_)),
        window_(host.option<std::optional<int64_t>>("window").value_or(shape_.context)) {
    if (window_ > shape_.context) {
      throw UsageError(
          c10::str("--model.window ", window_, " is more than --model.context ", shape_.context));
    }
  }

  int64_t open(Split split) override {
    if (split == Split::kPredict) {
      prompt_ = encode_prompt(host().option<std::string>("prompt"), format_, shape_.vocabulary);
      return host().option<int64_t>("samples");
    }
    return (part_of(split) = split == Split::kTrain ? training_part() : held_out_part()).count;
  }

  const int32_t* lengths(Split split) override {
    return split == Split::kPredict ? nullptr : part_of(split).lengths().data();
  }

  void load(const dshost::BatchRequest& request) override {
    if (request.split() == Split::kPredict) {
      load_prompts(request);
    } else {
      load_samples(request, part_of(request.split()));
    }
  }

  void build(dshost::Builder& builder) override {
    network_.emplace(shape_, builder);
    auto length = static_cast<double>(window_);
    if (train_.count > 0) {
      const auto lengths = train_.lengths();
      length =
          std::accumulate(lengths.begin(), lengths.end(), 0.0) / static_cast<double>(train_.count);
    }
    traits().weight_per_sample = length;
    traits().flops_per_weight = shape_.flops_per_token(length);
  }

  void step(const dshost::Step& step) override {
    if (step.split() == Split::kPredict) {
      predict(step);
      return;
    }
    const at::Tensor logits = network_->logits(network_->features(step, step["inputs"]));
    const at::Tensor targets = step["targets"];
    const at::Tensor tokens = targets.ne(kIgnored).sum();
    step.loss(at::cross_entropy_loss(logits.flatten(0, 1), targets.flatten(), {},
                                     at::Reduction::Sum, kIgnored),
              tokens);
    if (!step.training()) step.metric("accuracy", logits.argmax(2).eq(targets).sum(), tokens);
  }

 private:
  using Path = std::optional<std::string>;

  Part& part_of(Split split) { return split == Split::kTrain ? train_ : held_out_; }

  const Corpus& corpus() {
    if (corpus_) return *corpus_;
    const Path path = host().option<Path>("data");
    if (!path) throw UsageError("gpt needs a file to read: pass --model.data FILE");
    return corpus_.emplace(*path, format_, window_, shape_.vocabulary);
  }

  Part training_part() {
    const Corpus& all = corpus();
    const int64_t count =
        all.size() - (host().option<Path>("val-data") ? 0 : held_out_part().count);
    if (count < 1) {
      throw std::runtime_error(
          c10::str("cannot use ", all.path().string(), ": it is too short, with ", all.size(),
                   " sample(s), to both train and validate on; lower --model.window, or pass ",
                   "--model.val-fraction 0"));
    }
    return {.corpus = &all, .count = count};
  }

  Part held_out_part() {
    if (const Path path = host().option<Path>("val-data")) {
      if (!val_corpus_) val_corpus_.emplace(*path, format_, window_, shape_.vocabulary);
      return {.corpus = &*val_corpus_, .count = val_corpus_->size()};
    }
    const Corpus& all = corpus();
    const auto fraction = host().option<double>("val-fraction");
    const int64_t share = std::llround(fraction * static_cast<double>(all.size()));
    const int64_t count = fraction > 0 ? std::max<int64_t>(share, 1) : 0;
    return {.corpus = &all, .first = all.size() - count, .count = count};
  }

  // Padding comes last, where causal attention hides it from every real token: no mask is needed.
  static void load_samples(const dshost::BatchRequest& request, const Part& part) {
    int64_t longest = 0;
    for (const int64_t key : request.keys()) {
      longest = std::max<int64_t>(longest, part.lengths()[key]);
    }
    const std::vector<int64_t> shape{request.size(), longest};
    auto* inputs = static_cast<int64_t*>(request.allocate("inputs", "I64", shape));
    auto* targets = static_cast<int64_t*>(request.allocate("targets", "I64", shape));
    std::fill_n(inputs, request.size() * longest, 0);
    std::fill_n(targets, request.size() * longest, kIgnored);
    for (const int64_t key : request.keys()) {
      part.corpus->read(part.first + key, inputs, targets);
      inputs += longest;
      targets += longest;
    }
  }

  void load_prompts(const dshost::BatchRequest& request) const {
    const auto count = host().option<int64_t>("new-tokens");
    auto* prompts = static_cast<int64_t*>(
        request.allocate("prompts", "I64", {request.size(), std::ssize(prompt_)}));
    auto* draws = static_cast<double*>(request.allocate("draws", "F64", {request.size(), count}));
    for (const int64_t key : request.keys()) {
      prompts = std::ranges::copy(prompt_, prompts).out;
      for (int64_t i = 0; i < count; ++i) {
        // The top 53 bits, as a number in [0, 1).
        *draws++ = static_cast<double>(dsh_mix(request.seed_of(key), i) >> 11) * 0x1p-53;
      }
    }
  }

  void predict(const dshost::Step& step) {
    const bool writes_text = format_ != Format::kTokens;
    const Sampling sampling{
        .temperature = host().option<double>("temperature"),
        .top_k = host().option<int64_t>("top-k"),
        .choices = writes_text ? std::min(shape_.vocabulary, kByteValues) : shape_.vocabulary};
    const at::Tensor added = generate(*network_, step, step["prompts"], step["draws"], sampling);
    if (!writes_text) {
      step.output("tokens", at::cat({step["prompts"], added}, 1));
      return;
    }
    std::vector<std::string> texts;
    for (const at::Tensor& row : added.cpu().unbind()) {
      const std::span tokens(row.const_data_ptr<int64_t>(), row.numel());
      texts.push_back(host().option<std::string>("prompt") + decode(tokens, format_));
    }
    step.output("text", texts);
  }

  Format format_;
  Shape shape_;
  int64_t window_;
  std::optional<Corpus> corpus_;
  std::optional<Corpus> val_corpus_;
  Part train_;
  Part held_out_;
  std::vector<int64_t> prompt_;
  std::optional<Network> network_;
};

}  // namespace

DSHOST_PLUGIN(Gpt, {
  "name": "gpt", "kind": "model",
  "help": "A GPT-2 language model over the bytes of a text, its lines, or 16-bit tokens",
  "options": [
    {"name": "data", "type": "path", "help": "The file to learn; predict needs none"},
    {"name": "format", "type": "choice", "choices": ["bytes", "lines", "tokens"],
     "default": "bytes",
     "help": "Windows of bytes, a line a sample, or windows of little-endian 16-bit tokens"},
    {"name": "val-fraction", "type": "float", "default": 0.05, "min": 0, "max": 1,
     "help": "The share of the samples, at the file's end, kept for validation and test"},
    {"name": "val-data", "type": "path", "help": "A file for validation and test, in its place"},
    {"name": "vocab", "type": "int", "min": 2, "max": 1048576,
     "help": "By default 256, or GPT-2's 50257 for tokens"},
    {"name": "layers", "type": "int", "default": 4, "min": 1, "max": 1024, "help": "Blocks"},
    {"name": "width", "type": "int", "default": 128, "min": 1, "max": 65536,
     "help": "The size of an embedding"},
    {"name": "heads", "type": "int", "default": 4, "min": 1, "max": 1024,
     "help": "Attention heads; they must divide the width"},
    {"name": "context", "type": "int", "default": 128, "min": 1, "max": 1048576,
     "help": "Positions that the model has"},
    {"name": "window", "type": "int", "min": 1, "max": 1048576,
     "help": "The most tokens in a sample; by default the context"},
    {"name": "dropout", "type": "float", "default": 0, "min": 0, "max": 0.99,
     "help": "Of embeddings, attention and residual branches"},
    {"name": "prompt", "type": "string", "default": "", "alters-result": false,
     "help": "What predict continues: text, or token ids between commas"},
    {"name": "samples", "type": "int", "default": 1, "min": 1, "max": 16777216,
     "alters-result": false, "help": "How many continuations predict makes"},
    {"name": "new-tokens", "type": "int", "default": 200, "min": 1, "max": 1048576,
     "alters-result": false, "help": "The length of each"},
    {"name": "temperature", "type": "float", "default": 1, "min": 0, "alters-result": false,
     "help": "Divides the logits; 0 always takes the likeliest token"},
    {"name": "top-k", "type": "int", "default": 0, "min": 0, "alters-result": false,
     "help": "Draw only from this many of the likeliest tokens; 0 draws from all"}
  ],
  "defaults": {"batch-size": 8, "max-steps": 600, "clip-norm": 1, "optim.lr": 0.003,
               "optim.beta2": 0.95, "optim.weight-decay": 0.1, "sched.name": "cosine",
               "sched.warmup": 50}
});

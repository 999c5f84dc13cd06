// A bag-of-words text classifier. Its vocabulary and its labels are learnt from the training file,
// and are saved as the model's own state, so they go wherever its weights go.
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <dshost/sdk/data_files.hpp>
#include <dshost/sdk/model.hpp>
#include <fstream>
#include <map>
#include <sstream>

namespace {

using dshost::Split;

struct Example {
  std::string label;  // empty if the line has none
  std::string text;
  std::string place;
};

// Each line is a label, a tab and a text. A file for `predict` may leave out the label and the tab.
std::vector<Example> read_examples(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw dshost::UsageError("cannot read " + path);
  std::vector<Example> examples;
  int number = 0;
  for (std::string line; std::getline(file, line);) {
    if (++number == 1 && line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);  // a byte-order mark
    if (line.ends_with('\r')) line.pop_back();
    if (line.empty()) continue;
    const size_t tab = line.find('\t');
    examples.push_back({.label = tab == std::string::npos ? "" : line.substr(0, tab),
                        .text = line.substr(tab + 1),
                        .place = path + ", line " + std::to_string(number)});
  }
  return examples;
}

std::vector<std::string> words_of(std::string_view text) {
  std::vector<std::string> words(1);
  for (const unsigned char c : text) {
    if (c >= 0x80 || std::isalnum(c) != 0) {
      words.back() += static_cast<char>(c >= 0x80 ? c : std::tolower(c));
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  if (words.back().empty()) words.pop_back();
  return words;
}

// Names, numbered in the order in which they were first added.
class Numbering {
 public:
  void add(const std::string& name) {
    if (numbers_.emplace(name, size()).second) names_.push_back(name);
  }

  // -1 for a name that was never added.
  [[nodiscard]] int64_t find(const std::string& name) const {
    const auto found = numbers_.find(name);
    return found == numbers_.end() ? -1 : found->second;
  }

  [[nodiscard]] int64_t size() const { return std::ssize(names_); }
  [[nodiscard]] const std::string& at(int64_t number) const { return names_.at(number); }

  void save(const dshost::State& state, const char* key) const {
    std::string lines;
    for (const std::string& name : names_) lines += name + '\n';
    state.put_bytes(key, lines);
  }

  // False if nothing was saved.
  bool load(const dshost::State& state, const char* key) {
    const std::optional<std::string_view> saved = state.get_bytes(key);
    std::istringstream lines{std::string(saved.value_or(""))};
    for (std::string name; std::getline(lines, name);) add(name);
    return saved.has_value();
  }

 private:
  std::vector<std::string> names_;
  std::map<std::string, int64_t> numbers_;
};

class Classifier : public dshost::Model {
 public:
  explicit Classifier(dshost::Host host) : Model(host) {
    on(DSH_EVENT_SAVE, [this, host](const dsh_event& event) {
      words_.save({host, event}, "words");
      labels_.save({host, event}, "labels");
    });
  }

  int64_t open(Split split) override {
    know_words_and_labels();
    const char* option = split == Split::kTrain ? "data"
                         : split == Split::kVal ? "val-data"
                                                : "input";
    const auto path = host().option<std::optional<std::string>>(option);
    if (!path && split == Split::kVal) return 0;
    if (!path) throw dshost::UsageError(std::string("name a file with --model.") + option);
    dshost::add_data_file(host(), *path);
    return std::ssize(examples_[split] = read_examples(*path));
  }

  dshost::Batch batch(const dshost::BatchRequest& request, const at::Tensor& /*keys*/) override {
    std::vector<std::string_view> texts;
    std::vector<int64_t> labels;
    for (const int64_t key : request.keys()) {
      const Example& example = examples_.at(request.split()).at(key);
      texts.emplace_back(example.text);
      labels.push_back(labels_.find(example.label));
      if (labels.back() >= 0 || request.split() == Split::kPredict) continue;
      throw dshost::UsageError("the line must begin with one of the model's labels and a tab");
    }
    dshost::Batch tensors = batch_from_inputs(texts);
    tensors.emplace_back("label", at::tensor(labels));
    return tensors;
  }

  // A calling program's texts take the same way as the file's. Unknown words are left out.
  dshost::Batch batch_from_inputs(std::span<const std::string_view> texts) override {
    std::vector<int64_t> words;
    std::vector<int64_t> starts;
    for (const std::string_view text : texts) {
      starts.push_back(std::ssize(words));
      for (const std::string& word : words_of(text)) {
        if (const int64_t number = words_.find(word); number >= 0) words.push_back(number);
      }
    }
    return {{"words", at::tensor(words)}, {"starts", at::tensor(starts)}};
  }

  // dshost names a sample that fails by this.
  std::string sample_name(Split split, int64_t key) override {
    return examples_.at(split).at(key).place;
  }

  void build(dshost::Builder& builder) override {
    know_words_and_labels();
    const auto width = host().option<int64_t>("width");
    embedding_ = builder.add("embedding", torch::nn::EmbeddingBag(words_.size(), width));
    output_ = builder.add("output", torch::nn::Linear(width, labels_.size()));
  }

  void step(const dshost::Step& step) override {
    const at::Tensor logits = output_(embedding_(step["words"], step["starts"]));
    if (step.split() != Split::kPredict) {
      step.loss(at::cross_entropy_loss(logits, step["label"], {}, at::Reduction::Sum), step.size());
      step.metric("accuracy", logits.argmax(1).eq(step["label"]).sum(), step.size());
    }
    if (step.training()) return;

    const auto [confidence, guess] = logits.softmax(1).max(1);
    std::vector<std::string> names;
    for (const at::Tensor& each : guess.cpu().unbind()) {
      names.push_back(labels_.at(each.item<int64_t>()));
    }
    step.output("label", names);
    step.output("confidence", confidence);
  }

 private:
  // Those that came with the weights, or else those of the training file.
  void know_words_and_labels() {
    if (labels_.size() > 0) return;
    if (words_.load(saved_state(), "words") && labels_.load(saved_state(), "labels")) return;
    for (const Example& example : read_examples(host().option<std::string>("data"))) {
      if (!example.label.empty()) labels_.add(example.label);
      for (const std::string& word : words_of(example.text)) words_.add(word);
    }
  }

  Numbering words_;
  Numbering labels_;
  std::map<Split, std::vector<Example>> examples_;
  torch::nn::EmbeddingBag embedding_{nullptr};
  torch::nn::Linear output_{nullptr};
};

}  // namespace

DSHOST_PLUGIN(Classifier, {
  "name": "my_classifier", "kind": "model", "version": "0.1", "help": "Gives a text a label",
  "options": [
    {"name": "data", "type": "path", "help": "The training file: lines of a label, a tab and a text"},
    {"name": "val-data", "type": "path", "help": "The validation file"},
    {"name": "input", "type": "path", "alters-result": false, "transient": true,
     "help": "The file for test and predict"},
    {"name": "width", "type": "int", "default": 32, "min": 1, "help": "The size of a word's vector"}
  ],
  "defaults": {"batch-size": 4, "max-epochs": 20, "optim.lr": 0.02}
});

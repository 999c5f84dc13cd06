#include "samples.hpp"

#include <algorithm>
#include <cmath>
#include <dshost/sdk/data_files.hpp>
#include <numeric>

namespace gpt {

using dshost::Split;
using Path = std::optional<std::string>;

int64_t Samples::open(Split split) {
  if (split == Split::kTrain) {
    training_ = training_part();
  } else {
    held_out_ = held_out_part();
  }
  dshost::add_data_file(host_, part_of(split).corpus->path());
  return part_of(split).count;
}

std::span<const int32_t> Samples::lengths(Split split) const {
  const Part& part = part_of(split);
  return part.corpus->lengths().subspan(part.first, part.count);
}

double Samples::mean_length() const {
  if (training_.count == 0) return static_cast<double>(window_);
  const auto all = lengths(Split::kTrain);
  return std::accumulate(all.begin(), all.end(), 0.0) / static_cast<double>(all.size());
}

// Padding comes last, where causal attention hides it from every real token: no mask is needed.
void Samples::load(const dshost::BatchRequest& request) const {
  const Part& part = part_of(request.split());
  int64_t longest = 0;
  for (const int64_t key : request.keys()) {
    longest = std::max<int64_t>(longest, lengths(request.split())[key]);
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

const Samples::Part& Samples::part_of(Split split) const {
  return split == Split::kTrain ? training_ : held_out_;
}

Corpus Samples::read(const std::string& path) const {
  std::optional<int64_t> token_bits;
  if (const auto stated = host_.option<std::string>("token-bits"); stated != "auto") {
    token_bits = std::stoi(stated);
  }
  Corpus corpus(path, format_, token_bits, window_, vocabulary_);
  if (corpus.is_binary_read_as_text() && !host_.option<bool>("binary")) {
    throw dshost::UsageError(
        path +
        " has zero bytes, so it is not UTF-8 text. If it holds token ids, pass --model.format "
        "tokens; to train on its bytes as they are, pass --model.binary");
  }
  if (!corpus.doubt().empty()) host_.warn(path + " " + corpus.doubt());
  return corpus;
}

const Corpus& Samples::corpus() {
  if (corpus_) return *corpus_;
  const Path path = host_.option<Path>("data");
  if (!path) throw dshost::UsageError("gpt needs a file to read: pass --model.data FILE");
  return corpus_.emplace(read(*path));
}

Samples::Part Samples::training_part() {
  const Corpus& all = corpus();
  const int64_t count = all.size() - (host_.option<Path>("val-data") ? 0 : held_out_part().count);
  if (count < 1) {
    throw std::runtime_error("cannot use " + all.path().string() + ": it is too short, with " +
                             std::to_string(all.size()) +
                             " sample(s), to both train and validate on; lower --model.window, or "
                             "pass --model.val-fraction 0");
  }
  return {.corpus = &all, .count = count};
}

Samples::Part Samples::held_out_part() {
  if (const Path path = host_.option<Path>("val-data")) {
    if (!val_corpus_) val_corpus_.emplace(read(*path));
    return {.corpus = &*val_corpus_, .count = val_corpus_->size()};
  }
  const Corpus& all = corpus();
  const auto fraction = host_.option<double>("val-fraction");
  const int64_t share = std::llround(fraction * static_cast<double>(all.size()));
  const int64_t count = fraction > 0 ? std::max<int64_t>(share, 1) : 0;
  return {.corpus = &all, .first = all.size() - count, .count = count};
}

}  // namespace gpt

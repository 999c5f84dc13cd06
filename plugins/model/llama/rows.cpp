#include "rows.hpp"

#include <algorithm>
#include <array>
#include <dshost/sdk/data_files.hpp>
#include <numeric>

#include "packing.hpp"

namespace llama {
namespace {

using dshost::Split;
using std::to_string;

constexpr std::array kSplitNames{"train", "val", "test", "predict"};
constexpr int64_t kMostHeldOut = 1000;
constexpr size_t kTextPrompt = 16;

// The split's own file, or else the nearest one that there is.
std::string file_for(const Corpus& corpus, Split split) {
  if (split == Split::kPredict) return "predict";
  for (auto index = static_cast<size_t>(split); index > 0; --index) {
    if (corpus.has_split(kSplitNames[index])) return kSplitNames[index];
  }
  return "train";
}

// They are spread evenly, since files are often sorted by source.
bool is_held_out(int64_t index, int64_t count, double fraction) {
  const int64_t held =
      std::min(kMostHeldOut, static_cast<int64_t>(fraction * static_cast<double>(count)));
  return (index + 1) * held / count > index * held / count;
}

int64_t count_targets(Document document) {
  return document.empty() ? 0 : std::ranges::count_if(document.subspan(1), is_trained);
}

}  // namespace

Rows::Rows(const dshost::Host& host, const Corpus& corpus, Split split, RowOptions options)
    : options_(options), has_chats_(corpus.has_chats()), has_targets_(split != Split::kPredict) {
  const std::string file = file_for(corpus, split);
  if (!corpus.has_split(file)) return;
  const Ragged& documents = documents_.emplace(corpus.open_split(file));
  for (const auto& path : documents.files()) dshost::add_data_file(host, path);

  const double fraction = file == "train" && !corpus.has_split("val") ? options.val_fraction : 0;
  const bool takes_held_out = file == "train" && split != Split::kTrain;
  Losses losses;
  for (int64_t i = 0; i < documents.size(); ++i) {
    if (is_held_out(i, documents.size(), fraction) != takes_held_out) continue;
    const Document document = documents.at<int32_t>(i);
    if (!has_targets_) {
      if (document.empty()) throw dshost::UsageError("prompt " + to_string(i) + " is empty");
      add(document, 0);
    } else if (has_chats_) {
      add_chat(document, losses);
    } else {
      add_text(document);
    }
  }
  arrange();
  if (host.service<dsh_run>(DSH_RUN).rank != 0 || !has_targets_) return;
  report(host, kSplitNames[static_cast<size_t>(split)], losses);
  if (split == Split::kTest && file != "test") {
    host.warn("the data has no test split, so the validation documents are used");
  } else if (takes_held_out && fraction > 0 && size() == 0) {
    host.warn(
        "there are too few documents to hold any out for validation; give dshost-tokenize a --val "
        "file");
  }
}

// Its rest would teach answers to questions that the model cannot see.
void Rows::add_chat(Document chat, Losses& losses) {
  Document kept = chat.first(std::min<size_t>(chat.size(), options_.context + 1));
  while (!kept.empty() && !is_trained(kept.back())) kept = kept.first(kept.size() - 1);
  const int64_t trained = count_targets(kept);
  const int64_t lost = count_targets(chat) - trained;
  losses.trained_tokens += lost;
  if (trained == 0) {
    ++losses.dropped;
    return;
  }
  losses.cut += lost > 0 ? 1 : 0;
  add(kept, trained);
}

// Each piece begins with the last target of the one before. Reading no token keeps the start quick.
void Rows::add_text(Document text) {
  for (size_t start = 0; start + 1 < text.size(); start += options_.context) {
    const size_t length = std::min<size_t>(text.size() - start, options_.context + 1);
    add(text.subspan(start, length), static_cast<int64_t>(length) - 1);
  }
}

void Rows::add(Document piece, int64_t trained) {
  pieces_.push_back(piece);
  const int64_t inputs = inputs_in(piece);
  tokens_ += inputs;
  trained_tokens_ += trained;
  squared_lengths_ += static_cast<double>(inputs * inputs);
}

void Rows::arrange() {
  if (!options_.packs || !has_targets_) {
    row_ends_.resize(pieces_.size());
    std::iota(row_ends_.begin(), row_ends_.end(), 1);
    return;
  }
  std::vector<int32_t> lengths(pieces_.size());
  std::ranges::transform(pieces_, lengths.begin(), [&](Document each) { return inputs_in(each); });
  const std::vector<int64_t> rows = pack(lengths, options_.context);
  for (const int64_t row : rows) {
    if (row >= size()) row_ends_.resize(row + 1);
    most_in_a_row_ = std::max(most_in_a_row_, ++row_ends_[row]);
  }
  std::exclusive_scan(row_ends_.begin(), row_ends_.end(), row_ends_.begin(), int64_t{0});
  std::vector<Document> arranged(pieces_.size());
  for (size_t i = 0; i < rows.size(); ++i) arranged[row_ends_[rows[i]]++] = pieces_[i];
  pieces_ = std::move(arranged);
}

void Rows::report(const dshost::Host& host, const std::string& split, const Losses& losses) const {
  if (losses.cut + losses.dropped > 0) {
    host.warn(split + ": to fit --model.context " + to_string(options_.context) + ", " +
              to_string(losses.cut) + " chats are cut and " + to_string(losses.dropped) +
              " dropped, which leaves out " + to_string(losses.trained_tokens) + " trained tokens");
  }
  if (size() == 0) return;
  const int64_t padding = 1000 - 1000 * tokens_ / (size() * options_.context);
  const std::string share = to_string(padding / 10) + "." + to_string(padding % 10);
  host.info(split + ": " + to_string(tokens_) + " tokens in " + to_string(size()) + " rows" +
            (options_.packs ? " with " + share + "% padding" : "") + "; the loss covers " +
            to_string(trained_tokens_));
}

std::span<const Document> Rows::pieces_of(int64_t row) const {
  return {pieces_.data() + (row == 0 ? 0 : row_ends_[row - 1]), pieces_.data() + row_ends_[row]};
}

int32_t Rows::inputs_in(Document piece) const {
  return static_cast<int32_t>(piece.size()) - (has_targets_ ? 1 : 0);
}

int64_t Rows::checked_id(int32_t token) const {
  if (id_of(token) < options_.vocabulary) return id_of(token);
  throw dshost::UsageError("the data has the token " + to_string(id_of(token)) +
                           ", but the model's vocab_size is " + to_string(options_.vocabulary));
}

void Rows::load(const dshost::BatchRequest& request) const {
  int64_t length = has_targets_ ? options_.context : 0;  // one shape, so that steps can be replayed
  for (const int64_t key : request.keys()) {
    int64_t filled = 0;
    for (const Document piece : pieces_of(key)) filled += inputs_in(piece);
    length = std::max(length, filled);
  }
  const auto allocate = [&](const char* name, int64_t columns) {
    return static_cast<int64_t*>(request.allocate(name, "I64", {request.size(), columns}));
  };
  int64_t* tokens = allocate("tokens", length);
  int64_t* targets = allocate("targets", length);
  int64_t* positions = allocate("positions", length);
  int64_t* lengths = allocate("lengths", most_in_a_row_);

  for (const int64_t key : request.keys()) {
    int64_t padding = length;
    for (const Document piece : pieces_of(key)) {
      const int32_t inputs = inputs_in(piece);
      for (int32_t i = 0; i < inputs; ++i) {
        *tokens++ = checked_id(piece[i]);
        *targets++ = has_targets_ && is_trained(piece[i + 1]) ? checked_id(piece[i + 1]) : kIgnored;
        *positions++ = i;
      }
      *lengths++ = inputs;
      padding -= inputs;
    }
    tokens = std::fill_n(tokens, padding, 0);
    targets = std::fill_n(targets, padding, kIgnored);
    for (int64_t i = 0; i < padding; ++i) *positions++ = i;
    lengths = std::fill_n(lengths, most_in_a_row_ - std::ssize(pieces_of(key)), 0);
  }
}

std::vector<int64_t> Rows::prompt(int64_t row) const {
  Document piece = pieces_of(row).front();
  if (has_targets_ && has_chats_) {
    piece = {piece.begin(), std::find_if(piece.begin() + 1, piece.end(), is_trained)};
  } else if (has_targets_) {
    piece = piece.first(std::min(piece.size(), kTextPrompt));
  }
  std::vector<int64_t> ids;
  for (const int32_t token : piece) ids.push_back(checked_id(token));
  return ids;
}

}  // namespace llama

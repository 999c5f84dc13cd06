#include "corpus.hpp"

#include <algorithm>
#include <dshost/sdk/host.hpp>

#include "json_file.hpp"

namespace llama {

namespace fs = std::filesystem;
using dshost::UsageError;

Ragged::Ragged(const fs::path& values, const fs::path& ends, size_t value_size)
    : values_(values),
      ends_file_(ends),
      ends_(reinterpret_cast<const int64_t*>(ends_file_.bytes().data()),
            ends_file_.bytes().size() / sizeof(int64_t)) {
  const size_t last = ends_.empty() ? 0 : ends_.back();
  if (ends_.size_bytes() != ends_file_.bytes().size() || !std::ranges::is_sorted(ends_) ||
      (!ends_.empty() && ends_.front() < 0) || last != values_.bytes().size() / value_size) {
    throw UsageError(values.string() + " does not match " + ends.string() +
                     ", so one of them is damaged; run dshost-tokenize again");
  }
}

Corpus::Corpus(fs::path folder) : folder_(std::move(folder)) {
  const fs::path file = folder_ / "dataset.json";
  if (!fs::exists(file)) {
    throw UsageError("--model.data: " + folder_.string() + " is not a folder of tokens; " +
                     "`dshost-tokenize FILE --tokenizer DIR -o DATA` makes one");
  }
  const json description = read_object(file);
  try {
    if (get<int64_t>(description, "format") != 1) {
      throw std::invalid_argument(
          "a newer dshost wrote it; run this release's dshost-tokenize again");
    }
    has_chats_ = get<std::string>(description, "kind") == "chat";
    vocabulary_ = get<int64_t>(description, "vocabulary");
    stop_tokens_ = get<std::vector<int64_t>>(description, "stop_tokens");
    for (const auto& [name, counts] : get<json::object_t>(description, "splits")) {
      splits_.push_back(name);
    }
  } catch (const std::invalid_argument& error) {
    throw UsageError(file.string() + ": " + error.what());
  }
  std::error_code absent;
  for (const auto& entry : fs::recursive_directory_iterator(tokenizer(), absent)) {
    if (!entry.is_regular_file()) continue;
    tokenizer_files_.try_emplace(entry.path().lexically_relative(tokenizer()), entry.path());
  }
}

bool Corpus::has_split(const std::string& name) const {
  return std::ranges::find(splits_, name) != splits_.end();
}

Ragged Corpus::open_split(const std::string& name) const {
  return {folder_ / (name + ".tokens"), folder_ / (name + ".ends"), sizeof(int32_t)};
}

std::string Corpus::decode(std::span<const int64_t> tokens) const {
  const Ragged pieces(folder_ / "pieces.bytes", folder_ / "pieces.ends", 1);
  std::string text;
  for (const int64_t token : tokens) {
    // A model may have more embeddings than its tokenizer has tokens.
    if (token >= pieces.size()) continue;
    const std::span<const char> piece = pieces.at<char>(token);
    text.append(piece.begin(), piece.end());
  }
  return text;
}

}  // namespace llama

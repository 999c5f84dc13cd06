// A data folder from dshost-tokenize; docs/reference/language-models.md gives its format.
#pragma once

#include <cstdint>
#include <dshost/sdk/mapped_file.hpp>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace llama {

// A token as it is stored: its id if it is trained on, and else that id's complement.
inline bool is_trained(int32_t token) { return token >= 0; }
inline int64_t id_of(int32_t token) { return token >= 0 ? token : ~token; }

using Document = std::span<const int32_t>;

// Things of one type end to end in a file, with their ends in another.
class Ragged {
 public:
  Ragged(const std::filesystem::path& values, const std::filesystem::path& ends, size_t value_size);

  [[nodiscard]] int64_t size() const { return std::ssize(ends_); }
  [[nodiscard]] std::vector<std::filesystem::path> files() const {
    return {values_.path(), ends_file_.path()};
  }

  template <class Value>
  [[nodiscard]] std::span<const Value> at(int64_t index) const {
    const auto* values = reinterpret_cast<const Value*>(values_.bytes().data());
    return {values + (index == 0 ? 0 : ends_[index - 1]), values + ends_[index]};
  }

 private:
  dshost::MappedFile values_;
  dshost::MappedFile ends_file_;
  std::span<const int64_t> ends_;
};

class Corpus {
 public:
  // Throws UsageError for a folder that is not one.
  explicit Corpus(std::filesystem::path folder);

  [[nodiscard]] std::filesystem::path tokenizer() const { return folder_ / "tokenizer"; }
  // By relative path, as they were at the start: the folder may be written anew during a run.
  [[nodiscard]] const std::map<std::filesystem::path, dshost::MappedFile>& tokenizer_files() const {
    return tokenizer_files_;
  }
  [[nodiscard]] bool has_chats() const { return has_chats_; }
  [[nodiscard]] int64_t vocabulary() const { return vocabulary_; }
  [[nodiscard]] const std::vector<int64_t>& stop_tokens() const { return stop_tokens_; }

  [[nodiscard]] bool has_split(const std::string& name) const;
  [[nodiscard]] Ragged open_split(const std::string& name) const;

  // Its bytes need not be valid UTF-8.
  [[nodiscard]] std::string decode(std::span<const int64_t> tokens) const;

 private:
  std::filesystem::path folder_;
  std::map<std::filesystem::path, dshost::MappedFile> tokenizer_files_;
  bool has_chats_ = false;
  int64_t vocabulary_ = 0;
  std::vector<int64_t> stop_tokens_;
  std::vector<std::string> splits_;
};

}  // namespace llama

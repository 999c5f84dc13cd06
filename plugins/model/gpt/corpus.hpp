// A memory-mapped file, cut into samples for next-token prediction. Needs no LibTorch.
#pragma once

#include <cstdint>
#include <dshost/sdk/mapped_file.hpp>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace gpt {

enum class Format : uint8_t { kBytes, kLines, kTokens };

inline constexpr int64_t kByteValues = 256;

// A sample is up to `window` targets, each with the token before it as its input. Every token of
// the file is a target exactly once, except the very first, which nothing precedes. A line has a
// newline on either side, and one longer than the window goes on in further samples.
class Corpus {
 public:
  // Throws, naming the file and the cause, if the file holds no sample or a token it should not.
  // Without `token_bits`, tokens are as wide as they appear to be.
  Corpus(const std::filesystem::path& path, Format format, std::optional<int64_t> token_bits,
         int64_t window, int64_t vocabulary);

  [[nodiscard]] const std::filesystem::path& path() const { return file_.path(); }
  [[nodiscard]] int64_t size() const { return std::ssize(lengths_); }
  [[nodiscard]] std::span<const int32_t> lengths() const { return lengths_; }
  [[nodiscard]] bool is_binary_read_as_text() const;
  // Why the file may not be read as the user meant it to be, or nothing.
  [[nodiscard]] const std::string& doubt() const { return doubt_; }

  // Writes as many inputs, and as many targets, as the sample is long.
  void read(int64_t sample, int64_t* inputs, int64_t* targets) const;

 private:
  // Where the targets of a sample of lines begin, and whether it holds either end of its line.
  struct LinePiece {
    int64_t start;
    bool opens;
    bool closes;
  };

  [[noreturn]] void refuse(const std::string& cause) const;
  [[nodiscard]] int64_t token_count() const;
  [[nodiscard]] int64_t token(int64_t index) const;
  void check_text();
  void choose_token_bytes(std::optional<int64_t> stated_bits);
  void check_vocabulary(int64_t begin, int64_t end) const;
  void cut_windows();
  void cut_lines();
  void add_line(int64_t begin, int64_t end);

  dshost::MappedFile file_;
  Format format_;
  int64_t token_bytes_ = 1;
  int64_t window_;
  int64_t vocabulary_;
  std::vector<int32_t> lengths_;
  std::vector<LinePiece> pieces_;
  std::string doubt_;
};

}  // namespace gpt

#include "corpus.hpp"

#include <algorithm>
#include <stdexcept>
#include <string_view>

namespace gpt {
namespace {

constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";

bool ends_line(char byte) { return byte == '\n' || byte == '\r'; }

}  // namespace

Corpus::Corpus(const std::filesystem::path& path, Format format, int64_t window, int64_t vocabulary)
    : file_(path), format_(format), window_(window), vocabulary_(vocabulary) {
  if (file_.text().empty()) refuse("it is empty");
  check_encoding();
  if (format == Format::kLines) {
    cut_lines();
  } else {
    cut_windows();
  }
}

void Corpus::read(int64_t sample, int64_t* inputs, int64_t* targets) const {
  const LinePiece piece =
      format_ == Format::kLines ? pieces_[sample] : LinePiece{.start = sample * window_ + 1};
  const int64_t length = lengths_[sample];
  int64_t previous = piece.opens ? '\n' : token(piece.start - 1);
  for (int64_t i = 0; i < length; ++i) {
    inputs[i] = previous;
    targets[i] = previous = piece.closes && i == length - 1 ? '\n' : token(piece.start + i);
  }
}

void Corpus::refuse(const std::string& cause) const {
  throw std::runtime_error("cannot use " + path().string() + ": " + cause);
}

int64_t Corpus::token_count() const {
  return std::ssize(file_.bytes()) / (format_ == Format::kTokens ? 2 : 1);
}

int64_t Corpus::token(int64_t index) const {
  const auto byte = [&](int64_t offset) { return std::to_integer<int64_t>(file_.bytes()[offset]); };
  return format_ == Format::kTokens ? byte(2 * index) | byte(2 * index + 1) << 8 : byte(index);
}

// Each of these would otherwise train without complaint, on nonsense.
void Corpus::check_encoding() const {
  const std::string_view text = file_.text();
  if (text.starts_with("\x93NUMPY")) {
    refuse("it is a .npy file; write bare tokens with array.astype('<u2').tofile(path)");
  }
  if (format_ == Format::kTokens) {
    if (text.size() % 2 == 0) return;
    refuse("its size is odd (" + std::to_string(text.size()) +
           " bytes), so it is cut short or does not hold 16-bit tokens");
  }
  if (text.starts_with("\x1F\x8B\x08")) refuse("it is compressed; unpack it with gunzip");
  if (format_ == Format::kLines && (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))) {
    refuse("it is UTF-16; convert it with iconv -f UTF-16 -t UTF-8");
  }
}

void Corpus::check_vocabulary(int64_t begin, int64_t end) const {
  const int64_t width = format_ == Format::kTokens ? 2 : 1;
  if (vocabulary_ >= int64_t{1} << (8 * width)) return;
  for (int64_t i = begin; i < end; ++i) {
    if (token(i) < vocabulary_) continue;
    refuse("the token " + std::to_string(token(i)) + " at byte " + std::to_string(i * width) +
           " is outside the vocabulary of " + std::to_string(vocabulary_) +
           "; check --model.vocab and --model.format");
  }
}

void Corpus::cut_windows() {
  const int64_t targets = token_count() - 1;
  if (targets < 1) refuse("it is too short: one token leaves nothing to predict");
  check_vocabulary(0, token_count());
  lengths_.assign((targets + window_ - 1) / window_, static_cast<int32_t>(window_));
  lengths_.back() = static_cast<int32_t>(targets - (size() - 1) * window_);
}

// CR and LF each end a line: the empty one between the two of a CRLF goes with the other blanks.
void Corpus::cut_lines() {
  const std::string_view text = file_.text();
  size_t begin = text.starts_with(kUtf8Mark) ? kUtf8Mark.size() : 0;
  while (begin < text.size()) {
    const std::string_view rest = text.substr(begin);
    const std::string_view line(rest.begin(), std::ranges::find_if(rest, ends_line));
    if (line.find_first_not_of(" \t") != std::string_view::npos) {
      add_line(static_cast<int64_t>(begin), static_cast<int64_t>(begin + line.size()));
    }
    begin += line.size() + 1;
  }
  if (lengths_.empty()) refuse("it has only blank lines");
}

void Corpus::add_line(int64_t begin, int64_t end) {
  check_vocabulary(begin, end);
  for (int64_t start = begin; start <= end; start += window_) {
    const int64_t left = end + 1 - start;  // with the closing newline
    pieces_.push_back({.start = start, .opens = start == begin, .closes = left <= window_});
    lengths_.push_back(static_cast<int32_t>(std::min(left, window_)));
  }
}

}  // namespace gpt

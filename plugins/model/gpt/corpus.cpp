#include "corpus.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string_view>

#include "contents.hpp"

namespace gpt {
namespace {

constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";
constexpr size_t kBytesGlancedAt = 4096;

template <class Word>
int64_t word_at(const std::byte* start) {
  Word word;
  std::memcpy(&word, start, sizeof word);
  return word;
}

bool ends_line(char byte) { return byte == '\n' || byte == '\r'; }

}  // namespace

Corpus::Corpus(const std::filesystem::path& path, Format format, std::optional<int64_t> token_bits,
               int64_t window, int64_t vocabulary)
    : file_(path), format_(format), window_(window), vocabulary_(vocabulary) {
  if (file_.text().empty()) refuse("it is empty");
  if (file_.text().starts_with("\x93NUMPY")) {
    refuse("it is a .npy file; write bare tokens with array.tofile(path)");
  }
  if (file_.text().starts_with("\x1F\x8B\x08") && !token_bits) {
    refuse("it is compressed; unpack it with gunzip");
  }
  if (format == Format::kTokens) {
    choose_token_bytes(token_bits);
  } else {
    check_text();
  }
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

int64_t Corpus::token_count() const { return std::ssize(file_.bytes()) / token_bytes_; }

int64_t Corpus::token(int64_t index) const {
  const std::byte* start = &file_.bytes()[index * token_bytes_];
  if (token_bytes_ == 1) return word_at<uint8_t>(start);
  if (token_bytes_ == 2) return word_at<uint16_t>(start);
  return token_bytes_ == 4 ? word_at<int32_t>(start) : word_at<int64_t>(start);
}

void Corpus::check_text() {
  const std::string_view text = file_.text();
  if (format_ == Format::kLines && (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))) {
    refuse("it is UTF-16; convert it with iconv -f UTF-16 -t UTF-8");
  }
}

bool Corpus::is_binary_read_as_text() const {
  return format_ != Format::kTokens &&
         file_.text().substr(0, kBytesGlancedAt).find('\0') != std::string_view::npos;
}

// The file has no header, and a wrong reading would train without complaint, on nonsense.
void Corpus::choose_token_bytes(std::optional<int64_t> stated_bits) {
  const std::string_view bytes = file_.text();
  const int64_t apparent_bits = apparent_token_bits(bytes);
  const int64_t bits = stated_bits.value_or(apparent_bits);
  if (!stated_bits && holds_whole_floats(bytes)) {
    refuse("it holds floating-point numbers; write array.astype('int32').tofile(path)");
  }
  if (!stated_bits && holds_text(bytes)) {
    refuse("it holds text, not token ids; pass --model.format bytes or lines");
  }
  token_bytes_ = bits / 8;
  if (std::ssize(bytes) % token_bytes_ != 0) {
    refuse("its size is odd (" + std::to_string(bytes.size()) +
           " bytes), so it is cut short or does not hold " + std::to_string(bits) + "-bit tokens");
  }
  if (apparent_bits > stated_bits.value_or(16)) {
    doubt_ = "appears to hold " + std::to_string(apparent_bits) + "-bit tokens, and is read as " +
             std::to_string(bits) + "-bit ones; if that is wrong, pass --model.token-bits";
  }
}

void Corpus::check_vocabulary(int64_t begin, int64_t end) const {
  if (token_bytes_ <= 2 && vocabulary_ >= int64_t{1} << (8 * token_bytes_)) return;
  for (int64_t i = begin; i < end; ++i) {
    if (const int64_t id = token(i); id >= 0 && id < vocabulary_) continue;
    const std::string width =
        " and --model.token-bits (read as " + std::to_string(8 * token_bytes_) + ")";
    refuse("the token " + std::to_string(token(i)) + " at byte " +
           std::to_string(i * token_bytes_) + " is outside the vocabulary of " +
           std::to_string(vocabulary_) + "; check --model.vocab" +
           (format_ == Format::kTokens ? width : " and --model.format"));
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

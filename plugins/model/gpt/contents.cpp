#include "contents.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ranges>

namespace gpt {
namespace {

constexpr int32_t kLargestVocabulary = 1 << 20;
constexpr int32_t kShortValues = 1 << 16;
// Fewer than these could look like anything by chance.
constexpr size_t kLeastWords = 16;
constexpr size_t kLeastText = 256;

template <class Word>
auto words_of(std::string_view bytes) {
  return std::views::iota(size_t{0}, bytes.size() / sizeof(Word)) |
         std::views::transform([bytes](size_t index) {
           Word word;
           std::memcpy(&word, &bytes[index * sizeof word], sizeof word);
           return word;
         });
}

// Negative ones pass, such as a label of -100, so that they are refused as what they are.
template <class Word>
bool holds_ids(std::string_view bytes) {
  const auto words = words_of<Word>(bytes);
  const auto is_id = [](Word word) {
    return word >= -kShortValues && word < kLargestVocabulary && std::trunc(word) == word;
  };
  return words.size() >= kLeastWords && std::ranges::all_of(words, is_id) &&
         std::ranges::any_of(words, [](Word word) { return word > 0; });
}

// Two 16-bit tokens of a tiny vocabulary, as of DNA, also make a word that is small enough.
bool holds_pairs_of_tiny_ids(std::string_view bytes) {
  const auto is_tiny = [](uint16_t id) { return id < kLargestVocabulary / kShortValues; };
  return std::ranges::all_of(words_of<uint16_t>(bytes), is_tiny) &&
         std::ranges::any_of(words_of<int32_t>(bytes), [](int32_t x) { return x >= kShortValues; });
}

}  // namespace

int64_t apparent_token_bits(std::string_view bytes) {
  if (holds_ids<int64_t>(bytes)) return 64;
  return holds_ids<int32_t>(bytes) && !holds_pairs_of_tiny_ids(bytes) ? 32 : 16;
}

bool holds_whole_floats(std::string_view bytes) {
  return holds_ids<float>(bytes) || holds_ids<double>(bytes);
}

bool holds_text(std::string_view bytes) {
  return bytes.size() >= kLeastText && std::ranges::all_of(bytes, [](unsigned char byte) {
           return byte >= ' ' || (byte >= '\t' && byte <= '\r');
         });
}

}  // namespace gpt

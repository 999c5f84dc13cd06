#include "text.hpp"

#include <algorithm>
#include <charconv>
#include <dshost/sdk/host.hpp>
#include <sstream>

namespace gpt {
namespace {

std::vector<int64_t> parse_ids(std::string text) {
  std::ranges::replace(text, ',', ' ');
  std::istringstream words(text);
  std::vector<int64_t> ids;
  for (std::string word; words >> word;) {
    const char* end = word.data() + word.size();
    const auto parsed = std::from_chars(word.data(), end, ids.emplace_back());
    if (parsed.ec == std::errc() && parsed.ptr == end) continue;
    throw dshost::UsageError("--model.prompt has '" + word +
                             "', but a model of tokens takes their ids, such as 464,3290");
  }
  return ids;
}

}  // namespace

std::vector<int64_t> encode_prompt(std::string_view prompt, Format format, int64_t vocabulary) {
  std::vector<int64_t> tokens;
  if (format == Format::kTokens) {
    tokens = parse_ids(std::string(prompt));
    if (tokens.empty()) tokens.push_back(vocabulary - 1);  // GPT-2's end-of-text token
  } else {
    if (format == Format::kLines || prompt.empty()) tokens.push_back('\n');
    for (const char byte : prompt) tokens.push_back(static_cast<unsigned char>(byte));
  }
  for (const int64_t token : tokens) {
    if (token >= 0 && token < vocabulary) continue;
    throw dshost::UsageError("--model.prompt has the token " + std::to_string(token) +
                             ", which is outside the vocabulary of " + std::to_string(vocabulary));
  }
  return tokens;
}

std::string decode(std::span<const int64_t> tokens, Format format) {
  std::string text;
  for (const int64_t token : tokens) {
    if (format == Format::kLines && token == '\n') break;
    if (token == 0) {
      text += "\xEF\xBF\xBD";  // U+FFFD: a zero would end the text as it crosses the C ABI
    } else {
      text += static_cast<char>(token);
    }
  }
  return text;
}

}  // namespace gpt

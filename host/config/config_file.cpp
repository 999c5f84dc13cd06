#include "host/config/config_file.hpp"

#include <boost/locale/utf.hpp>
#include <fstream>

#include "host/base/error.hpp"
#include "host/config/readers.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kBlanks = " \t\n";

// A pipe, such as the shell's <(...), has no folder of its own.
fs::path folder_of(const fs::path& file) {
  std::error_code ignored;
  const bool is_stream = fs::is_fifo(file, ignored) || file == "/dev/stdin";
  return is_stream ? fs::path() : fs::absolute(file).parent_path();
}

// Without a byte-order mark, and with LF for CRLF and CR.
std::string normalised(std::string_view text) {
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) != "\r\n") result += text[i] == '\r' ? '\n' : text[i];
  }
  return result;
}

void check_is_text(std::string_view text, LayerBuilder& builder) {
  namespace utf = boost::locale::utf;
  size_t number = 0;
  for (const std::string_view line : split_lines(text)) {
    builder.move_to(++number);
    for (const auto* next = line.begin(); next != line.end();) {
      const utf::code_point letter = utf::utf_traits<char>::decode(next, line.end());
      if (letter == 0 || letter == utf::illegal || letter == utf::incomplete) {
        builder.fail("this is not UTF-8 text; save it as UTF-8");
      }
    }
    if (number == 1 && line.starts_with("```")) {
      builder.fail("this is a code fence; remove it, and the one at the end");
    }
  }
  builder.move_to(1);
}

// A pipe has no extension to go by, so its first character does.
void read_by_format(std::string_view text, const fs::path& file, LayerBuilder& builder) {
  const std::string extension = lower(file.extension().string());
  const char first = text[text.find_first_not_of(kBlanks)];
  const bool looks_like_json = first == '{' || first == '/';
  if (extension == ".csv" || extension == ".tsv") {
    read_csv(text, builder);
  } else if (extension == ".json" ||
             (looks_like_json && extension != ".yaml" && extension != ".yml")) {
    read_json(text, builder);
  } else {
    read_yaml(text, builder);
  }
}

}  // namespace

Layer parse_config(std::string_view text, const fs::path& file, Source source) {
  Layer layer{.source = source, .origin = file.string(), .folder = folder_of(file)};
  if (text.size() > kMaxConfigBytes) {
    throw UsageError(layer.origin + " is larger than 1 MiB, the limit for a config file");
  }
  const std::string clean = normalised(text);
  if (clean.find_first_not_of(kBlanks) == std::string::npos) {
    if (source == Source::kSite) return layer;
    // As a failed export or command leaves it. Going on would train with the defaults.
    throw UsageError(layer.origin + " is empty; give it settings, or leave out its --config");
  }
  LayerBuilder builder(layer);
  check_is_text(clean, builder);
  read_by_format(clean, file, builder);
  return layer;
}

Layer read_config(const fs::path& file, Source source) {
  std::ifstream input(file, std::ios::binary);
  std::string text(kMaxConfigBytes + 1, '\0');
  if (!input || input.read(text.data(), static_cast<std::streamsize>(text.size())).bad()) {
    throw UsageError("cannot read the config file " + quote(file.string()) + ": " + errno_text());
  }
  text.resize(static_cast<size_t>(input.gcount()));
  return parse_config(text, file, source);
}

}  // namespace dshost::host

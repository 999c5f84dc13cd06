#include "host/config/yaml_events.hpp"

#include <new>

namespace dshost::host {
namespace {

// libyaml says what it met, which is rarely what the writer did wrong.
std::string advice(std::string_view text, std::string_view line, const std::string& context) {
  if (line.find('\t') < line.find_first_not_of(" \t")) return "indent with spaces, not tabs";
  if (context.ends_with("quoted scalar")) {
    return "close the quote, and use single quotes around text with a backslash";
  }
  if (context.ends_with("an alias")) return "put quotes around text that begins with *";
  if (text.find("\u00a0") != std::string_view::npos) {
    return "the file has no-break spaces, which YAML does not count as spaces";
  }
  return "check the indentation and the space after each colon, and put quotes around text with "
         "special characters";
}

}  // namespace

YamlEvents::YamlEvents(std::string_view text, LayerBuilder& builder, size_t first_line)
    : text_(text), builder_(builder), first_line_(first_line) {
  if (yaml_parser_initialize(&parser_) == 0) throw std::bad_alloc();
  yaml_parser_set_input_string(&parser_, reinterpret_cast<const unsigned char*>(text.data()),
                               text.size());
}

YamlEvents::~YamlEvents() {
  yaml_event_delete(&event_);
  yaml_parser_delete(&parser_);
}

yaml_event_type_t YamlEvents::advance() {
  yaml_event_delete(&event_);
  if (yaml_parser_parse(&parser_, &event_) == 0) fail();
  builder_.move_to(line());
  return event_.type;
}

void YamlEvents::fail() const {
  if (parser_.problem == nullptr) throw std::bad_alloc();
  const std::string problem = parser_.problem;
  if (parser_.error == YAML_READER_ERROR) {
    const std::string_view before = text_.substr(0, parser_.problem_offset);
    builder_.move_to(first_line_ + std::ranges::count(before, '\n'));
    builder_.fail("not valid YAML: " + problem);
  }
  const std::string context = parser_.context == nullptr ? "" : std::string(" ") + parser_.context;
  // An open quote, or a key without its colon, is noticed only on a later line.
  const bool is_late = context.ends_with("quoted scalar") || context.ends_with("simple key");
  const auto lines = split_lines(text_);
  const size_t index =
      std::min((is_late ? parser_.context_mark : parser_.problem_mark).line, lines.size() - 1);
  builder_.move_to(first_line_ + index);
  builder_.fail("not valid YAML: " + problem + context + "; " +
                advice(text_, lines[index], context));
}

}  // namespace dshost::host

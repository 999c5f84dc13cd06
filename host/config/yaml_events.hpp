// libyaml's parser and its current event.
#pragma once

#include <yaml.h>

#include <string>
#include <string_view>

#include "host/config/layer_builder.hpp"

namespace dshost::host {

class YamlEvents {
 public:
  // It keeps `builder` at the current line, and reports errors of syntax through it.
  YamlEvents(std::string_view text, LayerBuilder& builder, size_t first_line);
  YamlEvents(const YamlEvents&) = delete;
  YamlEvents& operator=(const YamlEvents&) = delete;
  ~YamlEvents();

  yaml_event_type_t advance();
  const yaml_event_t& current() const { return event_; }
  size_t line() const { return first_line_ + event_.start_mark.line; }

 private:
  [[noreturn]] void fail() const;

  std::string_view text_;
  LayerBuilder& builder_;
  size_t first_line_;
  yaml_parser_t parser_{};
  yaml_event_t event_{};
};

}  // namespace dshost::host

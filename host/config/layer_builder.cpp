#include "host/config/layer_builder.hpp"

#include "host/base/error.hpp"
#include "host/config/config_file.hpp"

namespace dshost::host {
namespace {

constexpr size_t kLongestList = 1024;

}  // namespace

void LayerBuilder::open_section() {
  if (in_list_) refuse_key("must be a list of names or paths; options go beside it");
  if (sections_.size() == kDeepestNesting) refuse_key("is nested too deeply");
  sections_.push_back({.prefix = key_});
}

void LayerBuilder::close_section() { sections_.pop_back(); }

void LayerBuilder::key(const std::string& name) {
  if (name.empty()) fail("a setting has no name");
  key_ = scoped(sections_.back().prefix, name);
  if (key_.size() > kLongestKey) refuse_key("is too long to be a setting's name");
  if (++key_count_ > kMostKeys) fail("there are more than 4096 keys, the limit for a config file");
  claim(sections_.back().keys, name);
}

void LayerBuilder::row_key(const std::string& name) {
  key_ = name;
  if (wants_list()) {
    sections_.back().keys.erase(canonical(name));
    settings_.erase(canonical(name));
  }
  key(name);
}

void LayerBuilder::open_list() {
  claim_setting();
  if (in_list_) refuse_key("must be a list of names or paths");
  if (!wants_list()) {
    refuse_key(
        "cannot be a list; only plugin, no-plugin and plugin-dir can. Give one value, in "
        "quotes if it is text");
  }
  in_list_ = true;
}

void LayerBuilder::value(const std::string& text, Form form) {
  claim_setting();
  if (text.find('\0') != std::string::npos) refuse_key("holds a zero byte");
  value_bytes_ += text.size();
  if (value_bytes_ > kMaxConfigBytes) fail("the values expand to more than 1 MiB, the limit");
  if (Names* names = list()) {
    if (names->size() == kLongestList) refuse_key("has more than 1024 entries");
    if (form != Form::kNull) names->push_back(text);
  } else if (key_ == "model") {
    if (form != Form::kNull) layer_.model = text;
  } else {
    layer_.assignments.push_back({key_, text, form});
  }
}

void LayerBuilder::fail(const std::string& problem) const {
  throw UsageError(place() + ": " + problem);
}

std::string LayerBuilder::place() const { return layer_.origin + ":" + std::to_string(line_); }

void LayerBuilder::refuse_key(const std::string& problem) const {
  fail(quote(key_) + " " + problem);
}

void LayerBuilder::claim(Lines& claimed, const std::string& name) const {
  const auto [first, is_new] = claimed.emplace(canonical(name), line_);
  if (is_new) return;
  refuse_key("is given twice, first on line " + std::to_string(first->second) + "; keep one" +
             (key_ == "model" ? ", and write the model's options as model.OPTION" : ""));
}

// The same setting may be spelt flat and nested.
void LayerBuilder::claim_setting() {
  if (sections_.empty()) {
    fail(R"(the file must hold settings by name, as in `max-steps: 100` or {"max-steps": 100})");
  }
  if (in_list_) return;
  claim(settings_, key_);
  layer_.places.emplace(canonical(key_), place());
}

Names* LayerBuilder::list() const {
  const std::string name = canonical(key_);
  if (name == "plugin") return &layer_.plugins;
  if (name == "no-plugin") return &layer_.excluded;
  return name == "plugin-dir" ? &layer_.plugin_dirs : nullptr;
}

}  // namespace dshost::host

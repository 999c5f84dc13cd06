#include "host/config_file.hpp"

#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "host/error.hpp"
#include "host/json_error.hpp"
#include "host/manifest.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr size_t kMaxDepth = 8;
constexpr size_t kLongestKey = 200;
constexpr size_t kLongestList = 1024;

// Flattens the document as it is parsed. A tree would lose duplicate keys and numbers' spelling.
class Flattener final : public json::json_sax_t {
 public:
  explicit Flattener(Layer& layer) : layer_(layer) {}

  bool null() override { return add("", Form::kNull); }
  bool boolean(bool value) override { return add(value ? "true" : "false"); }
  bool number_integer(int64_t value) override { return add(std::to_string(value)); }
  bool number_unsigned(uint64_t value) override { return add(std::to_string(value)); }
  bool number_float(double /*value*/, const std::string& text) override { return add(text); }
  bool string(std::string& text) override { return add(text); }
  bool binary(json::binary_t& /*bytes*/) override { return false; }

  bool start_object(size_t /*size*/) override {
    if (in_list_) refuse("must be a list of names or paths");
    if (objects_.size() == kMaxDepth) refuse("is nested too deeply");
    objects_.push_back({.prefix = key_});
    return true;
  }

  bool key(std::string& name) override {
    key_ = scoped(objects_.back().prefix, name);
    if (key_.size() > kLongestKey) refuse("is too long to be a setting's name");
    if (!objects_.back().keys.insert(name).second) refuse("is given twice; keep one");
    return true;
  }

  bool end_object() override {
    objects_.pop_back();
    return true;
  }

  bool start_array(size_t /*size*/) override {
    claim_key();
    if (in_list_) refuse("must be a list of names or paths");
    if (list() == nullptr) refuse("cannot be a list; only plugin, no-plugin and plugin-dir can");
    in_list_ = true;
    return true;
  }

  bool end_array() override {
    in_list_ = false;
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const json::exception& error) override {
    throw UsageError(layer_.origin + " is not valid JSON" +
                     (key_.empty() ? "" : " near " + quote(key_)) + ": " +
                     describe_json_error(error));
  }

 private:
  struct Object {
    std::string prefix;
    std::set<std::string> keys;
  };

  [[noreturn]] void refuse(const std::string& problem) const {
    throw UsageError(layer_.origin + ": " + quote(key_) + " " + problem);
  }

  // The same setting may be spelt flat and nested, or with '_' and '-'.
  void claim_key() {
    if (objects_.empty()) {
      throw UsageError(layer_.origin + R"( must hold an object, such as {"max-steps": 100})");
    }
    if (!in_list_ && !claimed_.insert(canonical(key_)).second) refuse("is given twice; keep one");
  }

  Names* list() {
    const std::string name = canonical(key_);
    if (name == "plugin") return &layer_.plugins;
    if (name == "no-plugin") return &layer_.excluded;
    return name == "plugin-dir" ? &layer_.plugin_dirs : nullptr;
  }

  bool add(const std::string& text, Form form = Form::kText) {
    claim_key();
    if (text.find('\0') != std::string::npos) refuse("holds a zero byte");
    if (Names* names = list()) {
      if (names->size() == kLongestList) refuse("has more than 1024 entries");
      if (form != Form::kNull) names->push_back(text);
    } else if (key_ == "model") {
      if (form != Form::kNull) layer_.model = text;
    } else {
      layer_.assignments.push_back({key_, text, form});
    }
    return true;
  }

  Layer& layer_;
  std::vector<Object> objects_;
  std::set<std::string> claimed_;
  std::string key_;
  bool in_list_ = false;
};

// A pipe, such as the shell's <(...), has no folder of its own.
fs::path folder_of(const fs::path& file) {
  std::error_code ignored;
  const bool is_stream = fs::is_fifo(file, ignored) || file == "/dev/stdin";
  return is_stream ? fs::path() : fs::absolute(file).parent_path();
}

}  // namespace

Layer parse_config(std::string_view text, const fs::path& file) {
  Layer layer{.source = Source::kFile, .origin = file.string(), .folder = folder_of(file)};
  if (text.size() > kMaxConfigBytes) {
    throw UsageError(layer.origin + " is larger than 1 MiB, the limit for a config file");
  }
  // The parser would take a zero byte for the end.
  if (text.find('\0') != std::string_view::npos) {
    throw UsageError(layer.origin + " holds zero bytes, as UTF-16 does; save it as UTF-8 JSON");
  }
  Flattener flattener(layer);
  json::sax_parse(text, &flattener, json::input_format_t::json, /*strict=*/true,
                  /*ignore_comments=*/true);
  return layer;
}

Layer read_config(const fs::path& file) {
  std::ifstream input(file, std::ios::binary);
  std::string text(kMaxConfigBytes + 1, '\0');
  if (!input || input.read(text.data(), static_cast<std::streamsize>(text.size())).bad()) {
    throw UsageError("cannot read the config file " + quote(file.string()) + ": " + errno_text());
  }
  text.resize(static_cast<size_t>(input.gcount()));
  return parse_config(text, file);
}

}  // namespace dshost::host

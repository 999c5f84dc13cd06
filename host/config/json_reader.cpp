#include <nlohmann/json.hpp>
#include <sstream>

#include "host/base/error.hpp"
#include "host/config/readers.hpp"

namespace dshost::host {
namespace {

using nlohmann::json;

// A tree would lose duplicate keys and the spelling of numbers.
class JsonReader final : public json::json_sax_t {
 public:
  JsonReader(std::string_view text, LayerBuilder& builder)
      : text_(text), input_(std::string(text)), builder_(builder) {}

  void read() {
    json::sax_parse(input_, this, json::input_format_t::json, /*strict=*/true,
                    /*ignore_comments=*/true);
  }

  bool null() override { return add("", Form::kNull); }
  bool boolean(bool value) override { return add(value ? "true" : "false"); }
  bool number_integer(int64_t value) override { return add(std::to_string(value)); }
  bool number_unsigned(uint64_t value) override { return add(std::to_string(value)); }
  bool number_float(double /*value*/, const std::string& text) override { return add(text); }
  bool string(std::string& text) override { return add(text); }
  bool binary(json::binary_t& /*bytes*/) override { return false; }

  bool start_object(size_t /*size*/) override {
    builder_.open_section();
    return true;
  }

  bool key(std::string& name) override {
    advance_to(static_cast<size_t>(input_.tellg()));
    builder_.key(name);
    return true;
  }

  bool end_object() override {
    builder_.close_section();
    return true;
  }

  bool start_array(size_t /*size*/) override {
    builder_.open_list();
    return true;
  }

  bool end_array() override {
    builder_.close_list();
    return true;
  }

  bool parse_error(size_t position, const std::string& token,
                   const json::exception& error) override {
    advance_to(std::max<size_t>(position, 1) - 1);
    std::string cause = describe_json_error(error);
    if (const size_t dash = cause.find(" - "); dash != std::string::npos) cause.erase(0, dash + 3);
    const std::string& key = builder_.full_key();
    builder_.fail("not valid JSON" + (key.empty() ? "" : " near " + quote(key)) + ": " + cause +
                  advice(cause, token));
  }

 private:
  bool add(const std::string& text, Form form = Form::kText) {
    builder_.value(text, form);
    return true;
  }

  void advance_to(size_t position) {
    for (; position_ < std::min(position, text_.size()); ++position_) {
      if (text_[position_] == '\n') ++line_;
    }
    builder_.move_to(line_);
  }

  std::string advice(const std::string& cause, const std::string& token) const {
    if (cause.starts_with("unexpected number literal; expected string")) {
      return "; a number takes a decimal point, and no comma";
    }
    if (cause.starts_with("unexpected '}'; expected string") ||
        cause.starts_with("unexpected ']'; expected '['")) {
      return "; remove the comma before it";
    }
    if (!cause.starts_with("invalid literal") || position_ == text_.size()) return "";
    if (text_.substr(position_).starts_with("NaN") || text_.substr(position_).starts_with("Inf")) {
      return "; a number must be finite";
    }
    if (token.ends_with('#')) return "; a comment begins with //";
    return "; write text in double quotes, and true, false and null in small letters, or name the "
           "file .yaml";
  }

  std::string_view text_;
  std::istringstream input_;
  LayerBuilder& builder_;
  size_t position_ = 0;
  size_t line_ = 1;
};

}  // namespace

void read_json(std::string_view text, LayerBuilder& builder) { JsonReader(text, builder).read(); }

}  // namespace dshost::host

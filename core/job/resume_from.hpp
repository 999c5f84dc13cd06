// What --resume says.
#pragma once

#include <cstdint>
#include <dshost/sdk/run_layout.hpp>
#include <filesystem>
#include <string>

namespace dshost {

class ResumeFrom {
 public:
  enum class Kind : uint8_t { kAuto, kNever, kLast, kBest, kPath };

  explicit ResumeFrom(std::string text = "auto") : text_(std::move(text)), kind_(kind_of(text_)) {}

  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] bool is(Kind kind) const { return kind_ == kind; }
  [[nodiscard]] bool is_auto() const { return is(Kind::kAuto); }
  [[nodiscard]] bool is_never() const { return is(Kind::kNever); }
  [[nodiscard]] bool is_path() const { return is(Kind::kPath); }
  [[nodiscard]] bool names_a_checkpoint() const { return !is_auto() && !is_never(); }

  // Only if it `names_a_checkpoint`. A path may also be that of a whole run.
  [[nodiscard]] std::filesystem::path path_in(const std::filesystem::path& run_dir) const {
    return is_path() ? std::filesystem::path(text_) : run_dir / kCheckpointsFolder / text_;
  }

 private:
  static Kind kind_of(const std::string& text) {
    if (text == "auto") return Kind::kAuto;
    if (text == "never") return Kind::kNever;
    if (text == kLastLink) return Kind::kLast;
    return text == kBestLink ? Kind::kBest : Kind::kPath;
  }

  std::string text_;
  Kind kind_;
};

}  // namespace dshost

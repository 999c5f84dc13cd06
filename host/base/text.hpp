// Lists of names, and the wording of messages.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

namespace dshost::host {

using Names = std::vector<std::string>;

inline bool contains(const Names& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

inline void append(Names& names, const Names& more) {
  names.insert(names.end(), more.begin(), more.end());
}

// The full name of an option: "ckpt.every".
inline std::string scoped(const std::string& scope, const std::string& name) {
  return scope.empty() ? name : scope + "." + name;
}

// In single quotes, cut short if long, with control characters and invisible spaces escaped.
std::string quote(std::string_view text);

// As one word of a POSIX shell.
std::string shell_quote(std::string_view word);

std::string join(const Names& parts, std::string_view separator);

// "a, b or c".
std::string either(const Names& parts);

// The first few, and how many more there are.
std::string some_of(Names items, std::string_view separator = ", ");

// "a model", "an optimizer".
std::string with_article(std::string_view noun);

// "1 rank", "2 ranks".
std::string count_of(int count, std::string_view noun);

// Of ASCII letters.
std::string lower(std::string_view text);

// Without their ends.
std::vector<std::string_view> split_lines(std::string_view text);
Names split_words(const std::string& text);

// In decimal digits. Run directories record these, so it must not change.
std::string hash_text(std::string_view text);

// The spelling under which keys are compared: max_steps is max-steps.
std::string canonical(std::string_view key);

// The few candidates that `typed` is most likely a slip for.
Names nearest(std::string_view typed, const Names& candidates);

// "; did you mean a or b?" with `prefix` before each, or else `otherwise`.
std::string suggest(std::string_view typed, const Names& candidates, std::string_view otherwise,
                    std::string_view prefix = "");

}  // namespace dshost::host

// Makes text fit for formats that allow only UTF-8. It needs Boost's headers, so no other header of
// the SDK includes it. Needs no LibTorch.
#pragma once

#include <boost/locale/utf.hpp>
#include <string>
#include <string_view>

namespace dshost {

// With U+FFFD in place of whatever is not UTF-8. As in Python, a character that is cut short gives
// one, and so does each stray byte.
inline std::string valid_utf8(std::string_view text) {
  namespace utf = boost::locale::utf;
  const auto valid_length = [](std::string_view bytes) {
    auto next = bytes.begin();
    auto end = next;
    while (utf::is_valid_codepoint(utf::utf_traits<char>::decode(next, bytes.end()))) end = next;
    return static_cast<size_t>(end - bytes.begin());
  };
  const auto can_be_completed = [&](std::string_view start) {
    return valid_length(std::string(start) + "\x80\x80") > 0;
  };

  std::string valid;
  for (;;) {
    const size_t length = valid_length(text);
    valid += text.substr(0, length);
    text.remove_prefix(length);
    if (text.empty()) return valid;
    size_t broken = 1;
    while (broken < text.size() && can_be_completed(text.substr(0, broken + 1))) ++broken;
    valid += "\xEF\xBF\xBD";
    text.remove_prefix(broken);
  }
}

}  // namespace dshost

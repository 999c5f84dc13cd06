#pragma once

#include <exception>
#include <string>

namespace dshost::host {

// nlohmann_json's message without its "[json.exception...]" tag, and without the text that it last
// read, which may be long, binary or secret.
inline std::string describe_json_error(const std::exception& error) {
  std::string text = error.what();
  text.erase(0, text.find("] ") + 2);
  const size_t quotation = text.find("; last read");
  if (quotation == std::string::npos) return text.substr(0, 200);
  const size_t advice = text.rfind("'; expected");
  return text.substr(0, quotation) + (advice == std::string::npos ? "" : text.substr(advice + 1));
}

}  // namespace dshost::host

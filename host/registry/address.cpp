#include "host/registry/address.hpp"

#include <array>

#include "host/base/error.hpp"
#include "host/base/text.hpp"

namespace dshost::host {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

// rclone has hundreds of parameters and gains more, so the harmless ones are listed.
constexpr auto kPublicParameters = std::to_array<std::string_view>(
    {"account", "acl", "chunk_size", "endpoint", "host", "location", "location_constraint", "port",
     "profile", "provider", "region", "remote", "storage_class", "type", "upload_concurrency",
     "url", "user", "vendor"});

bool is_public(std::string_view name, std::string_view value) {
  return value == "true" || value == "false" || name.ends_with("_file") ||
         std::ranges::find(kPublicParameters, name) != kPublicParameters.end();
}

// Takes the text up to one of `stops` that is not in quotes.
std::string_view take_until(std::string_view& text, std::string_view stops) {
  size_t end = 0;
  for (char quote = 0; end < text.size(); ++end) {
    const char letter = text[end];
    if (quote == 0 && stops.find(letter) != kNowhere) break;
    if (letter == quote) {
      quote = 0;
    } else if (quote == 0 && (letter == '"' || letter == '\'')) {
      quote = letter;
    }
  }
  const std::string_view taken = text.substr(0, end);
  text.remove_prefix(end);
  return taken;
}

// Of `remote,name=value,...:path`. A crypt or alias remote holds another as a value.
bool has_private_parameter(std::string_view address, int depth = 0) {
  constexpr int kDeepest = 4;
  if (address.starts_with('"') || address.starts_with('\'')) address.remove_prefix(1);
  if (address.starts_with(':')) address.remove_prefix(1);
  take_until(address, ",:");
  while (address.starts_with(',')) {
    address.remove_prefix(1);
    const std::string_view name = take_until(address, "=,:");
    if (!address.starts_with('=')) continue;
    address.remove_prefix(1);
    const std::string_view value = take_until(address, ",:");
    if (!is_public(name, value)) return true;
    if (name == "remote" && (depth == kDeepest || has_private_parameter(value, depth + 1))) {
      return true;
    }
  }
  return false;
}

}  // namespace

bool is_remote(std::string_view address) {
  const size_t colon = address.find(':');
  if (colon == kNowhere) return false;
  const std::string_view head = address.substr(0, address.find('/'));
  return colon < head.size() || (head.find(',') < head.find('=') && head.find('=') != kNowhere);
}

void refuse_credentials(std::string_view address, const std::string& advice) {
  const size_t url = address.find("://");
  std::string found;
  if (url != kNowhere && address.find('@', url) != kNowhere) {
    found = "a user name or password";
  } else if (url != kNowhere && address.find('?', url) != kNowhere) {
    found = "a query, which may be a token,";
  } else if (has_private_parameter(address)) {
    found = "a parameter that may be a secret,";
  } else {
    return;
  }
  throw UsageError("the address holds " + found + " and settings are written to config.json and " +
                   "checkpoints; leave it out" + (advice.empty() ? "" : ". " + advice));
}

}  // namespace dshost::host

#include "server.hpp"

#include <curl/curl.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <dshost/sdk/host.hpp>
#include <limits>

#include "names.hpp"

namespace dshost::mlflow {
namespace {

using nlohmann::json;

constexpr long kConnectSeconds = 10;
constexpr long kSilentSeconds = 60;
constexpr size_t kLargestReply = size_t{256} << 20;
constexpr size_t kLongestMessage = 400;

std::optional<std::string> part_of(CURLU* url, CURLUPart part, unsigned flags = 0) {
  char* text = nullptr;
  if (curl_url_get(url, part, &text, flags) != CURLUE_OK) return std::nullopt;
  const std::unique_ptr<char, decltype(&curl_free)> owned(text, curl_free);
  return text;
}

size_t collect(char* data, size_t /*one*/, size_t length, void* target) {
  auto& reply = *static_cast<std::string*>(target);
  if (reply.size() + length > kLargestReply) return 0;
  reply.append(data, length);
  return length;
}

int should_stop(void* stop, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return static_cast<std::stop_token*>(stop)->stop_requested() ? 1 : 0;
}

}  // namespace

std::optional<std::string> environment(const char* name) {
  constexpr const char* kSpace = " \t\r\n";
  const char* value = std::getenv(name);
  std::string text = value != nullptr ? value : "";
  text.erase(text.find_last_not_of(kSpace) + 1).erase(0, text.find_first_not_of(kSpace));
  return text.empty() ? std::nullopt : std::optional(text);
}

Server::Server(const std::optional<std::string>& address)
    : curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) throw std::runtime_error("libcurl cannot start");
  const auto chosen = address ? address : environment("MLFLOW_TRACKING_URI");
  if (!chosen)
    throw UsageError("there is no server: pass --mlflow.uri, or set MLFLOW_TRACKING_URI");
  read_address(*chosen);
  if (token_ && token_->find_first_of("\r\n") != std::string::npos) {
    throw UsageError("MLFLOW_TRACKING_TOKEN has several lines; it must have one");
  }
}

void Server::read_address(const std::string& address) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url(curl_url(), curl_url_cleanup);
  const bool parses = curl_url_set(url.get(), CURLUPART_URL, address.c_str(), 0) == CURLUE_OK;
  const auto scheme = part_of(url.get(), CURLUPART_SCHEME);
  // A slash in a password would leave the rest of it in the path.
  if (!parses || (scheme != "http" && scheme != "https") ||
      address.find_first_of("?#") != std::string::npos ||
      part_of(url.get(), CURLUPART_PATH).value_or("").find('@') != std::string::npos) {
    throw UsageError(
        "the server's address must be as in http://HOST:PORT or https://HOST/PATH; to use a folder "
        "or a database, start `mlflow server` on it");
  }
  if (const auto user = part_of(url.get(), CURLUPART_USER, CURLU_URLDECODE)) {
    user_ = user;
    password_ = part_of(url.get(), CURLUPART_PASSWORD, CURLU_URLDECODE);
  }
  curl_url_set(url.get(), CURLUPART_USER, nullptr, 0);
  curl_url_set(url.get(), CURLUPART_PASSWORD, nullptr, 0);
  address_ = part_of(url.get(), CURLUPART_URL).value();
  address_.erase(address_.find_last_not_of('/') + 1);
}

json Server::get(const std::string& endpoint, const std::map<std::string, std::string>& query) {
  std::string parameters;
  for (const auto& [name, value] : query) {
    parameters += (parameters.empty() ? "?" : "&") + name + "=" + escape(value);
  }
  prepare("mlflow/" + endpoint + parameters);
  return perform("Content-Type:");
}

json Server::post(const std::string& endpoint, const json& body) {
  const std::string text = body.dump(-1, ' ', false, json::error_handler_t::replace);
  prepare("mlflow/" + endpoint);
  curl_easy_setopt(curl_.get(), CURLOPT_POSTFIELDS, text.c_str());
  return perform("Content-Type: application/json");
}

void Server::put_artifact(const std::string& path, const std::filesystem::path& file) {
  const std::unique_ptr<FILE, int (*)(FILE*)> source(std::fopen(file.c_str(), "rbe"), std::fclose);
  if (!source) {
    throw std::system_error(errno, std::generic_category(), "cannot read " + file.string());
  }
  std::string escaped;
  for (const auto& part : std::filesystem::path(path).relative_path())
    escaped += "/" + escape(part);
  prepare("mlflow-artifacts/artifacts" + escaped);
  curl_easy_setopt(curl_.get(), CURLOPT_UPLOAD, 1L);
  curl_easy_setopt(curl_.get(), CURLOPT_READDATA, source.get());
  curl_easy_setopt(curl_.get(), CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(file_size(file)));
  perform("Content-Type: application/octet-stream");
}

// Redirects are not followed, so credentials go only where the user has said.
void Server::prepare(const std::string& path) {
  CURL* curl = curl_.get();
  curl_easy_reset(curl);  // it keeps the connection
  curl_easy_setopt(curl, CURLOPT_URL, (address_ + "/api/2.0/" + path).c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "dshost");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, kSilentSeconds);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, should_stop);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &stop_);
  if (authority_) curl_easy_setopt(curl, CURLOPT_CAINFO, authority_->c_str());
  if (certificate_) curl_easy_setopt(curl, CURLOPT_SSLCERT, certificate_->c_str());
  // A password wins over a token, as in MLflow's own client.
  if (user_ && password_) {
    curl_easy_setopt(curl, CURLOPT_USERNAME, user_->c_str());
    curl_easy_setopt(curl, CURLOPT_PASSWORD, password_->c_str());
  } else if (token_) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token_->c_str());
  }
}

json Server::perform(const char* content_type) {
  CURL* curl = curl_.get();
  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(
      curl_slist_append(curl_slist_append(nullptr, content_type), "Expect:"), curl_slist_free_all);
  std::string text;
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, collect);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &text);
  if (const CURLcode code = curl_easy_perform(curl); code != CURLE_OK) {
    throw std::runtime_error(address_ + ": " + curl_easy_strerror(code));
  }
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  json reply = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (status / 100 != 2) throw Refusal(status, explain(status, reply));
  // An upload may get no answer but its status.
  if (!reply.is_object() && !text.empty()) {
    throw std::runtime_error(address_ + " does not answer as MLflow does");
  }
  return reply;
}

std::string Server::escape(const std::string& text) const {
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(curl_.get(), text.data(), static_cast<int>(text.size())), curl_free);
  if (!escaped) throw std::bad_alloc();
  return escaped.get();
}

std::string Server::explain(long status, const json& reply) const {
  std::string heading = address_ + " answers with status " + std::to_string(status);
  // What a gateway says of credentials may repeat them.
  if (status == 401 || status == 403) {
    return heading + "; check MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and " +
           "MLFLOW_TRACKING_PASSWORD, and that the server allows this host name";
  }
  if (!reply.contains("error_code") || !reply.value("message", json()).is_string()) return heading;
  const std::string message = reply["message"];
  for (const auto& secret : {token_, password_}) {
    if (secret && message.find(*secret) != std::string::npos) return heading;
  }
  return heading + ": " + std::string(cut_to(message, kLongestMessage));
}

json from_real(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "Infinity" : "-Infinity";
  return value;
}

double to_real(const json& value) {
  using Limits = std::numeric_limits<double>;
  if (value.is_number()) return value;
  if (value == "Infinity") return Limits::infinity();
  return value == "-Infinity" ? -Limits::infinity() : Limits::quiet_NaN();
}

int64_t to_integer(const json& value) {
  return value.is_string() ? std::stoll(value.get<std::string>()) : value.get<int64_t>();
}

}  // namespace dshost::mlflow

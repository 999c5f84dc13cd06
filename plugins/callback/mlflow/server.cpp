#include "server.hpp"

#include <curl/curl.h>

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <fstream>
#include <limits>
#include <sstream>
#include <utility>

#include "names.hpp"

namespace dshost::mlflow {
namespace {

using nlohmann::json;

constexpr long kConnectSeconds = 10;
constexpr long kSilentSeconds = 60;
constexpr size_t kLargestReply = size_t{256} << 20;
constexpr size_t kLongestMessage = 400;
constexpr long kTooManyRequests = 429;
constexpr long kUnavailable = 503;
// Beyond these, a busy server counts as an outage, so that the user hears of it.
constexpr int kMostRetries = 7;
constexpr std::chrono::seconds kLongestQuietWait{60};
// So that a mistaken header cannot end the sending for good.
constexpr std::chrono::seconds kLongestWait{3600};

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

Server::Server(Access access)
    : access_(std::move(access)), curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) throw std::runtime_error("libcurl cannot start");
}

// Parameters are in order of name, as a signature needs and an older libcurl does not see to.
json Server::get(const std::string& endpoint, const std::map<std::string, std::string>& query) {
  std::string parameters;
  for (const auto& [name, value] : query) {
    parameters += (parameters.empty() ? "?" : "&") + name + "=" + escape(value);
  }
  return perform({.path = "mlflow/" + endpoint + parameters});
}

json Server::post(const std::string& endpoint, const json& body) {
  return perform({"POST", "mlflow/" + endpoint, "application/json",
                  body.dump(-1, ' ', false, json::error_handler_t::replace)});
}

// From memory, since libcurl can sign no other body.
void Server::put_artifact(const std::string& path, const std::filesystem::path& file) {
  const std::ifstream source(file, std::ios::binary);
  if (!source) {
    throw std::system_error(errno, std::generic_category(), "cannot read " + file.string());
  }
  std::ostringstream bytes;
  bytes << source.rdbuf();
  std::string route = "mlflow-artifacts/artifacts";
  for (const auto& part : std::filesystem::path(path).relative_path()) route += "/" + escape(part);
  perform({"PUT", route, "application/octet-stream", std::move(bytes).str()});
}

json Server::perform(const Request& request) {
  if (access_.aws && !aws_keys_) renew_aws_keys();
  for (int retries = 0;; ++retries) {
    wait_for_turn();
    Reply reply = exchange(request);
    if (reply.status == 403 && access_.aws && renew_aws_keys()) reply = exchange(request);
    if (reply.status / 100 == 2) {
      json answer = json::parse(reply.text, nullptr, /*allow_exceptions=*/false);
      // An upload may get no answer but its status.
      if (answer.is_object() || reply.text.empty()) return answer;
      throw std::runtime_error(address() + " does not answer as MLflow does");
    }

    const bool names_a_time = reply.retry_after.count() > 0;
    if (reply.status != kTooManyRequests && (reply.status != kUnavailable || !names_a_time)) {
      throw explain(reply);
    }
    const auto pause = names_a_time ? reply.retry_after : std::chrono::seconds(1 << retries);
    next_turn_ = Clock::now() + std::min(pause, kLongestWait);
    // A request that gets 503 may have been carried out, and this one would make a second run.
    const bool may_repeat =
        reply.status == kTooManyRequests || request.path != "mlflow/runs/create";
    if (!may_repeat || retries == kMostRetries || pause > kLongestQuietWait) throw explain(reply);
  }
}

void Server::wait_for_turn() const {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_until(lock, stop_, next_turn_, [] { return false; });
  if (stop_.stop_requested()) throw std::runtime_error("the sending was stopped");
}

// Returns whether they have changed.
bool Server::renew_aws_keys() {
  const AwsKeys keys = access_.aws->find_keys(stop_);
  return std::exchange(aws_keys_, keys) != keys;
}

// Redirects are not followed, so credentials go only where the user has said.
Server::Reply Server::exchange(const Request& request) {
  CURL* curl = curl_.get();
  curl_easy_reset(curl);  // it keeps the connection
  curl_easy_setopt(curl, CURLOPT_URL, (address() + "/api/2.0/" + request.path).c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "dshost");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, kSilentSeconds);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, should_stop);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &stop_);
  set_credentials();
  set_tls_options();
  curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request.method);
  if (request.content_type != nullptr) {
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request.body.data());
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE,
                     static_cast<curl_off_t>(request.body.size()));
  }
  curl_slist* list = nullptr;
  for (const std::string& line : headers_of(request)) list = curl_slist_append(list, line.c_str());
  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(list,
                                                                            curl_slist_free_all);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());

  Reply reply;
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, collect);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &reply.text);
  if (const CURLcode code = curl_easy_perform(curl); code != CURLE_OK) {
    throw std::runtime_error(address() + ": " + curl_easy_strerror(code));
  }
  curl_off_t seconds = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
  reply.retry_after = std::chrono::seconds(seconds);
  return reply;
}

void Server::set_credentials() {
  CURL* curl = curl_.get();
  if (aws_keys_) {
    const std::string scope = "aws:amz:" + access_.aws->region() + ":execute-api";
    curl_easy_setopt(curl, CURLOPT_AWS_SIGV4, scope.c_str());
    curl_easy_setopt(curl, CURLOPT_USERNAME, aws_keys_->id.c_str());
    curl_easy_setopt(curl, CURLOPT_PASSWORD, aws_keys_->secret.c_str());
  } else if (access_.user && access_.password) {
    curl_easy_setopt(curl, CURLOPT_USERNAME, access_.user->c_str());
    curl_easy_setopt(curl, CURLOPT_PASSWORD, access_.password->c_str());
  } else if (access_.token) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, access_.token->c_str());
  } else {
    curl_easy_setopt(curl, CURLOPT_NETRC, long{CURL_NETRC_OPTIONAL});
  }
}

void Server::set_tls_options() {
  CURL* curl = curl_.get();
  if (!access_.verifies_server) {
    curl_easy_setopt(curl, CURLOPT_SSL_VERIFYPEER, 0L);
    curl_easy_setopt(curl, CURLOPT_SSL_VERIFYHOST, 0L);
  }
  if (const Text& authority = access_.authority) {
    const bool is_folder = std::filesystem::is_directory(*authority);
    curl_easy_setopt(curl, is_folder ? CURLOPT_CAPATH : CURLOPT_CAINFO, authority->c_str());
  }
  if (const Text& own = access_.client_certificate) {
    curl_easy_setopt(curl, CURLOPT_SSLCERT, own->c_str());
  }
}

std::vector<std::string> Server::headers_of(const Request& request) const {
  std::vector<std::string> headers;
  if (request.content_type != nullptr) {
    headers.push_back(std::string("Content-Type: ") + request.content_type);
  }
  if (!workspace_.empty()) headers.push_back("X-MLFLOW-WORKSPACE: " + workspace_);
  if (aws_keys_ && aws_keys_->session_token) {
    headers.push_back("X-Amz-Security-Token: " + *aws_keys_->session_token);
  }
  // This removes a header, and some releases of libcurl would sign it all the same.
  if (!aws_keys_) headers.emplace_back("Expect:");
  return headers;
}

std::string Server::escape(const std::string& text) const {
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(curl_.get(), text.data(), static_cast<int>(text.size())), curl_free);
  if (!escaped) throw std::bad_alloc();
  return escaped.get();
}

Refusal Server::explain(const Reply& reply) const {
  const json answer = json::parse(reply.text, nullptr, /*allow_exceptions=*/false);
  const auto field = [&](const char* name) -> std::string {
    return answer.contains(name) && answer[name].is_string() ? answer[name] : "";
  };
  const std::string code = field("error_code");
  const std::string message = field("message");
  std::string text = address() + " answers with status " + std::to_string(reply.status);
  // What a gateway says of credentials may repeat them.
  if (reply.status == 401 || reply.status == 403) {
    text += access_.aws ? "; check the AWS keys, their region and their rights, and that "
                          "libcurl is 7.88 or newer, since older ones may sign requests wrongly"
                        : "; check MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and "
                          "MLFLOW_TRACKING_PASSWORD, and that the server allows this host name";
    if (access_.names_python_plugin) text += "; MLFLOW_TRACKING_AUTH works only in Python";
  } else if (!code.empty() && !message.empty() && !may_hold_credentials(message)) {
    text += ": " + std::string(cut_to(message, kLongestMessage));
  }
  if (reply.retry_after.count() > 0) {
    text += "; it asks for a pause of " + std::to_string(reply.retry_after.count()) + " seconds";
  }
  return {reply.status, code, text};
}

bool Server::may_hold_credentials(const std::string& message) const {
  std::vector<Text> signs{"Basic ", access_.token, access_.password};
  if (aws_keys_) signs.insert(signs.end(), {"Signature=", aws_keys_->session_token});
  return std::ranges::any_of(
      signs, [&](const Text& sign) { return sign && message.find(*sign) != std::string::npos; });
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

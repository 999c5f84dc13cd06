#include "access.hpp"

#include <curl/curl.h>

#include <boost/algorithm/string/replace.hpp>
#include <dshost/sdk/host.hpp>
#include <memory>

namespace dshost::mlflow {
namespace {

Text part_of(CURLU* url, CURLUPart part, unsigned flags = 0) {
  char* text = nullptr;
  if (curl_url_get(url, part, &text, flags) != CURLUE_OK) return std::nullopt;
  const std::unique_ptr<char, decltype(&curl_free)> owned(text, curl_free);
  return text;
}

void read_address(const std::string& address, Access& access) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url(curl_url(), curl_url_cleanup);
  const bool parses = curl_url_set(url.get(), CURLUPART_URL, address.c_str(), 0) == CURLUE_OK;
  const auto scheme = part_of(url.get(), CURLUPART_SCHEME);
  // A slash in a password would leave the rest of it in the path.
  if (!parses || (scheme != "http" && scheme != "https") ||
      address.find_first_of("?#") != std::string::npos ||
      part_of(url.get(), CURLUPART_PATH).value_or("").find('@') != std::string::npos) {
    throw UsageError(
        "the MLflow server's address must look like http://HOST:PORT or https://HOST/PATH; to use "
        "a folder or a database, start `mlflow server` on it");
  }
  if (const auto user = part_of(url.get(), CURLUPART_USER, CURLU_URLDECODE)) {
    access.user = user;
    access.password = part_of(url.get(), CURLUPART_PASSWORD, CURLU_URLDECODE);
  }
  curl_url_set(url.get(), CURLUPART_USER, nullptr, 0);
  curl_url_set(url.get(), CURLUPART_PASSWORD, nullptr, 0);
  access.address = part_of(url.get(), CURLUPART_URL).value();
  access.address.erase(access.address.find_last_not_of('/') + 1);
}

void complete_login_from_file(Access& access) {
  const IniSection file(in_home(".mlflow/credentials"), "mlflow");
  const auto read = [&](const char* key) {
    Text value = file.find(key);
    if (value) boost::replace_all(*value, "%%", "%");  // as MLflow reads it
    return value;
  };
  if (!access.user) access.user = read("mlflow_tracking_username");
  if (!access.password) access.password = read("mlflow_tracking_password");
}

void read_tls_settings(Access& access) {
  access.client_certificate = environment("MLFLOW_TRACKING_CLIENT_CERT_PATH");
  access.authority = environment("MLFLOW_TRACKING_SERVER_CERT_PATH");
  access.verifies_server = access.authority || !flag_in_environment("MLFLOW_TRACKING_INSECURE_TLS");
  for (const char* name : {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}) {
    if (access.verifies_server && !access.authority) access.authority = environment(name);
  }
}

}  // namespace

Access find_access(const Text& address) {
  const Text chosen = address ? address : environment("MLFLOW_TRACKING_URI");
  if (!chosen) {
    throw UsageError("no MLflow server was given: pass --mlflow.uri, or set MLFLOW_TRACKING_URI");
  }
  Access access{.user = environment("MLFLOW_TRACKING_USERNAME"),
                .password = environment("MLFLOW_TRACKING_PASSWORD"),
                .token = line_in_environment("MLFLOW_TRACKING_TOKEN"),
                .names_python_plugin = environment("MLFLOW_TRACKING_AUTH").has_value()};
  read_address(*chosen, access);
  read_tls_settings(access);
  if (flag_in_environment("MLFLOW_TRACKING_AWS_SIGV4")) access.aws.emplace();
  // The file names no server. If this one has credentials of its own, the file's are another's.
  if (!access.aws && !access.token && !(access.user && access.password)) {
    complete_login_from_file(access);
  }
  return access;
}

}  // namespace dshost::mlflow

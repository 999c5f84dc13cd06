// An MLflow tracking server's REST API.
#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <stop_token>
#include <string>
#include <vector>

#include "access.hpp"

namespace dshost::mlflow {

// The server has answered, with an error. Any other failure is a std::runtime_error.
class Refusal : public std::runtime_error {
 public:
  Refusal(long status, std::string code, const std::string& message)
      : std::runtime_error(message), status(status), code(std::move(code)) {}

  long status;
  std::string code;  // MLflow's, if the answer is its own
};

// No message holds a credential. Use it on one thread at a time.
class Server {
 public:
  // It does not connect yet.
  explicit Server(Access access);

  [[nodiscard]] const std::string& address() const { return access_.address; }
  void use_workspace(std::string name) { workspace_ = std::move(name); }
  void give_up_on(std::stop_token stop) { stop_ = std::move(stop); }

  // An endpoint is as in "runs/create".
  nlohmann::json get(const std::string& endpoint, const std::map<std::string, std::string>& query);
  nlohmann::json post(const std::string& endpoint, const nlohmann::json& body);
  void put_artifact(const std::string& path, const std::filesystem::path& file);

 private:
  using Clock = std::chrono::steady_clock;

  struct Request {
    const char* method = "GET";
    std::string path;
    const char* content_type = nullptr;
    std::string body;
  };

  struct Reply {
    long status = 0;
    std::string text;
    std::chrono::seconds retry_after{};
  };

  nlohmann::json perform(const Request& request);
  void wait_for_turn() const;
  bool renew_aws_keys();
  Reply exchange(const Request& request);
  void set_credentials();
  void set_tls_options();
  [[nodiscard]] std::vector<std::string> headers_of(const Request& request) const;
  [[nodiscard]] std::string escape(const std::string& text) const;
  [[nodiscard]] Refusal explain(const Reply& reply) const;
  [[nodiscard]] bool may_hold_credentials(const std::string& message) const;

  Access access_;
  std::string workspace_;
  std::optional<AwsKeys> aws_keys_;
  Clock::time_point next_turn_;
  std::shared_ptr<void> curl_;
  std::stop_token stop_;
};

// Protobuf's JSON writes 64-bit integers, NaN and the infinities as text.
nlohmann::json from_real(double value);
double to_real(const nlohmann::json& value);
int64_t to_integer(const nlohmann::json& value);

}  // namespace dshost::mlflow

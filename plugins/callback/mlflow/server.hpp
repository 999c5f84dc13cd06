// An MLflow tracking server's REST API.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <stop_token>
#include <string>
#include <vector>

namespace dshost::mlflow {

// The server has answered, with an error. Any other failure is a std::runtime_error.
class Refusal : public std::runtime_error {
 public:
  Refusal(long status, const std::string& message) : std::runtime_error(message), status(status) {}

  long status;
};

// The value of an environment variable without the space around it, unless that leaves nothing.
std::optional<std::string> environment(const char* name);

// No message holds a credential. Use it on one thread at a time.
class Server {
 public:
  // Takes credentials, and the address if none is given, from MLflow's environment variables.
  // Throws a UsageError if they will not do; it does not connect.
  explicit Server(const std::optional<std::string>& address);

  [[nodiscard]] const std::string& address() const { return address_; }
  void give_up_on(std::stop_token stop) { stop_ = std::move(stop); }

  // An endpoint is as in "runs/create".
  nlohmann::json get(const std::string& endpoint, const std::map<std::string, std::string>& query);
  nlohmann::json post(const std::string& endpoint, const nlohmann::json& body);
  void put_artifact(const std::string& path, const std::filesystem::path& file);

 private:
  void read_address(const std::string& address);
  void prepare(const std::string& path);
  nlohmann::json perform(const char* content_type);
  [[nodiscard]] std::string escape(const std::string& text) const;
  [[nodiscard]] std::string explain(long status, const nlohmann::json& reply) const;

  std::string address_;
  std::optional<std::string> user_ = environment("MLFLOW_TRACKING_USERNAME");
  std::optional<std::string> password_ = environment("MLFLOW_TRACKING_PASSWORD");
  std::optional<std::string> token_ = environment("MLFLOW_TRACKING_TOKEN");
  std::optional<std::string> authority_ = environment("MLFLOW_TRACKING_SERVER_CERT_PATH");
  std::optional<std::string> certificate_ = environment("MLFLOW_TRACKING_CLIENT_CERT_PATH");
  std::shared_ptr<void> curl_;
  std::stop_token stop_;
};

// Protobuf's JSON writes 64-bit integers, NaN and the infinities as text.
nlohmann::json from_real(double value);
double to_real(const nlohmann::json& value);
int64_t to_integer(const nlohmann::json& value);

}  // namespace dshost::mlflow

#include "aws.hpp"

#include <dshost/sdk/host.hpp>
#include <dshost/sdk/subprocess.hpp>
#include <nlohmann/json.hpp>

namespace dshost::mlflow {
namespace {

using nlohmann::json;

constexpr std::chrono::seconds kLongestCommand{60};

std::string find_region(const std::string& profile) {
  if (const Text region = environment("AWS_DEFAULT_REGION")) return *region;
  const IniSection config(environment("AWS_CONFIG_FILE").value_or(in_home(".aws/config")),
                          profile == "default" ? profile : "profile " + profile);
  if (const Text region = config.find("region")) return *region;
  if (const Text region = environment("AWS_REGION")) return *region;
  throw UsageError("MLFLOW_TRACKING_AWS_SIGV4 needs a region; set AWS_DEFAULT_REGION");
}

// AWS's own command knows roles and single sign-on. Nothing that it prints may be shown.
std::optional<AwsKeys> ask_aws_command(const std::stop_token& stop) try {
  Subprocess command({"aws", "configure", "export-credentials", "--format", "process"});
  const auto deadline = std::chrono::steady_clock::now() + kLongestCommand;
  const auto status = command.wait(
      [&] { return stop.stop_requested() || std::chrono::steady_clock::now() > deadline; });
  if (status != 0) return std::nullopt;
  const json keys = json::parse(command.output());
  const json token = keys.value("SessionToken", json());
  return AwsKeys{keys.at("AccessKeyId"), keys.at("SecretAccessKey"),
                 token.is_null() ? std::nullopt : Text(token.get<std::string>())};
} catch (const std::exception&) {
  return std::nullopt;
}

}  // namespace

AwsAccount::AwsAccount() : region_(find_region(profile_)) {
  const Text id = line_in_environment("AWS_ACCESS_KEY_ID");
  const Text secret = environment("AWS_SECRET_ACCESS_KEY");
  if (id && secret) keys_in_environment_ = {*id, *secret, line_in_environment("AWS_SESSION_TOKEN")};
}

AwsKeys AwsAccount::find_keys(const std::stop_token& stop) const {
  if (keys_in_environment_) return *keys_in_environment_;
  const IniSection file(keys_file_, profile_);
  const Text id = file.find("aws_access_key_id");
  const Text secret = file.find("aws_secret_access_key");
  if (id && secret) return {*id, *secret, file.find("aws_session_token")};
  if (const auto keys = ask_aws_command(stop)) return *keys;
  throw std::runtime_error(
      "MLFLOW_TRACKING_AWS_SIGV4 needs keys; there are none in AWS_ACCESS_KEY_ID and "
      "AWS_SECRET_ACCESS_KEY, in the profile " +
      profile_ + " of " + keys_file_.string() + ", or from `aws configure export-credentials`");
}

}  // namespace dshost::mlflow

// The region and the keys with which requests are signed for a gateway of AWS.
#pragma once

#include <stop_token>

#include "user_settings.hpp"

namespace dshost::mlflow {

struct AwsKeys {
  std::string id;
  std::string secret;
  Text session_token;

  bool operator==(const AwsKeys&) const = default;
};

class AwsAccount {
 public:
  // Throws a UsageError if no region is set.
  AwsAccount();

  [[nodiscard]] const std::string& region() const { return region_; }

  // Looks anew each time, since temporary keys are replaced during a long run.
  [[nodiscard]] AwsKeys find_keys(const std::stop_token& stop) const;

 private:
  std::string profile_ = environment("AWS_PROFILE").value_or("default");
  std::filesystem::path keys_file_ =
      environment("AWS_SHARED_CREDENTIALS_FILE").value_or(in_home(".aws/credentials"));
  std::optional<AwsKeys> keys_in_environment_;
  std::string region_;
};

}  // namespace dshost::mlflow

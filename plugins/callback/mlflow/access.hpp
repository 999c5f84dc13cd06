// Where a tracking server is and how to be let in, from the settings of MLflow's own client.
#pragma once

#include "aws.hpp"
#include "user_settings.hpp"

namespace dshost::mlflow {

struct Access {
  std::string address;  // without credentials or a last slash

  // Of these three ways, the first that is whole is used.
  std::optional<AwsAccount> aws;
  Text user;
  Text password;
  Text token;

  Text authority;  // a file or a folder of certificates
  Text client_certificate;
  bool verifies_server = true;
  bool names_python_plugin = false;
};

// Without an `address`, it is MLFLOW_TRACKING_URI. Throws a UsageError if the settings will not do.
Access find_access(const Text& address);

}  // namespace dshost::mlflow

// Brings a run in MLflow up to date with its journal. Whatever fails can be tried again.
#pragma once

#include "batches.hpp"
#include "journal.hpp"
#include "known_points.hpp"
#include "server.hpp"

namespace dshost::mlflow {

struct Status {
  std::string word = "RUNNING";  // or FINISHED, KILLED or FAILED
  int64_t end_time = 0;
};

class Sender {
 public:
  Sender(Server server, Journal journal, Warn inform, Warn warn);

  // Sends a batch of what is due, and the status once the metrics are all there. Returns whether
  // nothing is left.
  bool send_some(const Status& status, const std::stop_token& stop = {});

 private:
  void connect();
  std::string find_experiment();
  nlohmann::json find_or_make_experiment(const std::string& name);
  nlohmann::json find_run(const std::string& experiment);
  bool send_records();
  void send_settings(const nlohmann::json& settings);
  bool send_artifact();
  bool upload(const std::string& artifact);
  void note_sent(uint64_t& count, uint64_t reached);

  Server server_;
  Journal journal_;
  Warn inform_;
  Warn warn_;
  Delivery delivery_ = journal_.delivery();
  std::optional<Batches> batches_;
  std::string announced_experiment_;
  bool has_warned_of_artifacts_ = false;

  // As the server has them. After any failure it is asked again.
  bool is_connected_ = false;
  std::string status_;
  std::string artifact_uri_;
  Texts params_;
  Texts tags_;
  KnownPoints known_;
};

}  // namespace dshost::mlflow

// Writes to one MLflow run in such a way that what the server refuses holds up nothing else.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>

#include "server.hpp"

namespace dshost::mlflow {

using Texts = std::map<std::string, std::string>;
using Warn = std::function<void(const std::string&)>;

inline constexpr size_t kMetricsInBatch = 1000;

// A failure that is not about the contents is thrown.
class Batches {
 public:
  Batches(std::string run_id, Warn warn);

  void send_metrics(Server& server, std::span<const nlohmann::json> points);

  // `kind` is "params" or "tags". Returns them as the server took them, which may be shortened.
  Texts send_texts(Server& server, const char* kind, const Texts& texts);

  // Returns whether the server took it.
  bool send_artifact(Server& server, const std::string& root, const std::string& path,
                     const std::filesystem::path& file);

  [[nodiscard]] const std::string& run_id() const { return run_id_; }
  [[nodiscard]] bool has_left_out() const { return has_left_out_; }

 private:
  using Request = std::function<void()>;

  [[nodiscard]] Request logging(Server& server, const char* kind, nlohmann::json items) const;
  void send_some_metrics(Server& server, std::span<const nlohmann::json> points);
  void send_some_texts(Server& server, const char* kind, std::span<const nlohmann::json> texts,
                       Texts& taken);
  Text send_text(Server& server, const char* kind, const std::string& key, const std::string& text);
  std::optional<Refusal> insist(Server& server, const Request& request, bool is_text = false) const;
  void leave_out(const std::string& what, const Refusal& refusal);
  void warn_once(const std::string& subject, const std::string& text);

  std::string run_id_;
  Warn warn_;
  std::set<std::string> warned_of_;
  std::set<std::string> invalid_points_;  // by likeness
  bool has_left_out_ = false;
};

}  // namespace dshost::mlflow

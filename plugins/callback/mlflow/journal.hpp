// What a run has for MLflow, and how much of it MLflow has. Training only appends to a file, so an
// outage of any length costs no memory, and outlasts the process.
//
//   mlflow/ID.jsonl   one record a line: "time" and "step", and one of "settings", "metrics" (by
//                     key), "names" (the real ones of keys) and "artifact" (a path)
//   mlflow/ID.json    the Delivery
//   mlflow/pending/   artifacts that have not been sent
#pragma once

#include <filesystem>
#include <fstream>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace dshost::mlflow {

inline constexpr const char* kOutboxFolder = "mlflow";

int64_t now_ms();

struct Delivery {
  std::string workspace;
  std::string experiment;
  std::string experiment_id;  // if given, it counts in place of the name
  std::string run_name;
  std::string mlflow_run;  // the one that the rest is about
  uint64_t sent = 0;       // bytes of the journal
  uint64_t artifacts_sent = 0;
  bool has_gaps = false;  // the server refused some of what those count

  void start_over() {
    sent = artifacts_sent = 0;
    has_gaps = false;
  }
};

class Journal {
 public:
  // `directory` only leads to the run's files, and need not be its name.
  Journal(std::filesystem::path directory, std::string run_id);

  [[nodiscard]] const std::string& run_id() const { return run_id_; }
  [[nodiscard]] const std::filesystem::path& directory() const { return directory_; }
  [[nodiscard]] std::filesystem::path file() const;
  [[nodiscard]] std::filesystem::path pending(const std::string& artifact) const;

  // Passes each whole record after `offset`, with the offset of its end, until `visit` returns
  // false. Returns whether it reached the end.
  bool read(uint64_t offset,
            const std::function<bool(const nlohmann::json&, uint64_t)>& visit) const;

  [[nodiscard]] Delivery delivery() const;
  void record(const Delivery& delivery) const;

 private:
  std::filesystem::path directory_;
  std::string run_id_;
};

class JournalWriter {
 public:
  // Goes back to the checkpoint at `step`, where the journal had the `length` given, if that is
  // known. A run that starts afresh passes a length of 0.
  JournalWriter(const Journal& journal, int64_t step, std::optional<uint64_t> length);

  void append(int64_t step, const char* kind, nlohmann::json contents, int64_t time = now_ms());
  void append_artifact(int64_t step, const std::string& path, std::string_view bytes);

  [[nodiscard]] uint64_t length() const { return length_; }

 private:
  Journal journal_;
  std::ofstream file_;
  uint64_t length_ = 0;
};

}  // namespace dshost::mlflow

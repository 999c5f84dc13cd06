// dshost-mlflow RUN_DIR: sends what a run that has ended could not.
#include <fcntl.h>
#include <sys/file.h>

#include <dshost/sdk/host.hpp>
#include <dshost/sdk/run_layout.hpp>
#include <iostream>

#include "sender.hpp"

namespace dshost::mlflow {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kUsage =
    "Usage: dshost-mlflow RUN_DIR\n"
    "Sends MLflow what a run with --plugin mlflow has not sent. The server is the run's\n"
    "--mlflow.uri, or else MLFLOW_TRACKING_URI.\n";

json read_object(const fs::path& path) {
  json object = json::parse(std::ifstream(path), nullptr, /*allow_exceptions=*/false);
  return object.is_object() ? object : json::object();
}

// A training run's, or else the last evaluation's.
Journal find_journal(const fs::path& directory) {
  std::string id;
  if (!(std::ifstream(directory / kRunIdFile) >> id)) {
    std::error_code none;
    for (const auto& entry : fs::directory_iterator(directory / kOutboxFolder, none)) {
      if (entry.path().extension() == ".jsonl") id = std::max(id, entry.path().stem().string());
    }
  }
  Journal journal(directory, id);
  if (journal.delivery().experiment.empty()) {
    throw UsageError(directory.string() + " holds no run with --plugin mlflow; to send one that " +
                     "had none, run its command again with that plugin");
  }
  return journal;
}

// For the life of the process: a run that resumed now would cut the journal.
void lock(const fs::path& directory) {
  const int file = ::open((directory / kLockFile).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (file >= 0 && ::flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw UsageError("the run in " + directory.string() +
                     " is still running, and sends to MLflow itself");
  }
}

// A run without a summary was killed.
Status status_of(const Journal& journal) {
  const std::string status = read_object(journal.directory() / kSummaryFile).value("status", "");
  const auto ended = std::chrono::file_clock::to_sys(fs::last_write_time(journal.file()));
  const std::map<std::string, std::string> words{{"finished", "FINISHED"}, {"failed", "FAILED"}};
  return {words.contains(status) ? words.at(status) : "KILLED",
          std::chrono::floor<std::chrono::milliseconds>(ended.time_since_epoch()).count()};
}

void say(const std::string& text) { std::cerr << "dshost-mlflow: " << text << '\n'; }

void send(const fs::path& directory) {
  const Journal journal = find_journal(directory);
  lock(directory);
  const json uri = read_object(directory / kConfigFile).value("mlflow.uri", json());
  const Server server(find_access(uri.is_string() ? Text(uri.get<std::string>()) : std::nullopt));
  if (Delivery delivery = journal.delivery(); delivery.has_gaps) {
    delivery.start_over();
    journal.record(delivery);
  }
  Sender sender(server, journal, say, [](const std::string& text) { say("warning: " + text); });
  const Status status = status_of(journal);
  while (!sender.send_some(status)) {
  }
  if (journal.delivery().has_gaps)
    throw std::runtime_error("MLflow refused part of the run, as the warnings above say");
  say("MLflow has the whole run");
}

}  // namespace
}  // namespace dshost::mlflow

int main(int argc, char** argv) {
  using namespace dshost::mlflow;
  const std::string_view argument = argc == 2 ? argv[1] : "";
  if (argument == "--help" || argument == "-h") return (std::cout << kUsage) ? 0 : 1;
  if (argument.empty()) {
    std::cerr << kUsage;
    return 2;
  }
  try {
    send(argument);
    return 0;
  } catch (const dshost::UsageError& error) {
    say(std::string("error: ") + error.what());
    return 2;
  } catch (const std::exception& error) {
    say(std::string("error: ") + error.what());
    return 1;
  }
}

#include "journal.hpp"

#include <chrono>
#include <utility>

namespace dshost::mlflow {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Delivery, workspace, experiment, experiment_id,
                                                run_name, mlflow_run, sent, artifacts_sent,
                                                has_gaps)

namespace {

namespace fs = std::filesystem;
using nlohmann::json;

std::string line_of(const json& object) {
  return object.dump(-1, ' ', false, json::error_handler_t::replace) + "\n";
}

void write(std::ofstream& file, const fs::path& path, std::string_view bytes) {
  if (!(file << bytes).flush()) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
  }
}

void replace(const fs::path& path, std::string_view bytes) {
  const fs::path partial = path.parent_path() / ".partial";
  fs::create_directories(path.parent_path());
  std::ofstream file(partial, std::ios::binary);
  write(file, path, bytes);
  fs::rename(partial, path);
}

bool ends_a_line(const fs::path& path, uint64_t length) {
  return length == 0 || std::ifstream(path).seekg(static_cast<int64_t>(length) - 1).get() == '\n';
}

}  // namespace

int64_t now_ms() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::floor<std::chrono::milliseconds>(now).count();
}

Journal::Journal(fs::path directory, std::string run_id)
    : directory_(std::move(directory)), run_id_(std::move(run_id)) {}

fs::path Journal::file() const { return directory_ / kOutboxFolder / (run_id_ + ".jsonl"); }

fs::path Journal::pending(const std::string& artifact) const {
  return directory_ / kOutboxFolder / "pending" / artifact;
}

bool Journal::read(uint64_t offset, const std::function<bool(const json&, uint64_t)>& visit) const {
  std::ifstream lines(file());
  lines.seekg(static_cast<int64_t>(offset));
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    offset += line.size() + 1;
    // A power cut can leave zeros in a file.
    const json record = json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (record.contains("step") && record.contains("time") && !visit(record, offset)) return false;
  }
  return true;
}

Delivery Journal::delivery() const {
  const json object = json::parse(std::ifstream(file().replace_extension("json")), nullptr,
                                  /*allow_exceptions=*/false);
  return object.is_object() ? object.get<Delivery>() : Delivery{};
}

void Journal::record(const Delivery& delivery) const {
  replace(file().replace_extension("json"), line_of(delivery));
}

JournalWriter::JournalWriter(const Journal& journal, int64_t step, std::optional<uint64_t> length)
    : journal_(journal) {
  if (length && ends_a_line(journal.file(), *length)) {
    length_ = *length;
  } else {
    journal.read(0, [&](const json& record, uint64_t end) {
      if (record["step"] <= step) length_ = end;
      return record["step"] <= step;
    });
  }
  // First, so that after a kill nothing new passes for sent.
  Delivery delivery = journal.delivery();
  delivery.sent = std::min(delivery.sent, length_);
  delivery.artifacts_sent = std::min(delivery.artifacts_sent, length_);
  journal.record(delivery);
  file_.open(journal.file(), std::ios::app);
  write(file_, journal.file(), "");
  fs::resize_file(journal.file(), length_);
}

void JournalWriter::append(int64_t step, const char* kind, json contents, int64_t time) {
  const std::string line = line_of({{"time", time}, {"step", step}, {kind, std::move(contents)}});
  write(file_, journal_.file(), line);
  length_ += line.size();
}

void JournalWriter::append_artifact(int64_t step, const std::string& path, std::string_view bytes) {
  replace(journal_.pending(path), bytes);
  append(step, "artifact", path);
}

}  // namespace dshost::mlflow

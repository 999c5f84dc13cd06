#include "core/data/data_files.hpp"

#include <array>

#include "core/job/job.hpp"
#include "core/run/config.hpp"

namespace dshost {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int64_t kLookIntervalNs = 1'000'000'000;
// With many files on a slow file system, looking still takes no more than this part of the time.
constexpr int64_t kWaitPerLook = 1000;

}  // namespace

std::string data_name(int32_t split) {
  return std::array{"training data", "validation data", "test data", "data to predict from"}.at(
      split);
}

DataFiles::DataFiles(const Job& job, const Ranks& ranks, Requests& requests)
    : job_(&job),
      ranks_(&ranks),
      requests_(&requests),
      service_(*this, ranks.host(),
               {.size = DSH_DATA_FILES_SIZE, .add = FilesService::serve<&DataFiles::add>}) {
  service_.offer(*job.services, DSH_DATA_FILES);
}

std::string DataFiles::collect(int32_t split, const Instance& owner,
                               const std::function<void()>& open) {
  DataIdentity& identity =
      splits_.try_emplace(split_name(split), data_name(split), *ranks_).first->second;
  opening_ = &identity.files();
  open();
  if (!owner_names_files_ && split == DSH_SPLIT_TRAIN) add_files_of_options(owner);
  opening_ = nullptr;
  return identity.describe();
}

void DataFiles::add(const char* path, uint32_t flags) {
  if (opening_ == nullptr) throw std::logic_error("data files can be named only within `open`");
  owner_names_files_ = true;
  if (named_.insert(path).second) opening_->add(path, (flags & DSH_FILE_OPENED_ONCE) != 0);
}

// Most plugins that name no files still have an option for them, such as --model.data.
void DataFiles::add_files_of_options(const Instance& owner) {
  for (const json& option : job_->plugins.at(owner.index).manifest.value("options", json())) {
    const std::string name = option.at("name");
    if (option.at("type") != "path" || !name.ends_with("data")) continue;
    const auto path = owner.host.option<std::optional<std::string>>(name.c_str());
    if (path && fs::is_regular_file(*path)) opening_->add(*path, /*held=*/false);
  }
}

std::string DataFiles::go_on_from(const json& record) {
  std::string changes;
  for (auto& [name, identity] : splits_) {
    changes += identity.go_on_from(record.contains(name) ? record[name] : json());
  }
  return changes;
}

void DataFiles::watch() {
  const int64_t start = monotonic_ns();
  if (start < next_look_ns_) return;
  for (const auto& [name, identity] : splits_) {
    if (identity.looks_modified()) requests_->propose(Requests::kCheckData);
  }
  next_look_ns_ = start + std::max(kLookIntervalNs, (monotonic_ns() - start) * kWaitPerLook);
}

void DataFiles::check() {
  for (auto& [name, identity] : splits_) identity.check();
}

json DataFiles::record() const {
  json record = json::object();
  for (const auto& [name, identity] : splits_) {
    if (json own = identity.record(); !own.is_null()) record[name] = std::move(own);
  }
  return record;
}

}  // namespace dshost

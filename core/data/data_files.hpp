// The files behind each split that is open: the service by which plugins name them, and the watch
// that is kept on them.
#pragma once

#include <dshost/data_files.h>

#include <filesystem>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <set>

#include "core/data/data_identity.hpp"
#include "core/run/plugins.hpp"
#include "core/run/requests.hpp"
#include "core/run/service.hpp"

namespace dshost {

// "training data", "validation data", ...
std::string data_name(int32_t split);

class DataFiles {
 public:
  DataFiles(const Job& job, const Ranks& ranks, Requests& requests);

  // Collective. Takes the files that `owner` names during `open` for the split's, and returns
  // DataIdentity::describe of them.
  std::string collect(int32_t split, const Instance& owner, const std::function<void()>& open);

  // Collective. Returns the changes since the checkpoint that holds `record`, a line each.
  std::string go_on_from(const nlohmann::json& record);

  // For every step. Now and then it looks at the files, and asks for a `check` if one seems
  // modified.
  void watch();
  // Collective. Throws if the data has changed. Nothing may be saved without it.
  void check();
  // Collective.
  [[nodiscard]] nlohmann::json record() const;

 private:
  using FilesService = Service<dsh_data_files, DataFiles>;

  void add(const char* path, uint32_t flags);
  void add_files_of_options(const Instance& owner);

  const Job* job_;
  const Ranks* ranks_;
  Requests* requests_;
  FilesService service_;
  std::map<std::string, DataIdentity> splits_;  // by the split's name
  FileSet* opening_ = nullptr;
  std::set<std::filesystem::path> named_;
  bool owner_names_files_ = false;
  int64_t next_look_ns_ = 0;
};

}  // namespace dshost

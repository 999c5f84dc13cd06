// A packed model within another's program. A plugin is written for one thread, so each call under
// way has an instance of its own. They share their parameters.
#pragma once

#include <condition_variable>
#include <deque>
#include <filesystem>
#include <memory>
#include <mutex>

#include "core/job/called_model.hpp"
#include "host/load/host_table.hpp"
#include "host/plan/plan.hpp"

namespace dshost::host {

class Predictor {
 public:
  Predictor(const std::filesystem::path& folder, const Names& settings);

  struct Return {
    Predictor* owner;
    void operator()(CalledModel* model) const;
  };

  // An idle instance, or else a new one. It waits for one if no more can be built.
  std::unique_ptr<CalledModel, Return> borrow();

  [[nodiscard]] const std::string& description() const { return description_; }

 private:
  // An instance, and all that it points to.
  struct Copy {
    explicit Copy(const Settings& settings) : context(settings, Log(DSH_LOG_WARNING)) {}

    HostContext context;
    std::deque<HostTable> tables;
    RankStatus status;
    std::atomic<int32_t> stop_signal{0};
    Job job;
    std::unique_ptr<CalledModel> model;
  };

  [[nodiscard]] bool can_add_copy() const;
  CalledModel* add_copy();

  nlohmann::json pack_;  // filled while `plan_` is made
  Plan plan_;
  std::string description_;
  bool reads_its_folder_;  // whenever an instance is built
  std::vector<JobPlugin> plugins_;
  OpenModel* open_ = nullptr;
  std::vector<std::unique_ptr<Copy>> copies_;
  std::mutex idle_mutex_;
  std::condition_variable has_idle_;
  std::vector<CalledModel*> idle_;
};

}  // namespace dshost::host

#include "core/inspect/logged_norms.hpp"

#include <fstream>
#include <nlohmann/json.hpp>

#include "core/step/step_numbers.hpp"

namespace dshost {

using nlohmann::json;

LoggedNorms::LoggedNorms(const std::filesystem::path& run, const std::vector<std::string>& losses) {
  std::ifstream history(run / "metrics.jsonl");
  for (std::string line; std::getline(history, line);) {
    // A live run's last line may be unfinished.
    const json row = json::parse(line, nullptr, /*allow_exceptions=*/false);
    for (int32_t pass = 0; pass < std::ssize(losses); ++pass) {
      const std::string name = norm_metric(losses[pass], losses);
      if (row.contains(name) && row[name].is_number() && row.contains("step")) {
        norms_[{row["step"].get<int64_t>(), pass}] = row[name];
      }
    }
  }
}

void LoggedNorms::compare(int64_t step, int32_t pass, double norm) {
  const auto logged = norms_.find({step, pass});
  if (logged == norms_.end() || !first_difference_.empty()) return;
  if (logged->second == norm) {
    last_equal_step_ = step;
  } else {
    first_difference_ = "the gradient norm of step " + std::to_string(step) + " is " +
                        json(norm).dump() + ", where the run logged " + json(logged->second).dump();
  }
}

void LoggedNorms::tell_outcome(const Host& host) const {
  if (!first_difference_.empty()) {
    host.warn("the rerun does not reproduce the original run: " + first_difference_);
  } else if (last_equal_step_) {
    host.info("the rerun has the run's logged gradient norms, bit for bit, up to step " +
              std::to_string(*last_equal_step_));
  } else {
    host.info(
        "the run logged none of the steps that were rerun, so nothing confirms these numbers. They "
        "differ from the run's if a resume changed its settings or its schedule's length");
  }
}

}  // namespace dshost

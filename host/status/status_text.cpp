#include "host/status/status_text.hpp"

#include "host/status/display.hpp"

namespace dshost::host::status {
namespace {

constexpr size_t kLabelWidth = 13;
constexpr size_t kMostCheckpoints = 5;
// A step that takes this many times the usual, and at least this long, is worth a remark.
constexpr double kStallFactor = 5;
constexpr double kShortestStall = 60;

// A label, and lines of text beside it. Empty if there are none.
std::string entry(std::string label, const std::string& lines) {
  std::string text;
  for (const std::string_view line : split_lines(lines)) {
    label.resize(kLabelWidth, ' ');
    text += std::exchange(label, "") + printable(line) + "\n";
  }
  return text;
}

std::string heading(const json& report) {
  Names facts;
  const std::string command = text_in(report, "command");
  if (command != "fit") facts.push_back(command.empty() ? "an evaluation" : "dshost " + command);
  if (report["model"].is_string()) facts.push_back(report["model"]);
  if (const auto ranks = count_in(report, "ranks"); ranks > 1) {
    facts.push_back(grouped(*ranks) + " ranks");
  }
  return printable(text_in(report, "path") + (facts.empty() ? "" : " (" + join(facts, ", ") + ")"));
}

std::string state_text(const json& report) {
  const std::string state = report["state"];
  const auto changed_at = number_in(report, "changed_at");
  const auto started_at = number_in(report, "started_at");
  std::string when;
  if (state == "running" && started_at && report["seconds_since_step"].is_number()) {
    when = ", started " + ago(*started_at);
  } else if ((state == "dead" || state == "queued") && changed_at) {
    when = ", last seen " + ago(*changed_at);
  } else if (state != "running" && state != "unknown" && changed_at) {
    when = " " + ago(*changed_at);
  }
  return state + when + ": " + text_in(report, "reason");
}

std::string step_text(const json& report) {
  const auto step = count_in(report, "step");
  if (!step) return "";
  if (report["command"] != "fit") return "it uses the weights of step " + grouped(*step);
  std::string text = grouped(*step);
  if (const auto planned = count_in(report, "planned_steps"); planned > step) {
    const double share = static_cast<double>(*step) / static_cast<double>(*planned);
    text +=
        " of " + grouped(*planned) + " (" + std::to_string(static_cast<int>(100 * share)) + "%)";
  }
  if (const auto epochs = count_in(report, "epoch"); epochs > 0) {
    text += ", after " + grouped(*epochs) + (epochs == 1 ? " epoch" : " epochs");
  }
  return text;
}

std::string rate_text(const json& report) {
  Names parts;
  const double steps = number_in(report, "steps_per_second").value_or(0);
  if (steps > 0)
    parts.push_back(steps >= 1 ? number(steps) + " steps/s" : number(1 / steps) + " s a step");
  if (const auto samples = number_in(report, "samples_per_second"); samples > 0) {
    parts.push_back(number(*samples) + " samples/s");
  }
  if (const auto left = number_in(report, "seconds_left")) {
    parts.push_back("about " + duration(*left) + " left");
  }
  const double pause = number_in(report, "seconds_since_step").value_or(0);
  if (report["command"] == "fit" && pause > kShortestStall &&
      (steps == 0 || pause * steps > kStallFactor)) {
    parts.push_back("no step for " + duration(pause));
  }
  return join(parts, ", ");
}

std::string job_text(const json& job) {
  if (job.is_null()) return "";
  const std::string id = job["id"];
  const std::string state = text_in(job, "state");
  if (state.empty()) return id + " is not listed by squeue; see `sacct -j " + shell_word(id) + "`";
  std::string text = id + " is " + state;
  if (job["reason"].is_string()) text += " (" + text_in(job, "reason") + ")";
  if (job["nodes"].is_string()) text += " on " + text_in(job, "nodes");
  const std::string left = text_in(job, "time_left");
  if (state == "RUNNING" && left.find(':') != std::string::npos) text += ", with " + left + " left";
  return text;
}

// A damaged checkpoint and the best one are shown however old they are.
std::string checkpoints_text(const json& checkpoints) {
  std::vector<Names> rows;
  for (size_t index = 0; index < checkpoints.size(); ++index) {
    const json& each = checkpoints[index];
    Names remarks;
    if (each["is_best"] == true) remarks.emplace_back("best");
    if (each["fault"].is_string()) remarks.push_back("unusable: " + text_in(each, "fault"));
    if (remarks.empty() && index + kMostCheckpoints < checkpoints.size()) continue;
    if (each["fault"].is_null() && each["can_resume"] == false)
      remarks.emplace_back("weights only");
    rows.push_back({"step " + grouped(each["step"]),
                    each["bytes"] > 0 ? byte_size(each["bytes"]) : "",
                    each["saved_at"] > 0 ? ago(each["saved_at"]) : "", join(remarks, ", ")});
  }
  const auto hidden = static_cast<int64_t>(checkpoints.size() - rows.size());
  return (rows.empty() ? "none" : table(rows)) +
         (hidden > 0 ? "and " + grouped(hidden) + " older" : "");
}

std::string evaluations_text(const json& evaluations) {
  std::string text;
  for (const json& each : evaluations) {
    Names parts{text_in(each, "state")};
    if (const auto step = count_in(each, "step"))
      parts[0] += ", with the weights of step " + grouped(*step);
    for (const auto& [name, value] : each["metrics"].items()) {
      parts.push_back(name + " " + number(value));
    }
    text += entry(text_in(each, "command"), printable(join(parts, ", ")));
  }
  return text;
}

std::string metrics_text(const json& report) {
  const bool has_best = !report["best"].empty();
  const std::string best_title =
      report["best_is_sampled"] == true ? "best (of sampled rows)" : "best";
  std::vector<Names> rows{{"metric", "latest", has_best ? best_title : ""}};
  for (const auto& [name, value] : report["metrics"].items()) {
    // `evaluations_text` has shown these, with the step that they belong to.
    if (name.starts_with("test/") && !report["evaluations"].empty()) continue;
    const json& best = member(report["best"], name);
    rows.push_back(
        {name, number(value),
         best.is_null() ? "" : number(best["value"]) + " at step " + grouped(best["step"])});
  }
  return rows.size() > 1 ? table(rows) : "";
}

std::string resume_text(const json& report) {
  const json& resume = report["resume"];
  if (resume.is_null()) return "";
  const auto from = count_in(resume, "from_step");
  std::string text = from ? "To resume from step " + grouped(*from) : "To start it again";
  if (!from && report["command"] == "fit") text += ", as it has no checkpoint to resume from";
  text += ":\n";
  // Notes are comments, so that all these lines can be pasted into a shell.
  for (const json& note : resume["notes"])
    text += "  # " + printable(note.get<std::string>()) + "\n";
  if (resume["command"].is_string()) text += "  " + text_in(resume, "command") + "\n";
  return text;
}

std::string paragraphs(Names parts) {
  std::erase(parts, "");
  return join(parts, "\n");
}

}  // namespace

std::string status_text(const json& report, const std::string& plot) {
  std::string facts = entry("run", heading(report)) + entry("state", state_text(report)) +
                      entry("step", step_text(report)) + entry("rate", rate_text(report)) +
                      entry("SLURM job", job_text(report["slurm"]));
  if (report["command"] == "fit") {
    facts += entry("checkpoints", checkpoints_text(report["checkpoints"]));
  }
  facts += evaluations_text(report["evaluations"]);
  facts += entry("damaged", join(report["damaged_files"], ", "));
  return paragraphs({facts, metrics_text(report), plot, resume_text(report)});
}

std::string search_text(const json& report, const std::string& trial_table) {
  const std::string state = report["state"];
  const std::string goal = (report["mode"] == "max" ? "the highest " : "the lowest ") +
                           printable(text_in(report, "metric"));
  const bool can_resume = state == "stopped" || state == "dead";
  return paragraphs({entry("search", printable(text_in(report, "path"))) + entry("state", state) +
                         entry("goal", report["metric"].is_string() ? goal : ""),
                     trial_table,
                     can_resume ? "To resume it, run its dshost-tune command again.\n" : ""});
}

}  // namespace dshost::host::status

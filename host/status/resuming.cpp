#include "host/status/resuming.hpp"

#include <dshost/sdk/run_layout.hpp>

#include "host/base/host_files.hpp"
#include "host/status/display.hpp"

namespace dshost::host::status {
namespace {

namespace fs = std::filesystem;

Names texts_in(const json& object, const std::string& key) {
  Names texts;
  for (const json& item : member(object, key)) {
    if (item.is_string()) texts.push_back(item);
  }
  return texts;
}

std::string command_of(Names words, std::string (*quoted)(std::string_view) = shell_word) {
  for (std::string& word : words) word = quoted(word);
  return join(words, " ");
}

bool is_same(const fs::path& a, const fs::path& b) {
  std::error_code absent;
  return fs::equivalent(a, b, absent);
}

// Python code may name files by relative paths. The parentheses keep the user's shell where it is.
std::string within(const std::string& directory, const std::string& command) {
  std::error_code absent;
  if (!fs::is_directory(directory, absent)) return command;
  return "(cd " + shell_word(directory) + " && " + command + ")";
}

fs::path whole_path(const fs::path& path) {
  std::error_code absent;
  const fs::path resolved = fs::canonical(path, absent);
  return absent ? path : resolved;
}

// config.json, unlike the files that the run was started with, cannot have been edited since.
Resuming resume_by_config(const Run& run, const std::string& program) {
  if (run.config.empty() || run.command.empty()) {
    return {.notes = {"run the command that started it again"}};
  }
  const bool has_path = program.find('/') != std::string::npos;
  Names words{has_path ? fs::absolute(program).lexically_normal().string() : program};
  if (run.command != "fit") words.push_back(run.command);
  append(words, {"--config", whole_path(run.path) / kConfigFile});
  const std::string weights = text_in(run.invocation, "resume");
  if (run.command != "fit" && !contains({"", "auto"}, weights))
    append(words, {"--resume", weights});
  const bool is_python = text_in(run.config, "model").find(".py:") != std::string::npos;
  return {within(is_python ? text_in(run.invocation, "working_directory") : "", command_of(words))};
}

Resuming resume_by_script(const Run& run) {
  const json& script = member(run.invocation, "script");
  const fs::path directory = whole_path(run.path);
  const Names words = texts_in(script, "words");
  const bool finds_it = member(script, "names_its_directory") == true &&
                        is_same(text_in(run.invocation, "run_directory"), directory);
  if (run.command != "fit") return {.notes = {"run the script that started it again"}};
  if (words.empty() || (!finds_it && member(script, "is_first_fit") != true)) {
    return {.notes = {"call fit again, with run_dir=" + quote(directory.string()) +
                      " among the Trainer's arguments"}};
  }

  Resuming resuming;
  Names options = texts_in(script, "options");
  if (!finds_it) {
    append(options, {"--run-dir", directory});
    resuming.notes.emplace_back(
        "if the script calls fit more than once, leave out --run-dir, and pass that folder as "
        "run_dir to this run's Trainer");
  }
  if (std::ranges::any_of(words,
                          [](auto& word) { return word.find(kHiddenSecret) != word.npos; })) {
    resuming.notes.push_back(std::string("put the real value in place of ") + kHiddenSecret);
  }
  const std::string variable =
      options.empty() ? "" : "DSHOST_OPTIONS=" + shell_word(command_of(options, shell_quote)) + " ";
  resuming.command = within(text_in(script, "directory"), variable + command_of(words));
  return resuming;
}

}  // namespace

Resuming how_to_resume(const Run& run, const std::string& program) {
  if (!run.search.empty()) {
    const bool has_ended = contains({"failed", "diverged"}, text_in(run.trial, "state"));
    return {.notes = {has_ended ? "the search does not try a failed trial again"
                                : "run the search's dshost-tune command again"}};
  }
  Resuming resuming = member(run.invocation, "script").is_object() ? resume_by_script(run)
                                                                   : resume_by_config(run, program);
  if (const Names secrets = texts_in(run.invocation, "secret_options"); !secrets.empty()) {
    resuming.notes.push_back("add " + join(secrets, " and ") + ", since secrets are not recorded");
  }
  if (const std::string starter = text_in(run.invocation, "started_by"); !starter.empty()) {
    resuming.notes.push_back("start it with " + starter + " again; last time it had " +
                             std::to_string(count_in(run.invocation, "processes").value_or(0)) +
                             " processes");
  }
  return resuming;
}

}  // namespace dshost::host::status

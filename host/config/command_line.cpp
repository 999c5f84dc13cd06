#include "host/config/command_line.hpp"

#include <boost/program_options/errors.hpp>
#include <boost/program_options/options_description.hpp>
#include <boost/program_options/parsers.hpp>
#include <boost/program_options/value_semantic.hpp>
#include <sstream>

#include "host/base/error.hpp"

namespace dshost::host {
namespace {

namespace po = boost::program_options;

po::value_semantic* text(const char* name) { return po::value<std::string>()->value_name(name); }

po::options_description run_flags() {
  po::options_description flags(/*line_length=*/100, /*min_description_length=*/60);
  flags.add_options()                                                                      //
      ("plugin", text("NAME|PATH"), "Add a plugin, such as ddp; repeatable")               //
      ("no-plugin", text("NAME"), "Leave out a default or configured plugin; repeatable")  //
      ("plugin-dir", text("DIR"), "Search this folder for plugins first; repeatable")      //
      ("config", text("FILE"),
       "Read settings from YAML, JSON or CSV; repeatable, and flags win")       //
      ("nodes", text("N"), "Run on this many nodes, with one dshost on each")   //
      ("node-rank", text("K"), "With --nodes, this node's number, from 0")      //
      ("rendezvous", text("HOST:PORT"), "With --nodes, the address of node 0")  //
      ("print-config", "Print the settings as a JSON config file, and stop")    //
      ("dry-run", "Check the settings, print where each came from, and stop")   //
      ("help,h", "Print this help")                                             //
      ("version", "Print the versions of dshost, its ABI, LibTorch and CUDA");
  return flags;
}

po::options_description check_flags() {
  po::options_description flags(/*line_length=*/100, /*min_description_length=*/60);
  flags.add_options()                                                                             //
      ("subject", text("MODEL"), "Train this model, in place of the built-in one")                //
      ("only", text("CHECK"), "Run only this check; repeatable")                                  //
      ("skip", text("CHECK"), "Leave out this check; repeatable")                                 //
      ("ignore", text("NAME"), "A metric or state key that may differ between runs; repeatable")  //
      ("time-limit", text("TIME"), "Seconds until a run counts as hung (default: 120)")           //
      ("keep", text("DIR"), "Keep the runs in this new folder");
  return flags;
}

po::options_description status_flags(const std::string& command) {
  po::options_description flags(/*line_length=*/100, /*min_description_length=*/60);
  if (command == "status") {
    flags.add_options()("plot", text("METRIC"), "Plot this metric in place of the loss");
  }
  if (command == "runs") {
    flags.add_options()                                                                           //
        ("sort", text("COLUMN,..."), "Sort by these columns, metrics or settings, lowest first")  //
        ("reverse", "Put the highest first")                                                      //
        ("column", text("NAME,..."), "Also show these metrics or settings")                       //
        ("state", text("STATE,..."), "List only the runs in these states");
  }
  flags.add_options()("json", "Print JSON");
  return flags;
}

// Those of a run, since any command may be asked for --help, and the command's own.
po::options_description flags_of(const std::string& command) {
  po::options_description flags = run_flags();
  if (command == "plugins") flags.add_options()("kind", text("KIND"), "")("json", "");
  if (command == "check") flags.add(check_flags());
  if (contains(status_commands(), command)) flags.add(status_flags(command));
  return flags;
}

std::string help_of(const po::options_description& flags) {
  std::ostringstream out;
  flags.print(out, /*width=*/34);
  return out.str();
}

// Boost must know an option to parse it, but settings depend on the plugins that this very command
// line names. So this claims every long flag, and Boost checks those that are the host's own.
std::vector<po::option> take_long_flag(const po::options_description& own, Names& words) {
  const std::string word = words.front();
  if (!word.starts_with("--") || word == "--") return {};
  const size_t equals = word.find('=');
  po::option option;
  option.string_key = word.substr(2, equals - 2);
  option.original_tokens = {word};
  if (option.string_key.empty()) throw UsageError(quote(word) + " lacks an option's name");
  const auto* known = own.find_nothrow(canonical(option.string_key), /*approx=*/false);
  if (known != nullptr) option.string_key = known->long_name();
  words.erase(words.begin());

  const bool wants_value = known == nullptr || known->semantic()->min_tokens() > 0;
  if (equals != std::string::npos) {
    option.value = {word.substr(equals + 1)};
  } else if (wants_value && !words.empty() && !words.front().starts_with("--")) {
    option.value = {words.front()};
    option.original_tokens.push_back(words.front());
    words.erase(words.begin());
  } else if (wants_value && known != nullptr) {
    throw UsageError(word + ": needs a value");
  }
  return {option};
}

std::vector<po::option> split(const Names& arguments, const std::string& command) {
  const po::options_description own = flags_of(command);
  try {
    return po::command_line_parser(arguments)
        .options(own)
        .style(po::command_line_style::unix_style ^ po::command_line_style::allow_guessing)
        .extra_style_parser([&](Names& words) { return take_long_flag(own, words); })
        .allow_unregistered()
        .run()
        .options;
  } catch (const po::error& error) {
    throw UsageError(error.what());
  }
}

// A command with flags of its own, which must be known before the line is split.
std::string likely_command(const Names& arguments) {
  std::string first = arguments.empty() ? "" : arguments.front();
  if (first == "check" || contains(status_commands(), first)) return first;
  if (contains(arguments, "plugins")) return "plugins";
  return contains(arguments, "check") ? "check" : "";
}

}  // namespace

bool CommandLine::has(const std::string& name) const {
  return std::ranges::find(flags, name, &Flag::name) != flags.end();
}

Names CommandLine::values(const std::string& name) const {
  Names result;
  for (const Flag& flag : flags) {
    if (flag.name == name && flag.value) result.push_back(*flag.value);
  }
  return result;
}

Layer CommandLine::layer() const {
  Layer layer{.plugins = values("plugin"),
              .excluded = values("no-plugin"),
              .plugin_dirs = values("plugin-dir")};
  if (!operands.empty()) layer.model = operands.front();
  for (const Flag& flag : flags) {
    if (!flag.is_setting) continue;
    layer.assignments.push_back(
        {flag.name, flag.value.value_or(""), flag.value ? Form::kText : Form::kBare});
  }
  return layer;
}

CommandLine parse_command_line(const Names& arguments) {
  const std::string first = arguments.empty() ? "" : arguments.front();
  if (contains({"ckpt", "pack", "complete", "check-probe"}, first)) {
    return {.command = first, .operands = {arguments.begin() + 1, arguments.end()}};
  }

  CommandLine line;
  for (const po::option& option : split(arguments, likely_command(arguments))) {
    if (option.position_key != -1) {
      line.operands.push_back(option.value.front());
      continue;
    }
    const std::string& word = option.original_tokens.front();
    if (option.unregistered && !word.starts_with("--")) {
      throw UsageError("unknown option " + quote(word) + "; options begin with two dashes");
    }
    Flag flag{.name = option.string_key,
              .is_setting = option.unregistered,
              .took_next_word = option.original_tokens.size() > 1};
    if (!option.value.empty()) flag.value = option.value.front();
    line.flags.push_back(std::move(flag));
  }
  // Those two are commands only as the first word, and `ckpt` is also a plugin's name.
  if (!line.operands.empty() && !contains({"ckpt", "pack"}, line.operands.front()) &&
      contains(all_commands(), line.operands.front())) {
    line.command = line.operands.front();
    line.operands.erase(line.operands.begin());
  }
  return line;
}

std::string host_flags_help() { return help_of(run_flags()); }

std::string check_flags_help() { return help_of(check_flags()); }

std::string status_flags_help(const std::string& command) { return help_of(status_flags(command)); }

Names flag_names(const std::string& command) {
  if (command == "plugins") return {"kind", "json", "plugin-dir"};
  if (command == "help" || command == "new") return {"plugin-dir"};
  Names names;
  const po::options_description flags =
      contains(status_commands(), command) ? status_flags(command) : flags_of(command);
  for (const auto& flag : flags.options()) names.push_back(flag->long_name());
  return names;
}

bool is_host_switch(const std::string& command, const std::string& name) {
  const po::options_description flags = flags_of(command);
  const auto* flag = flags.find_nothrow(canonical(name), /*approx=*/false);
  return flag != nullptr && flag->semantic()->min_tokens() == 0;
}

}  // namespace dshost::host

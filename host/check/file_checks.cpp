#include <regex>

#include "host/base/error.hpp"
#include "host/check/checks.hpp"
#include "host/check/linkage.hpp"
#include "host/check/verdict.hpp"
#include "host/registry/conditional_defaults.hpp"
#include "host/registry/elf_needed.hpp"

namespace dshost::host::check {
namespace {

Linkage linkage_of(const PluginFile& file) {
  try {
    return read_linkage(file.library());
  } catch (const UsageError& error) {
    throw Failed(file.library().string() + " " + error.what(), "");
  }
}

// The linker's own marks, and the standard library's templates, which are alike everywhere and
// which no compiler flag hides.
bool is_harmless(const std::string& symbol) {
  static const std::regex kStandard("_Z(T[ISV]|GV)?Z?N?K?(S[tabsiod]|9__gnu_cxx)");
  return contains({DSH_ENTRY_NAME, "_init", "_fini", "_edata", "_end", "__bss_start"}, symbol) ||
         std::regex_search(symbol, kStandard, std::regex_constants::match_continuous);
}

// A run passes over such a default, since it may be meant for another optimizer or schedule.
void refuse_unknown_defaults(const Manifest& manifest, const Names& known) {
  std::vector<Assignment> defaults = manifest.defaults;
  for (const ConditionalDefaults& entry : conditional_defaults(manifest)) {
    defaults.insert(defaults.end(), entry.defaults.begin(), entry.defaults.end());
  }
  for (const Assignment& given : defaults) {
    std::string key = canonical(given.key);
    if (!key.starts_with("optim.") && !key.starts_with("sched.")) continue;
    const size_t dot = key.find('.');
    for (const std::string& optimizer : manifest.optimizers) {
      const std::string part = "." + canonical(optimizer);
      if (key.substr(dot).starts_with(part + ".")) key.erase(dot, part.size());
    }
    if (contains(known, key)) continue;
    throw Failed("its default for " + quote(given.key) +
                     " is not an option of any installed plugin" + suggest(key, known, ""),
                 "correct the name, or give --plugin-dir the folder of the plugin that has it");
  }
}

}  // namespace

std::optional<std::string> fault_of_defaults(const Trials& trials) {
  const Manifest& manifest = trials.plugin().manifest;
  if (manifest.kind != Kind::kModel) return std::nullopt;
  const std::optional<std::string> objection = trials.objection();
  const bool is_its_own =
      objection && objection->starts_with("the manifest of " + quote(manifest.name));
  return is_its_own ? objection : std::nullopt;
}

std::string check_manifest(Trials& trials) {
  const PluginFile& file = trials.plugin();
  if (!file.problem.empty()) throw Failed(file.problem, "");
  const Manifest& manifest = file.manifest;
  if (manifest.kind == Kind::kModel && contains(reserved_commands(), manifest.name)) {
    throw Failed("`dshost " + manifest.name + "` is a command, so it cannot name this model",
                 "choose another name");
  }
  if (const auto fault = fault_of_defaults(trials)) {
    throw Failed(*fault, R"(correct its "defaults" or "data")");
  }
  refuse_unknown_defaults(manifest, trials.setup().known_options);
  Names unexplained;
  if (manifest.help.empty()) unexplained.emplace_back("the plugin");
  for (const Option& option : manifest.options) {
    if (option.help.empty()) unexplained.push_back("--" + scoped(manifest.scope(), option.name));
  }
  if (!unexplained.empty()) {
    throw Failed("the manifest has no help text for " + some_of(unexplained),
                 "give each a line of \"help\"");
  }
  return name_of(manifest.kind) + " " + quote(manifest.name) + ", ABI " + manifest.abi() + ", " +
         count_of(static_cast<int>(manifest.options.size()), "option");
}

std::string check_exports(Trials& trials) {
  Names exports = linkage_of(trials.plugin()).exports;
  if (!contains(exports, DSH_ENTRY_NAME)) {
    throw Failed("it does not export " DSH_ENTRY_NAME,
                 "define it as `DSH_ENTRY { return &table; }`, or use DSHOST_PLUGIN");
  }
  std::erase_if(exports, is_harmless);
  if (exports.empty()) return DSH_ENTRY_NAME ", and nothing that can clash";
  std::ranges::transform(exports, exports.begin(), demangled);
  throw Failed("another library's symbol could take the place of " + some_of(exports),
               "make them static, compile with -fvisibility=hidden, or use dshost_add_plugin()");
}

std::string check_libtorch(Trials& trials) {
  const std::string stamp = trials.plugin().manifest.libtorch();
  if (!stamp.empty()) return "tied to LibTorch " + stamp;
  for (const std::string& library : needed_libraries(trials.plugin().library())) {
    if (!library.starts_with("libtorch") && !library.starts_with("libc10")) continue;
    throw Failed("it links " + library +
                     ", but its manifest names no release, so a wrong one would not be refused",
                 "include <dshost/sdk/tensor.hpp> before the manifest, or do not link LibTorch");
  }
  return "not used, so this file loads with any release";
}

}  // namespace dshost::host::check

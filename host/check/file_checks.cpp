#include <regex>

#include "host/check/checks.hpp"
#include "host/check/linkage.hpp"
#include "host/check/verdict.hpp"
#include "host/check/wording.hpp"
#include "host/error.hpp"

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
  const std::regex standard("_Z(T[ISV]|GV)?Z?N?K?(S[tabsiod]|9__gnu_cxx)");
  return contains({DSH_ENTRY_NAME, "_init", "_fini", "_edata", "_end", "__bss_start"}, symbol) ||
         std::regex_search(symbol, standard, std::regex_constants::match_continuous);
}

}  // namespace

std::string check_manifest(Trials& trials) {
  const PluginFile& file = trials.plugin();
  if (!file.problem.empty()) throw Failed(file.problem, "");
  const Manifest& manifest = file.manifest;
  if (manifest.kind == Kind::kModel && contains(reserved_commands(), manifest.name)) {
    throw Failed("`dshost " + manifest.name + "` is a command, so it cannot name this model",
                 "choose another name");
  }
  Names unexplained;
  if (manifest.help.empty()) unexplained.emplace_back("the plugin");
  for (const Option& option : manifest.options) {
    if (option.help.empty()) unexplained.push_back("--" + scoped(manifest.scope(), option.name));
  }
  if (!unexplained.empty()) {
    throw Failed("`dshost help` has nothing to say of " + some_of(unexplained),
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
  for (const std::string& library : linkage_of(trials.plugin()).libraries) {
    if (!library.starts_with("libtorch") && !library.starts_with("libc10")) continue;
    throw Failed("it links " + library +
                     ", but its manifest names no release, so a wrong one would not be refused",
                 "include <dshost/sdk/tensor.hpp> before the manifest, or do not link LibTorch");
  }
  return "not used, so this file loads with any release";
}

}  // namespace dshost::host::check

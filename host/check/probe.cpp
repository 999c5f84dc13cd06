#include "host/check/probe.hpp"

#include <dlfcn.h>

#include <cstdlib>

#include "host/base/error.hpp"
#include "host/check/inspection.hpp"
#include "host/check/linkage.hpp"
#include "host/launch/launcher.hpp"
#include "host/load/library.hpp"
#include "host/load/libtorch.hpp"

namespace dshost::host::check {
namespace {

// Loading succeeds if the program happens to have a symbol, which the next release may not.
void probe_load(const PluginFile& file) {
  load_symbol(file, DSH_ENTRY_NAME);
  void* library = ::dlopen(file.library().c_str(), RTLD_NOW | RTLD_NOLOAD);
  Names borrowed;
  for (const std::string& symbol : read_linkage(file.library()).loose_imports) {
    if (::dlsym(library, symbol.c_str()) == nullptr) borrowed.push_back(demangled(symbol));
  }
  if (!borrowed.empty()) throw UsageError("none of its libraries defines " + some_of(borrowed));
}

// Headers write their minor version into this byte, whatever the least that the plugin needs.
bool has_later_headers(const Manifest& manifest) {
  return manifest.note.header.reserved > DSH_ABI_MINOR;
}

void probe_entry(const PluginFile& file) {
  const dsh_plugin& table = load_plugin(file);
  if (table.size > DSH_PLUGIN_SIZE && !has_later_headers(file.manifest)) {
    throw UsageError("its dsh_plugin gives its size as " + std::to_string(table.size) +
                     ", where the header's is " + std::to_string(DSH_PLUGIN_SIZE));
  }
}

// An interface is named for the kind that must offer it.
std::string required_interfaces(const Manifest& manifest) {
  return "dshost." + name_of(manifest.kind) + "/1 " + (manifest.cluster ? "dshost.cluster/1 " : "");
}

void put_inspector_in(Plan& plan, const std::filesystem::path& path,
                      const Installation& installation) {
  for (Choice& choice : plan.plugins) {
    if (choice.file->path != path) continue;
    ::setenv(inspection::kLibrary, choice.file->library().c_str(), /*overwrite=*/1);
    ::setenv(inspection::kRequired, required_interfaces(choice.manifest()).c_str(), 1);
    ::setenv(inspection::kLaterHeaders, has_later_headers(choice.manifest()) ? "yes" : "no", 1);
    // The inspector needs no LibTorch, so loading it would open no part for the plugin.
    open_libtorch_for(*choice.file);
    PluginFile inspector = *choice.file;
    inspector.model_file.reset();
    inspector.path = installation.plugins / "check-inspector.private";
    choice.file = std::make_shared<const PluginFile>(std::move(inspector));
  }
}

}  // namespace

int run_probe(const std::string& program, const Names& operands, const StopSignals& signals) {
  const Installation installation = Installation::of_this_program();
  if (operands.size() > 3 && operands[0] == "run") {
    ::setenv(inspection::kFindings, operands[2].c_str(), /*overwrite=*/1);
    const Request request =
        read_request(parse_command_line({operands.begin() + 3, operands.end()}));
    return launch(program, request, signals,
                  [&](Plan& plan) { put_inspector_in(plan, operands[1], installation); });
  }
  if (operands.size() != 2 || !contains({"load", "entry"}, operands[0])) {
    throw UsageError("check-probe is a part of `dshost check`; run that");
  }
  const PluginRef file = Registry::scan(installation.core, {installation.plugins}).get(operands[1]);
  (operands[0] == "load" ? probe_load : probe_entry)(*file);
  remove_openmp_file_of(::getpid());
  ::_exit(kProbePassed);  // as a rank does, without destructors
}

}  // namespace dshost::host::check

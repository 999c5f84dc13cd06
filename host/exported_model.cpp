#include "host/exported_model.hpp"

#include <sys/utsname.h>

#include <dshost/sdk/package.hpp>
#include <fstream>
#include <iterator>
#include <sstream>

#include "host/error.hpp"
#include "host/json_error.hpp"

namespace dshost::host {
namespace {

using nlohmann::json;

Names processor_features() {
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; std::getline(processors, line);) {
    if (!line.starts_with("flags") && !line.starts_with("Features")) continue;
    std::istringstream words(line.substr(line.find(':') + 1));
    return {std::istream_iterator<std::string>(words), {}};
  }
  return {};
}

void check_processor(const Package& package, const json& processor) {
  utsname system{};
  ::uname(&system);
  if (const std::string machine = processor.at("machine"); machine != system.machine) {
    package.refuse("was compiled for " + quote(machine) + " processors, but this is " +
                   system.machine + "; export it on a machine like this one");
  }
  Names lacking = processor.at("features");
  const Names own = processor_features();
  std::erase_if(lacking, [&](const std::string& feature) { return contains(own, feature); });
  if (!lacking.empty()) {
    package.refuse("needs instructions that this processor lacks (" + join(lacking, ", ") +
                   "); export it again for a lower level, such as --cpu x86-64-v3");
  }
}

Manifest merged_manifest(const Package& package, const json& description, const Manifest& runner) {
  json merged = json::parse(runner.note.json);
  for (const char* key : {"name", "help", "defaults", "optimizers"}) {
    merged[key] = description.at(key);
  }
  // The plugin opens the file later, and must find the same one.
  for (json& option : merged.at("options")) {
    if (option.at("name") == "id") option["default"] = description.at("id");
  }
  try {
    return parse_manifest({.header = runner.note.header, .json = merged.dump()});
  } catch (const UsageError& error) {
    package.refuse(error.what());
  }
}

PluginFile read_exported_model(const std::filesystem::path& path, const PluginRef& runner) {
  const Package package(path);
  if (!runner) package.refuse("needs the plugin 'exported', which is not installed");
  if (!runner->problem.empty()) throw UsageError(runner->problem);
  const json description = package.description();
  try {
    const std::string own = runner->manifest.libtorch();
    if (const std::string libtorch = description.at("libtorch"); libtorch != own) {
      package.refuse("was exported with PyTorch " + libtorch + ", but this dshost uses LibTorch " +
                     own + "; export it again with torch==" + own);
    }
    check_processor(package, description.at("processor"));
    return {.path = path,
            .manifest = merged_manifest(package, description, runner->manifest),
            .exported = ExportedModel{.runner = runner->path,
                                      .id = description.at("id"),
                                      .device = description.at("device"),
                                      .precisions = description.at("precisions")}};
  } catch (const json::exception& error) {
    package.refuse_damaged(describe_json_error(error));
  }
}

}  // namespace

PluginFile inspect_exported_model(const std::filesystem::path& path, const PluginRef& runner) {
  try {
    return read_exported_model(path, runner);
  } catch (const UsageError& error) {
    return {.path = path, .problem = error.what(), .manifest = {.name = path.stem().string()}};
  }
}

void check_compiled_for(const PluginFile& model, const std::string& accelerator,
                        const std::string& precision) {
  const ExportedModel& exported = model.exported.value();
  // Which device a third party's accelerator offers is known only once it runs.
  if (contains({"cpu", "cuda"}, accelerator) && accelerator != exported.device) {
    throw UsageError(model.path.string() + " was compiled for " + exported.device + ", not " +
                     accelerator + "; pass --accelerator " + exported.device +
                     ", or export it again with --device " + accelerator);
  }
  if (!contains(exported.precisions, precision)) {
    throw UsageError(model.path.string() + " was compiled for --precision " +
                     either(exported.precisions) + "; export it again with --precision " +
                     precision);
  }
}

}  // namespace dshost::host

#include "host/registry/model_file.hpp"

#include <sys/utsname.h>

#include <dshost/sdk/mapped_file.hpp>
#include <dshost/sdk/package.hpp>
#include <fstream>

#include "host/base/error.hpp"
#include "host/registry/default_plugins.hpp"

namespace dshost::host {
namespace {

using nlohmann::json;

Names processor_features() {
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; std::getline(processors, line);) {
    if (!line.starts_with("flags") && !line.starts_with("Features")) continue;
    return split_words(line.substr(line.find(':') + 1));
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
  merged.emplace("options", json::array());
  for (json& option : merged.at("options")) {
    if (option.at("name") == "id") option["default"] = description.at("id");
  }
  try {
    return parse_manifest({.header = runner.note.header, .json = merged.dump()});
  } catch (const UsageError& error) {
    package.refuse(error.what());
  }
}

PluginFile read_package(const std::filesystem::path& path, const PluginRef& runner) {
  const Package package(path);
  if (!runner)
    package.refuse("needs the plugin " + quote(kPackageRunner) + ", which is not installed");
  if (!runner->problem.empty()) throw UsageError(runner->problem);
  const json description = package.description();
  try {
    const std::string own = runner->manifest.libtorch();
    if (const std::string libtorch = description.at("libtorch"); libtorch != own) {
      package.refuse("was exported with PyTorch " + libtorch + ", but this dshost uses LibTorch " +
                     own + "; export it again with torch==" + own);
    }
    check_processor(package, description.at("processor"));
    const std::string id = description.at("id");
    const ModelFile::Target target{description.at("device"), description.at("precisions")};
    return {.path = path,
            .manifest = merged_manifest(package, description, runner->manifest),
            .model_file = ModelFile{runner->path, runner->manifest.name + " " + id, id, target}};
  } catch (const json::exception& error) {
    package.refuse_damaged(describe_json_error(error));
  }
}

// The host cannot read the format, so the runner's manifest stands as it is. A routine's file is
// code that people go on editing, and the routine itself says what a resume must find unchanged.
PluginFile read_other_format(const std::filesystem::path& path, const PluginFile& runner) {
  Manifest manifest = runner.manifest;
  const std::string name = path.filename();
  const size_t end = name.rfind(manifest.opens) + manifest.opens.size();
  const MappedFile file(path.parent_path() / name.substr(0, end));
  const std::string hash = hash_text(file.text());
  const std::string identity =
      manifest.routine ? manifest.name : manifest.name + " " + hash + name.substr(end);
  if (const std::string stem = lower(name.substr(0, name.find('.')));
      manifest.routine && is_plugin_name(stem)) {
    manifest.name = stem;
  }
  return {.path = path, .manifest = manifest, .model_file = ModelFile{runner.path, identity, hash}};
}

}  // namespace

bool names_a_file(std::string_view reference, const std::string& suffix) {
  const size_t colon = reference.rfind(':');
  const bool has_name =
      colon != std::string_view::npos && reference.find('/', colon) == std::string_view::npos;
  return reference.ends_with(suffix) || (has_name && reference.substr(0, colon).ends_with(suffix));
}

PluginFile inspect_model_file(const std::string& reference, const PluginRef& runner) {
  const std::filesystem::path path = absolute_path(reference);
  try {
    return is_package(reference) ? read_package(path, runner) : read_other_format(path, *runner);
  } catch (const std::runtime_error& error) {
    return {.path = path, .problem = error.what(), .manifest = {.name = path.stem().string()}};
  }
}

void check_compiled_for(const PluginFile& model, const Manifest& accelerator,
                        const std::string& precision) {
  const ModelFile::Target& target = model.model_file.value().compiled_for.value();
  // If the manifest does not name the device, it is known only once the accelerator runs.
  if (!accelerator.device.empty() && accelerator.device != target.device) {
    throw UsageError(model.path.string() + " was compiled for " + target.device + ", not " +
                     accelerator.device + "; pass --accelerator " + target.device +
                     ", or export it again with --device " + accelerator.device);
  }
  if (!contains(target.precisions, precision)) {
    throw UsageError(model.path.string() + " was compiled for --precision " +
                     either(target.precisions) + "; export it again with --precision " + precision);
  }
}

}  // namespace dshost::host

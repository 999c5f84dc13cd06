#include "host/pack/pack.hpp"

#include <unistd.h>

#include <boost/program_options/parsers.hpp>
#include <boost/program_options/variables_map.hpp>
#include <dshost/sdk/run_layout.hpp>
#include <sstream>

#include "core/job/kept_plugins.hpp"
#include "core/job/version.hpp"
#include "core/store/durable_file.hpp"
#include "core/store/layout.hpp"
#include "core/store/pack.hpp"
#include "host/base/error.hpp"
#include "host/base/log.hpp"
#include "host/ckpt/ckpt_command.hpp"
#include "host/config/copied_run.hpp"
#include "host/config/request.hpp"
#include "host/pack/trained_model.hpp"
#include "host/registry/plugin_hash.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;
namespace po = boost::program_options;
using nlohmann::json;

// Those of the core's settings that decide what an evaluation gives.
constexpr std::array kCoreSettings{"seed", "precision", "batch-size", "data.frames"};

constexpr const char* kUsage =
    R"(Writes a trained C++ model as one folder, with its plugin, weights, settings, metrics and
saved state, such as a vocabulary. Give the folder as MODEL to evaluate it or to train it
further, or call it from your own program through libdshost-infer.

Usage:
  dshost pack RUN -o DIR [OPTION...]    RUN is a run directory, a checkpoint or a packed model

By default the weights are those of the best checkpoint, or else the latest ones.

Options:
)";

struct Order {
  std::string source;
  std::string target;
  std::string resume = "auto";
  std::string model;
  Names plugin_dirs;
};

po::options_description flags_for(Order& order) {
  po::options_description flags(/*line_length=*/100);
  flags.add_options()                                                                   //
      ("output,o", po::value(&order.target)->value_name("DIR"), "The folder to write")  //
      ("resume", po::value(&order.resume)->value_name("WHICH"),                         //
       "Pack this checkpoint's weights: best, last or a path")                          //
      ("model", po::value(&order.model)->value_name("FILE"),                            //
       "Pack this .so file, in place of the one that trained the weights")              //
      ("plugin-dir", po::value(&order.plugin_dirs)->value_name("DIR"),                  //
       "Search this folder for plugins first; repeatable");
  return flags;
}

Order read_order(const Names& arguments) {
  Order order;
  po::options_description flags = flags_for(order);
  flags.add_options()("run", po::value(&order.source));
  try {
    po::variables_map values;
    po::store(po::command_line_parser(arguments)
                  .options(flags)
                  .positional(po::positional_options_description().add("run", 1))
                  .run(),
              values);
    po::notify(values);
  } catch (const po::error& error) {
    throw UsageError(std::string(error.what()) + "; see `dshost pack --help`");
  }
  if (order.source.empty() || order.target.empty()) {
    throw UsageError("usage: dshost pack RUN -o DIR; see `dshost pack --help`");
  }
  return order;
}

// The plugins that the settings name, as the run's config.json would.
Layer plugins_of(const TrainedModel& trained) {
  if (!trained.settings.value("model", json()).is_string()) {
    throw UsageError((trained.run / kConfigFile).string() + " is missing or names no model");
  }
  Layer layer{.source = Source::kFile,
              .origin = trained.run / kConfigFile,
              .folder = trained.run,
              .model = trained.settings.at("model"),
              .plugins = trained.settings.value("plugin", Names()),
              .plugin_dirs = trained.settings.value("plugin-dir", Names())};
  drop_missing_plugin_folders(layer);
  return layer;
}

// The build that trained the weights if the run has kept it, and else the one that is there now.
PluginRef trained_build(const std::string& kind, const TrainedModel& trained,
                        const Registry& registry, const std::function<PluginRef()>& present) {
  json build;
  for (const json& each : trained.facts.at("plugins")) {
    if (each.at("kind") == kind) build = each;
  }
  if (build.is_null()) return present();
  PluginRef file = registry.find(kept_plugin(trained.run, build.at("name"), build.at("hash")));
  if (!file->problem.empty()) file = present();
  if (!file) file = registry.get(build.at("name"));
  if (hash_of_build(*file) != build.at("hash").get<std::string>()) {
    report(DSH_LOG_WARNING,
           file->path.string() +
               " has been rebuilt since these weights were trained; packing it as it is now");
  }
  return file;
}

PluginRef find_data_plugin(const Layer& layer, const Registry& registry) {
  for (const std::string& reference : layer.plugins) {
    PluginRef file = registry.find(reference);
    if (file && file->problem.empty() && file->manifest.kind == Kind::kData) return file;
  }
  return nullptr;
}

// It follows links, of which a folder in Hugging Face's cache consists.
void copy_tree(const fs::path& from, const fs::path& to) {
  if (!fs::is_directory(from)) return store::copy_contents(from, to);
  fs::create_directory(to);
  for (const fs::path& entry : fs::directory_iterator(from))
    copy_tree(entry, to / entry.filename());
  store::sync_path(to);
}

class Packer {
 public:
  Packer(const TrainedModel& trained, fs::path folder)
      : trained_(trained), folder_(std::move(folder)) {
    pack_.update({{"format", store::kPackFormat},
                  {"dshost", kVersion},
                  {"data_plugin", nullptr},
                  {"settings", json::object()},
                  {"data", json::object()},
                  {"paths", json::object()}});
    for (const char* key : kCoreSettings) {
      if (trained.settings.contains(key)) pack_["settings"][key] = trained.settings.at(key);
    }
  }

  void add_model(const PluginFile& file) { pack_["model"] = add_plugin(file, /*copies=*/true); }

  void add_data_plugin(const PluginFile& file) {
    pack_["data_plugin"] = add_plugin(file, /*copies=*/!is_shipped(file));
  }

  void finish() {
    write_weights(trained_.weights, trained_.settings, folder_ / kModelFile);
    pack_["files"] = store::list_pack_files(folder_);
    store::write_file(folder_ / store::kPackFile,
                      pack_.dump(2, ' ', false, json::error_handler_t::replace) + "\n");
    store::sync_path(folder_);
  }

 private:
  json add_plugin(const PluginFile& file, bool copies) {
    const Manifest& manifest = file.manifest;
    for (const Option& option : manifest.options) {
      add_setting(scoped(manifest.scope(), option.name), option);
    }
    const std::string name = manifest.name + (file.model_file ? manifest.opens : ".so");
    if (copies) store::copy_contents(file.path, folder_ / name);
    return {{"name", manifest.name},
            {"version", version_of(file)},
            {"hash", hash_of_build(file)},
            {"libtorch", manifest.libtorch()},
            {"file", copies ? json(name) : json()}};
  }

  void add_setting(const std::string& key, const Option& option) {
    if (!trained_.settings.contains(key)) return;
    const json& value = trained_.settings.at(key);
    if (!option.packed || value.is_null()) {
      pack_[option.type == OptionType::kPath ? "data" : "settings"][key] = value;
      return;
    }
    const fs::path source = value.get<std::string>();
    if (!fs::exists(source)) {
      throw UsageError("cannot pack " + source.string() + ", which the run used as --" + key +
                       ", since it no longer exists");
    }
    if (fs::is_directory(source) &&
        store::stays_inside(folder_.lexically_relative(fs::canonical(source)).string())) {
      throw UsageError("-o cannot be inside the folder of --" + key +
                       ", which is copied into the packed model");
    }
    const fs::path name = fs::is_directory(source) ? fs::path(key) : key / source.filename();
    fs::create_directory(folder_ / key);
    copy_tree(source, folder_ / name);
    pack_["paths"][key] = name.string();
  }

  const TrainedModel& trained_;
  fs::path folder_;
  json pack_ = trained_.facts;
};

// The folder appears whole or not at all.
void write_pack(const TrainedModel& trained, const PluginFile& model, const PluginRef& data,
                const fs::path& target) {
  const fs::path staging = target.parent_path() / ("." + target.filename().string() + ".packing-" +
                                                   std::to_string(::getpid()));
  store::make_directories(staging);
  try {
    Packer packer(trained, staging);
    packer.add_model(model);
    if (data) packer.add_data_plugin(*data);
    packer.finish();
    store::move_path(staging, target);
    store::sync_path(target.parent_path());
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove_all(staging, ignored);
    throw;
  }
}

}  // namespace

std::string pack_help() {
  Order unused;
  std::ostringstream text;
  text << kUsage << flags_for(unused);
  return text.str();
}

Names pack_flag_names() {
  Order unused;
  const po::options_description flags = flags_for(unused);
  Names names;
  for (const auto& flag : flags.options()) names.push_back(flag->long_name());
  return names;
}

std::string pack_model(const Names& arguments) {
  if (contains(arguments, "--help") || contains(arguments, "-h")) return pack_help();
  const Order order = read_order(arguments);
  const fs::path target = fs::weakly_canonical(absolute_path(order.target));
  if (fs::exists(target) && !(fs::is_directory(target) && fs::is_empty(target))) {
    throw UsageError(order.target + " exists already; choose another folder, or remove it first");
  }
  const TrainedModel trained =
      find_trained_model(absolute_path(order.source), ResumeFrom(order.resume));

  Layer layer = plugins_of(trained);
  CommandLine line;
  for (const Names& folders : {order.plugin_dirs, layer.plugin_dirs}) {
    for (const std::string& folder : folders) line.flags.push_back({"plugin-dir", folder});
  }
  const Registry registry = plugins_in_reach(line);
  const auto present_model = [&] {
    relocate_plugins(layer, registry);
    return registry.get(layer.model.value(), Kind::kModel);
  };
  const PluginRef model = order.model.empty()
                              ? trained_build("model", trained, registry, present_model)
                              : registry.get(order.model, Kind::kModel);
  if (model->manifest.routine) {
    throw UsageError(
        "a Python model cannot be packed, since it needs its interpreter and its code; `dshost "
        "ckpt export` writes its weights for load_state_dict");
  }
  const PluginRef data =
      trained_build("data", trained, registry, [&] { return find_data_plugin(layer, registry); });

  write_pack(trained, *model, data, target);
  return "Packed " + quote(model->manifest.name) + " with " + trained.which + " of step " +
         trained.facts.at("step").dump() + " in " + order.target + "\n";
}

}  // namespace dshost::host

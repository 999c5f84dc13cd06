#include "host/infer/predictor.hpp"

#include <dlfcn.h>
#include <dshost/run.h>
#include <link.h>

#include <map>

#include "core/store/pack.hpp"
#include "host/base/error.hpp"
#include "host/base/json_file.hpp"
#include "host/config/packed_model.hpp"
#include "host/infer/shared_accelerator.hpp"
#include "host/load/job_plugin.hpp"
#include "host/registry/default_plugins.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// Building a model seeds LibTorch's one generator, and the first opening sets up the process.
std::mutex building;

Installation find_installation() {
  Dl_info own{};
  ::dladdr(&building, &own);
  Installation installation =
      Installation::at(fs::canonical(own.dli_fname).parent_path().parent_path());
  // A process can have only one LibTorch, so the program's own goes first.
  link_map* loaded = nullptr;
  if (void* torch = ::dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
      torch != nullptr && ::dlinfo(torch, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) == 0) {
    installation.loaded_libtorch = fs::absolute(loaded->l_name).parent_path();
  }
  return installation;
}

// From the folder and the caller's settings alone: no site's defaults, and no search path. It
// puts the folder's pack.json into `pack`.
Plan plan_calls(const fs::path& folder, const Names& settings, json& pack) {
  if (!store::is_pack(folder)) {
    throw UsageError(folder.string() +
                     (fs::exists(folder) ? " is not a packed model" : " does not exist") +
                     "; `dshost pack RUN -o DIR` makes one");
  }
  Layer flags{.model = fs::absolute(folder)};
  for (const std::string& setting : settings) {
    const size_t equals = setting.find('=');
    if (equals == std::string::npos) {
      throw UsageError("the setting " + quote(setting) + " is not of the form NAME=VALUE");
    }
    flags.assignments.push_back({setting.substr(0, equals), setting.substr(equals + 1)});
  }
  // That option replaces the allocator of the whole process, so the caller must ask for it.
  Layer defaults{.source = Source::kFile,
                 .assignments = {{"accelerator", kCpuAccelerator}, {"cpu.keep-memory", "false"}},
                 .plugins = {kOneRankStrategy}};

  const std::scoped_lock lock(building);
  static const Installation& installation = Installation::of_this_program() = find_installation();
  Request request{.line = {.command = "predict"},
                  .layers = Layers({std::move(defaults)}, std::move(flags)),
                  .registry = Registry::scan(installation.core, {installation.plugins})};
  pack = open_packed_model(request.layers, request.registry, /*trains=*/false);
  Plan plan = make_plan(request, Machine::probe());
  if (plan.plugins.front().manifest().name != kCpuAccelerator) {
    throw UsageError("this library runs models on the CPU only; `dshost predict` can use a GPU");
  }
  return plan;
}

// The folder's files have just been verified against the checksums in `pack`.
std::string hash_in(const json& pack, const PluginFile& file) {
  const bool is_packed_library = file.manifest.kind == Kind::kModel && !file.model_file;
  if (!is_packed_library) return hash_of_build(file);
  return pack.at("files").at(pack.at("model").at("file").get<std::string>()).at("xxh3");
}

// The loader takes a path that it knows for the library that it has, though a newer model may have
// taken the folder's place. So each further build at one path gets another spelling of it.
Choice under_a_fresh_name(Choice choice, const std::string& hash) {
  static std::map<fs::path, Names> builds_by_path;
  PluginFile file = *choice.file;
  if (file.model_file) return choice;
  Names& builds = builds_by_path[file.path];
  if (!contains(builds, hash)) builds.push_back(hash);
  for (auto build = builds.begin(); *build != hash; ++build) {
    file.path = file.path.parent_path() / "." / file.path.filename();
  }
  choice.file = std::make_shared<const PluginFile>(std::move(file));
  return choice;
}

}  // namespace

Predictor::Predictor(const fs::path& folder, const Names& settings)
    : plan_(plan_calls(folder, settings, pack_)),
      description_(pack_.dump(2) + "\n"),
      reads_its_folder_(plan_.plugins.at(1).file->model_file || !pack_.at("paths").empty()) {
  {
    const std::scoped_lock lock(building);
    plugins_.push_back(shared_accelerator(plan_));
    open_ = reinterpret_cast<OpenModel*>(load_symbol(*plan_.core, kOpenModelName));
    for (const Choice& choice : plan_.plugins) {
      const Kind kind = choice.manifest().kind;
      if (kind != Kind::kModel && kind != Kind::kStrategy) continue;
      const std::string hash = hash_in(pack_, *choice.file);
      plugins_.push_back(load_job_plugin(under_a_fresh_name(choice, hash), hash));
    }
  }
  idle_.push_back(add_copy());
}

// A newer model in the folder's place must not lend its files to this one's weights.
bool Predictor::can_add_copy() const {
  return !reads_its_folder_ ||
         read_object(fs::path(plan_.settings.text("init-from")) / store::kPackFile) == pack_;
}

CalledModel* Predictor::add_copy() {
  const std::scoped_lock lock(building);
  auto copy = std::make_unique<Copy>(plan_.settings);
  const fs::path folder = plan_.settings.text("init-from");
  Job& job = copy->job = {.command = DSH_PREDICT,
                          .settings = json::parse(plan_.settings.job_json()),
                          .run_dir = folder,
                          .output_dir = folder,
                          .output_name = folder,
                          .plugins = plugins_,
                          .host = &copy->tables.emplace_back(copy->context, kOwnName, ""),
                          .services = &copy->context.services,
                          .status = &copy->status,
                          .stop_signal = &copy->stop_signal};
  // LibTorch's number of threads is the program's, unless it has asked for another.
  if (!copies_.empty() || plan_.settings.find("threads")->origin.empty()) {
    job.settings["threads"] = nullptr;
  }
  for (JobPlugin& plugin : job.plugins) {
    plugin.host = &copy->tables.emplace_back(copy->context, plugin.name, plugin.scope);
  }
  copy->model = copies_.empty() ? std::unique_ptr<CalledModel>(open_(job))
                                : copies_.front()->model->replicate(job);
  return copies_.emplace_back(std::move(copy))->model.get();
}

std::unique_ptr<CalledModel, Predictor::Return> Predictor::borrow() {
  std::unique_lock lock(idle_mutex_);
  if (idle_.empty()) {
    lock.unlock();  // since other calls must not wait for the disk
    if (can_add_copy()) return {add_copy(), {this}};
    lock.lock();
  }
  has_idle_.wait(lock, [&] { return !idle_.empty(); });
  CalledModel* model = idle_.back();
  idle_.pop_back();
  return {model, {this}};
}

void Predictor::Return::operator()(CalledModel* model) const {
  const std::scoped_lock lock(owner->idle_mutex_);
  owner->idle_.push_back(model);
  owner->has_idle_.notify_one();
}

}  // namespace dshost::host

#include "tests/unit/core/tiny_run.hpp"

#include <cstdlib>

#include "core/loop/session.hpp"
#include "core/store/layout.hpp"
#include "tests/unit/core/tiny_plugins.hpp"

struct dsh_error {
  int32_t kind;
  std::string message;
};

namespace dshost {
namespace {

using nlohmann::json;

json number_or_null(std::optional<int64_t> number) { return number ? json(*number) : json(); }

const TinyHost& own(const dsh_host* host) { return *static_cast<const TinyHost*>(host); }

dsh_host host_table() {
  return {.size = DSH_HOST_SIZE,
          .make_error = [](int32_t kind, const char* text) { return new dsh_error{kind, text}; },
          .error_kind = [](const dsh_error* error) { return error->kind; },
          .error_message = [](const dsh_error* error) { return error->message.c_str(); },
          .free_error = [](dsh_error* error) { delete error; },
          .log = [](const dsh_host* host, int32_t,
                    const char* text) { own(host).run->log.append(text).append("\n"); },
          .settings_json = [](const dsh_host*) { return "{}"; },
          .get_service = [](const dsh_host* host, const char* id) -> const void* {
            const auto found = own(host).services->find(id);
            return found == own(host).services->end() ? nullptr : found->second;
          }};
}

}  // namespace

TinyRun::TinyRun()
    : config{.model = {.optimizers = {{.rate = 0.1}}, .losses = {"loss"}},
             .data = {.batch_size = 4},
             .loop = {.limits = {.epochs = 2}, .log_every = 100},
             .start = {.resume = ResumeFrom()}} {
  std::string path = std::filesystem::temp_directory_path() / "dshost-tiny-XXXXXX";
  if (::mkdtemp(path.data()) == nullptr) throw std::runtime_error("cannot make " + path);
  directory = path;
}

TinyRun::~TinyRun() { std::filesystem::remove_all(directory); }

int TinyRun::fit() {
  Services services;
  RankStatus status;
  const std::atomic<int32_t> no_signal{0};
  TinyHost host{host_table(), this, &services};
  const Job job{.command = DSH_FIT,
                .settings = {{"threads", 1},
                             {"max-steps", number_or_null(config.loop.limits.steps)},
                             {"max-epochs", number_or_null(config.loop.limits.epochs)}},
                .result_settings = {{"global-batch-size", nullptr}, {"data.frames", nullptr}},
                .run_dir = directory,
                .output_dir = directory,
                .output_name = directory,
                .plugins = tiny_plugins(host),
                .host = &host,
                .services = &services,
                .status = &status,
                .stop_signal = &no_signal};
  Session session(job, config);
  const auto keep_state = c10::make_scope_exit([&] {
    session.writer.finish_quietly();
    state = session.progress.state;
  });
  return session.run();
}

void TinyRun::request_at(int32_t event, int64_t step, uint32_t bits, int32_t from) {
  listeners.emplace_back([=](const dsh_event& happened, const dsh_run& run) {
    if (happened.type == event && run.progress->step == step) run.request(&run, bits, from);
  });
}

std::vector<int64_t> TinyRun::checkpoints() const {
  std::vector<int64_t> steps;
  for (const auto& [step, path] : store::find_steps(directory / kCheckpointsFolder))
    steps.push_back(step);
  return steps;
}

std::vector<double> TinyRun::series(const std::string& metric) const {
  std::vector<double> values;
  for (const Row& row : rows) {
    if (row.contains(metric)) values.push_back(row.at(metric));
  }
  return values;
}

}  // namespace dshost

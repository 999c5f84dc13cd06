// Logs a run to an MLflow server. The training thread only writes the journal.
#include <dshost/media.h>
#include <dshost/replica.h>

#include <dshost/sdk/courier.hpp>
#include <dshost/sdk/directory.hpp>
#include <dshost/sdk/plugin.hpp>
#include <dshost/sdk/run_layout.hpp>
#include <dshost/sdk/state.hpp>
#include <random>
#include <unordered_map>

#include "names.hpp"
#include "sender.hpp"

namespace dshost::mlflow {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr Courier::Seconds kGatherFor{1};
constexpr Courier::Seconds kWaitAfterFailure{5};

json describe(const dsh_media_item& item) {
  const dsh_histogram& histogram = *item.histogram;
  const size_t buckets = histogram.bucket_count;
  return {
      {"name", item.name},
      {"step", item.step},
      {"edges", std::vector(histogram.edges, histogram.edges + buckets + (buckets > 0 ? 1 : 0))},
      {"counts", std::vector(histogram.counts, histogram.counts + buckets)},
      {"non_finite", histogram.non_finite}};
}

class Mlflow : public Plugin {
 public:
  explicit Mlflow(Host host) : Plugin(host) {
    on(DSH_EVENT_RUN_END, [this](const dsh_event& event) {
      finish((event.flags & DSH_FLAG_SUSPENDED) != 0 ? "KILLED" : "FINISHED");
    });
    if (run().rank != 0) return;
    server_.emplace(find_access(host.option<Text>("uri")));
    on(DSH_EVENT_LOAD,
       [this](const dsh_event& event) { load(State(this->host(), event, DSH_STATE_INCIDENTAL)); });
    on(DSH_EVENT_RUN_START, [this](const dsh_event& event) { start(event.flags); });
    on(DSH_EVENT_METRICS, [this](const dsh_event& row) { log_row(row); });
    on(DSH_EVENT_SAVE,
       [this](const dsh_event& event) { save(State(this->host(), event, DSH_STATE_INCIDENTAL)); });
    on(DSH_EVENT_FAILURE, [this](const dsh_event&) { fail(); });
  }

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_media_sink kSink{.size = DSH_MEDIA_SINK_SIZE,
                                          .kinds = [](void*) { return DSH_MEDIA_ALL_KINDS; },
                                          .receive = forward<&Mlflow::receive>};
    static constexpr dsh_replica kReplica{.size = DSH_REPLICA_SIZE,
                                          .catch_up = forward<&Mlflow::catch_up>};
    if (id == DSH_MEDIA_SINK) return &kSink;
    return id == DSH_REPLICA ? &kReplica : Plugin::find_interface(id);
  }

 private:
  struct Mailbox {
    std::mutex mutex;
    Status status;
  };

  void load(const State& state) {
    saved_run_ = state.get_bytes("run").value_or("");
    state.get("length", saved_length_);
  }

  void save(const State& state) const {
    state.put_bytes("run", journal_->run_id());
    state.put("length", writer_->length());
  }

  // An evaluation is a run of its own, each time: it may be of other weights or other data.
  void open_journal() {
    std::string id;
    if (run().command == DSH_FIT) {
      std::ifstream(files_ / kRunIdFile) >> id;
    } else {
      id = "evaluation-" + std::to_string(now_ms()) + "-" + std::to_string(std::random_device()());
    }
    journal_.emplace(files_, id);
  }

  void start(uint32_t flags) {
    open_journal();
    const int64_t step = run().progress->step;
    std::optional<uint64_t> length;
    if (saved_run_ == journal_->run_id()) length = saved_length_;
    if ((flags & DSH_FLAG_RESUMED) == 0) length = 0;
    writer_.emplace(*journal_, step, length);
    if (length != writer_->length()) import_history(step);
    log_settings();
    dispatch_courier();
  }

  void log_settings() {
    const dsh_host& table = host().table();
    writer_->append(run().progress->step, "settings", json::parse(table.settings_json(&table)));
  }

  // What the run did without this plugin, or lost from the journal, is in the logger's file.
  void import_history(int64_t last_step) {
    int64_t known = -1;
    journal_->read(0, [&](const json& record, uint64_t) {
      if (record.contains("metrics")) known = record["step"];
      return true;
    });
    std::ifstream rows(files_ / "metrics.jsonl");
    for (std::string line; std::getline(rows, line);) {
      const json row = json::parse(line, nullptr, /*allow_exceptions=*/false);
      if (!row.contains("step") || row["step"] <= known || row["step"] > last_step) continue;
      json metrics = json::object();
      for (const auto& [name, value] : row.items()) {
        if (name == "step" || (name == "epoch" && !row.contains("lr"))) continue;
        metrics[key_of(name, row["step"])] = from_real(to_real(value));
      }
      writer_->append(row["step"], "metrics", std::move(metrics));
    }
  }

  // A run stays in its experiment unless another is named.
  void choose_experiment(Delivery& delivery) const {
    Text name = host().option<Text>("experiment");
    if (!name) name = environment("MLFLOW_EXPERIMENT_NAME");
    if (name) {
      delivery.experiment = *name;
      delivery.experiment_id.clear();
      return;
    }
    delivery.experiment_id = environment("MLFLOW_EXPERIMENT_ID").value_or(delivery.experiment_id);
    if (delivery.experiment.empty()) {
      delivery.experiment = fs::path(host().setting<std::string>("model")).stem();
    }
  }

  [[nodiscard]] std::string default_run_name() const {
    const bool is_in_a_run = run_path_ != host().setting<std::string>("run-dir");
    return (is_in_a_run ? run_path_.parent_path().filename() : "") / run_path_.filename();
  }

  void dispatch_courier() {
    Delivery delivery = journal_->delivery();
    choose_experiment(delivery);
    delivery.run_name = host().option<Text>("run-name").value_or(default_run_name());
    journal_->record(delivery);

    Sender sender(
        *std::exchange(server_, std::nullopt), *journal_,
        [host = host()](const std::string& text) { host.info(text); },
        [host = host()](const std::string& text) { host.warn(text); });
    const auto errand = [sender, mailbox = mailbox_](const std::stop_token& stop) mutable {
      std::unique_lock lock(mailbox->mutex);
      const Status status = mailbox->status;
      lock.unlock();
      return sender.send_some(status, stop);
    };
    courier_.emplace(host(), "MLflow", errand, kGatherFor);
  }

  const std::string& key_of(const std::string& name, int64_t step) {
    const auto [entry, is_new] = keys_.try_emplace(name);
    if (is_new) entry->second = key_for(name);
    if (is_new && entry->second != name) writer_->append(step, "names", {{entry->second, name}});
    return entry->second;
  }

  void log_row(const dsh_event& row) {
    const int64_t step = run().progress->step;
    json metrics = json::object();
    if (row.split == DSH_SPLIT_TRAIN) metrics["epoch"] = run().progress->epoch;
    for (uint64_t i = 0; i < row.metric_count; ++i) {
      metrics[key_of(row.metric_names[i], step)] = from_real(row.metric_values[i]);
    }
    writer_->append(step, "metrics", std::move(metrics));
    courier_->wake();
  }

  void receive(const dsh_media_item* item) {
    if (!courier_) return;  // logged after this plugin heard of the run's end
    const bool by_rank = item->from == DSH_MEDIA_EVERY_RANK;
    const std::string rank = by_rank ? "/rank-" + std::to_string(item->rank) : "";
    if (item->kind == DSH_MEDIA_SCALAR) {
      const std::string& key = key_of(item->name + rank, item->step);
      writer_->append(item->step, "metrics", {{key, from_real(item->value)}});
    } else if (item->kind == DSH_MEDIA_HISTOGRAM) {
      const std::string file = "/step-" + std::to_string(item->step) + ".json";
      writer_->append_artifact(item->step, "histograms/" + folder_for(item->name) + rank + file,
                               describe(*item).dump());
    } else {
      writer_->append_artifact(item->step, std::string("media/") + item->file_name,
                               {item->data, item->length});
    }
    courier_->wake();
  }

  void set_status(const char* word) {
    const std::scoped_lock lock(mailbox_->mutex);
    mailbox_->status = {word, now_ms()};
  }

  void finish(const char* status) {
    set_status(status);
    if (const auto shortfall = deliver_last(host(), courier_, wait_)) {
      host().warn("MLflow lacks some of this run: " + *shortfall +
                  "\nThe next resume sends the rest, and so does `dshost-mlflow RUN_DIR`, for " +
                  run_path_.string());
    }
  }

  void fail() {
    if (!courier_) return;
    set_status("FAILED");
    courier_->hurry(std::min(wait_, kWaitAfterFailure));
    courier_->has_ended(kWaitAfterFailure);
  }

  // A run that did any of its steps without this plugin gets its whole history now.
  void catch_up() {
    set_status("FINISHED");
    if (run().rank == 0) {
      open_journal();
      writer_.emplace(*journal_, INT64_MAX, std::nullopt);
      if (writer_->length() == 0) log_settings();
      import_history(INT64_MAX);
      dispatch_courier();
    }
    finish("FINISHED");
  }

  fs::path run_path_ = run().directory;  // only names the run
  fs::path files_ = output_directory(host());
  Courier::Seconds wait_{host().option<double>("wait")};
  std::string saved_run_;
  uint64_t saved_length_ = 0;
  std::unordered_map<std::string, std::string> keys_;
  std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();

  // On rank 0 only.
  std::optional<Server> server_;  // until the courier takes it
  std::optional<Journal> journal_;
  std::optional<JournalWriter> writer_;
  std::optional<Courier> courier_;
};

}  // namespace
}  // namespace dshost::mlflow

DSHOST_PLUGIN(dshost::mlflow::Mlflow, {
  "name": "mlflow", "kind": "callback", "help": "Logs settings, metrics and media to an MLflow server",
  "files": [{"path": "mlflow", "kind": "outbox"}],
  "options": [
    {"name": "uri", "type": "address",
     "help": "The tracking server's URL; by default MLFLOW_TRACKING_URI",
     "credentials": "Set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and _PASSWORD"},
    {"name": "experiment", "type": "string",
     "help": "The experiment; by default MLFLOW_EXPERIMENT_NAME or _ID, or the model's name"},
    {"name": "run-name", "type": "string",
     "help": "The run's name in MLflow; by default the run directory's name"},
    {"name": "wait", "type": "duration", "default": 30, "min": 0, "max": 1e7,
     "help": "Seconds that the exit waits for data that has not been sent yet"}
  ]
});

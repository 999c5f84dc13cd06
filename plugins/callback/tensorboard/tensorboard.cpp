// Writes rank 0's event files. Nothing that goes wrong with them fails the run.
#include <dshost/directory.h>

#include <array>
#include <chrono>
#include <dshost/sdk/media.hpp>
#include <dshost/sdk/state.hpp>
#include <nlohmann/json.hpp>

#include "event_file.hpp"
#include "event_folder.hpp"
#include "events.hpp"

namespace dshost::tensorboard {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr uint64_t kMostBytesHeld = uint64_t{64} << 20;

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

class TensorBoard : public MediaSink {
 public:
  explicit TensorBoard(Host host) : MediaSink(host) {
    if (run().rank != 0) return;
    on(DSH_EVENT_LOAD,
       [this](const dsh_event& event) { load(State(this->host(), event, DSH_STATE_INCIDENTAL)); });
    on(DSH_EVENT_RUN_START,
       [this](const dsh_event& event) { start((event.flags & DSH_FLAG_RESUMED) != 0); });
    on(DSH_EVENT_METRICS, [this](const dsh_event& row) { record(row); });
    on(DSH_EVENT_SAVE,
       [this](const dsh_event& event) { save(State(this->host(), event, DSH_STATE_INCIDENTAL)); });
    on(DSH_EVENT_RUN_END, [this](const dsh_event& event) {
      if ((event.flags & DSH_FLAG_SUSPENDED) == 0) write_outcome(true);
      report_losses();
    });
    on(DSH_EVENT_FAILURE, [this](const dsh_event&) {
      if (events_) write_outcome(false);
    });
  }

  void receive(const dsh_media_item& item) override {
    if (events_->bytes_held() > kMostBytesHeld) {
      ++media_lost_;
      return;
    }
    write(media_event(tag_for(name_with_rank(item), item.kind), item));
  }

 private:
  void start(bool resumed) {
    // An evaluation of a training run writes to a folder in that run's directory.
    const auto& directory = host().service<dsh_directory>(DSH_DIRECTORY);
    is_part_of_a_run_ = std::string_view(directory.run) != directory.output;
    fs::path path = fs::path(directory.run) / "tensorboard";
    if (is_part_of_a_run_) path /= fs::path(run().directory).filename();

    const EventFolder folder(path);
    try {
      if (resumed) {
        folder.rewind(mark_, run().progress->step);
      } else {
        folder.clear();
      }
    } catch (const std::exception& error) {
      host().warn("TensorBoard may show an earlier run's events beside this run's: " +
                  std::string(error.what()));
    }
    if (!is_part_of_a_run_) {
      // In a file of their own, since TensorBoard keeps the first settings that it reads.
      settings_.emplace(folder.settings_file());
      settings_->add(version_event(now()));
      settings_->add(hparams_event(now(), hyperparameters()));
    }
    events_.emplace(folder.next_file(now()));
    events_->add(version_event(now()));
    write(restart_event({now(), resumed ? run().progress->step + 1 : 0}));
  }

  [[nodiscard]] json hyperparameters() const {
    json settings = json::parse(host().table().settings_json(&host().table()));
    settings.erase("run-dir");
    return settings;
  }

  void record(const dsh_event& row) {
    std::vector<std::pair<std::string, double>> values;
    values.reserve(row.metric_count + 1);
    for (uint64_t i = 0; i < row.metric_count; ++i) {
      values.emplace_back(tag_for(row.metric_names[i], DSH_MEDIA_SCALAR), row.metric_values[i]);
    }
    if (row.split == DSH_SPLIT_TRAIN) {
      values.emplace_back(tag_for("epoch", DSH_MEDIA_SCALAR), run().progress->epoch);
    }
    write(scalars_event({now(), run().progress->step}, values));
  }

  // TensorBoard shows one kind of value under a tag: the first that it meets.
  std::string tag_for(std::string name, int32_t kind) {
    while (kinds_of_tags_.try_emplace(name, kind).first->second != kind) {
      name += std::array{"/text", "/image", "/audio", "/histogram", "/scalar"}.at(kind);
    }
    return name;
  }

  void write_outcome(bool succeeded) {
    if (!is_part_of_a_run_) write(outcome_event({now(), run().progress->step}, succeeded));
  }

  void write(std::string_view event) {
    events_->add(event);
    flush();
  }

  void flush() {
    std::error_code error = settings_ ? settings_->flush() : std::error_code();
    if (const std::error_code other = events_->flush()) error = other;
    if (!error || std::exchange(has_warned_, true)) return;
    host().warn("cannot write to " + events_->path().parent_path().string() + ": " +
                error.message() + "; the run goes on, and events wait until that is fixed");
  }

  void report_losses() {
    flush();
    if (events_->bytes_held() > 0) {
      host().warn(std::to_string(events_->bytes_held()) +
                  " bytes of TensorBoard events were never written");
    }
    if (media_lost_ > 0) host().warn(std::to_string(media_lost_) + " items of media were dropped");
  }

  void save(const State& state) {
    flush();
    state.put_bytes("file", events_->path().filename().string());
    state.put("length", events_->bytes_written());
    std::string kinds;
    json::to_cbor(kinds_of_tags_, kinds);
    state.put_bytes("kinds", kinds);
  }

  void load(const State& state) {
    const auto file = state.get_bytes("file");
    if (!file) return;
    mark_ = Mark{.file = std::string(*file)};
    state.get("length", mark_->length);
    json::from_cbor(state.get_bytes("kinds").value()).get_to(kinds_of_tags_);
  }

  bool is_part_of_a_run_ = false;
  std::optional<Mark> mark_;
  std::optional<EventFile> settings_;
  std::optional<EventFile> events_;
  std::map<std::string, int32_t> kinds_of_tags_;
  bool has_warned_ = false;
  int64_t media_lost_ = 0;
};

}  // namespace
}  // namespace dshost::tensorboard

DSHOST_PLUGIN(dshost::tensorboard::TensorBoard, {
  "name": "tensorboard", "kind": "callback",
  "help": "Writes metrics, media and settings as TensorBoard's event files",
  "files": [
    {"path": "tensorboard", "kind": "log", "sign": "tensorboard/*events.out.tfevents.*.dshost.*"}
  ]
});

// Writes metrics.jsonl, metrics.csv and the media folder, on rank 0.
#include <dshost/sdk/directory.hpp>
#include <dshost/sdk/media.hpp>
#include <dshost/sdk/state.hpp>

#include "csv.hpp"
#include "media_folder.hpp"
#include "row.hpp"

namespace dshost::logger {
namespace {

namespace fs = std::filesystem;

// Where a file ended at a checkpoint, under these keys of the plugin's state.
struct SavedMark {
  void save(const State& state, const Mark& end) const {
    state.put(length_key, end.length);
    if (!end.last_row.empty()) state.put_bytes(row_key, end.last_row);
  }

  void load(const State& state) {
    if (int64_t length = 0; state.get(length_key, length)) {
      loaded = Mark{length, std::string(state.get_bytes(row_key).value_or(""))};
    }
  }

  const char* length_key;
  const char* row_key;
  std::optional<Mark> loaded;
};

std::string cannot_write(const fs::path& path, const std::system_error& error) {
  return "cannot write " + path.string() + ": " + error.code().message();
}

// For the files that the run cannot do without.
template <class Write>
void insist(const fs::path& path, const Write& write) {
  try {
    write();
  } catch (const std::system_error& error) {
    throw std::runtime_error(cannot_write(path, error) +
                             "; check the space and permissions there, then run again");
  }
}

class Logger : public MediaSink {
 public:
  explicit Logger(Host host) : MediaSink(host) {
    if (run().rank != 0) return;
    on(DSH_EVENT_LOAD,
       [this](const dsh_event& event) { load(State(this->host(), event, DSH_STATE_INCIDENTAL)); });
    on(DSH_EVENT_RUN_START,
       [this](const dsh_event& event) { start((event.flags & DSH_FLAG_RESUMED) != 0); });
    on(DSH_EVENT_METRICS, [this](const dsh_event& row) { record(row); });
    on(DSH_EVENT_SAVE,
       [this](const dsh_event& event) { save(State(this->host(), event, DSH_STATE_INCIDENTAL)); });
    on(DSH_EVENT_RUN_END, [this](const dsh_event&) { finish(); });
    on(DSH_EVENT_FAILURE, [this](const dsh_event&) { finish(); });
  }

  void receive(const dsh_media_item& item) override {
    try {
      media_.add(item);
    } catch (const std::system_error& error) {
      if (media_lost_++ > 0) return;
      host().warn(cannot_write(media_.path(), error) +
                  "; the run goes on, and loses media until that is fixed");
    }
  }

 private:
  void start(bool resumed) {
    std::error_code unreadable;
    // Without the history that it is made from, a table could not be made again.
    if (!fs::exists(history_path_, unreadable)) {
      insist(directory_, [&] { keep_as_earlier(csv_.path()); });
    }
    insist(history_path_, [&] { history_ = open_rewound(history_path_, history_end_, resumed); });
    if (const fs::path index = media_.index_path(); fs::exists(index, unreadable)) {
      insist(index, [&] { media_.continue_index(open_rewound(index, index_end_, resumed)); });
    }
    update_csv(&Csv::rewrite);
  }

  // Rows written after the checkpoint are about to be written again.
  [[nodiscard]] History open_rewound(const fs::path& path, const SavedMark& saved,
                                     bool resumed) const {
    History history(path);
    if (!resumed) {
      history.cut_to({});
    } else if (saved.loaded && history.holds(*saved.loaded)) {
      history.cut_to(*saved.loaded);
    } else {
      history.cut_after(run().progress->step);
    }
    return history;
  }

  void record(const dsh_event& row) {
    insist(history_path_, [&] { history_->append(format_row(*run().progress, row)); });
    update_csv(&Csv::follow);
  }

  void update_csv(void (Csv::*update)(const History&)) {
    try {
      (csv_.*update)(*history_);
    } catch (const std::system_error& error) {
      if (std::exchange(csv_has_failed_, true)) return;
      host().warn(cannot_write(csv_.path(), error) +
                  "; it will catch up with metrics.jsonl once that is fixed");
    }
  }

  void finish() {
    if (history_ && !csv_.is_current()) update_csv(&Csv::rewrite);
    if (media_lost_ == 0) return;
    host().warn(std::to_string(media_lost_) + " media items could not be written to " +
                media_.path().string());
  }

  void save(const State& state) const {
    history_end_.save(state, history_ ? history_->end() : Mark{});
    // After a failure nobody knows where the index ends, and a resume goes by the step.
    const auto index_end = media_.index_end();
    if (index_end || media_lost_ == 0) index_end_.save(state, index_end.value_or(Mark{}));
  }

  void load(const State& state) {
    history_end_.load(state);
    index_end_.load(state);
  }

  fs::path directory_ = output_directory(host());
  fs::path history_path_ = directory_ / "metrics.jsonl";
  std::optional<History> history_;
  Csv csv_{directory_ / "metrics.csv"};
  MediaFolder media_{directory_ / "media"};
  SavedMark history_end_{"length", "last-row"};
  SavedMark index_end_{"media-length", "media-last-row"};
  bool csv_has_failed_ = false;
  int64_t media_lost_ = 0;
};

}  // namespace
}  // namespace dshost::logger

DSHOST_PLUGIN(dshost::logger::Logger, {
  "name": "logger", "kind": "callback",
  "help": "Writes every row of metrics to metrics.jsonl and metrics.csv, and media to media/",
  "files": [
    {"path": "metrics.jsonl", "kind": "history"},
    {"path": "metrics.csv", "kind": "log", "sign": "metrics.jsonl"},
    {"path": "media", "kind": "collection", "index": "media/index.jsonl"}
  ]
});

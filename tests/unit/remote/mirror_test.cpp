#include <gmock/gmock.h>

#include <dshost/sdk/host.hpp>
#include <nlohmann/json.hpp>
#include <random>

#include "core/store/restoration.hpp"
#include "folder.hpp"
#include "plugins/callback/ckpt/mirror/local_run.hpp"
#include "plugins/callback/ckpt/mirror/restore.hpp"
#include "plugins/callback/ckpt/mirror/uploader.hpp"

namespace dshost::ckpt {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

// The worst that a remote may do: it changes one file at a time, in any order, and a transfer that
// breaks leaves half a file under its name.
class Unreliable : public Destination {
 public:
  explicit Unreliable(const fs::path& root) : root_(root), folder_(open_folder(root)) {}

  Files list(const std::string& folder, int depth) override { return folder_->list(folder, depth); }

  void upload(const fs::path& from, const std::string& folder, const Files& files) override {
    for (const std::string& name : shuffled(files)) {
      const std::string bytes = read_text(from / name);
      write_text(root_ / folder / name, bytes.substr(0, bytes.size() / 2));
      meanwhile();
      write_text(root_ / folder / name, read_text(from / name));
    }
  }

  void download(const std::string& folder, const fs::path& to, const Files& files) override {
    folder_->download(folder, to, files);
  }

  void remove(const std::string& folder, const Files& files) override {
    for (const std::string& name : shuffled(files)) {
      meanwhile();
      folder_->remove(folder, {{name, 0}});
    }
  }

  std::function<void()> meanwhile = [] {};

 private:
  std::vector<std::string> shuffled(const Files& files) {
    std::vector<std::string> names;
    for (const auto& [name, size] : files) names.push_back(name);
    std::ranges::shuffle(names, random_);
    return names;
  }

  fs::path root_;
  std::unique_ptr<Destination> folder_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): a failure must repeat
};

class Mirroring : public InFolder {
 protected:
  // Its weights are its checksum, so that a mixture of two saves shows.
  void save(int64_t step, const char* reason = "periodic") {
    const std::string checksum = numbered("save", ++orders.revision);
    const nlohmann::json manifest{{"checksum", checksum},
                                  {"step", step},
                                  {"reasons", {reason}},
                                  {"files", {{"weights", {{"size", checksum.size()}}}}}};
    fs::remove_all(path_of(step));
    write_text(path_of(step) / "weights", checksum);
    write_text(path_of(step) / kManifest, manifest.dump());
    write_text(directory / "metrics.jsonl", std::to_string(step));
    orders.committed = step;
  }

  fs::path path_of(int64_t step) const {
    return directory / "checkpoints" / numbered("step", step);
  }

  void catch_up() {
    while (!uploader.run_round(remote, orders)) {
    }
  }

  // The steps that a restore would bring back, having checked that each is whole.
  std::vector<int64_t> restore() {
    const fs::path target = root / "restored";
    fs::remove_all(target);
    fs::remove_all(root / "inbox");
    const Warn warn = [](const std::string& text) { ADD_FAILURE() << text; };
    fetch_run(remote, find_run(remote, run, {}, root / "inbox", warn).value(), target,
              root / "inbox", warn);
    std::vector<int64_t> steps;
    for (const auto& [step, checkpoint] : find_checkpoints(target)) {
      EXPECT_EQ(read_text(target / checkpoint.folder / "weights"), checkpoint.checksum);
      EXPECT_GE(std::stoll(read_text(target / "metrics.jsonl")), step);
      steps.push_back(step);
    }
    return steps;
  }

  const fs::path directory = root / "run";
  const Identity run{"id", directory, "host", "{}", "writer"};
  Unreliable remote{root / "mirror"};
  Uploader uploader{run, root / "scratch"};
  Orders orders{.rules = Retention{.newest = 1}};
};

TEST_F(Mirroring, WhereverATransferBreaksAWholeCheckpointRemains) {
  save(1);
  catch_up();
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  remote.meanwhile = [&] {
    if (random() % 6 == 0) throw std::runtime_error("broken");
  };
  int breaks = 0;
  int64_t step = 1;
  for (int round = 0; round < 80; ++round) {
    if (random() % 3 != 0) fs::remove_all(path_of(step++));
    save(step);
    try {
      uploader.run_round(remote, orders);
    } catch (const std::runtime_error&) {
      ++breaks;
    }
    if (random() % 4 == 0) uploader = Uploader(run, root / "scratch");
    ASSERT_FALSE(restore().empty()) << "round " << round;
  }
  EXPECT_GT(breaks, 20);
  remote.meanwhile = [] {};
  catch_up();
  catch_up();
  EXPECT_THAT(restore(), ElementsAre(step));
  EXPECT_EQ(remote.list(run.folder(), Destination::kAnyDepth).size(), 4);
}

TEST_F(Mirroring, RetentionCannotDeleteACheckpointInMidCopy) {
  save(1);
  remote.meanwhile = [&] { fs::remove_all(path_of(1)); };
  uploader.run_round(remote, orders);
  EXPECT_THAT(restore(), ElementsAre(1));
}

TEST_F(Mirroring, WeightsAloneNeverReplaceTheLastCheckpointThatResumes) {
  save(1);
  catch_up();
  fs::remove_all(path_of(1));
  save(2, "weights-only");
  orders.rules.newest = 0;
  catch_up();
  EXPECT_THAT(restore(), ElementsAre(1, 2));
}

TEST_F(Mirroring, WhatTheRunDirectoryLosesByAccidentStays) {
  orders.rules.permanent = {1};
  save(1);
  catch_up();
  fs::remove_all(directory);
  save(2);
  catch_up();
  EXPECT_THAT(restore(), ElementsAre(1, 2));
}

TEST_F(Mirroring, TheNewestAndTheBestGoFirst) {
  orders.rules = Retention{.best = {{2}, {0.5}}};
  for (const int step : {1, 2, 3, 4}) save(step);
  EXPECT_FALSE(uploader.run_round(remote, orders));
  EXPECT_THAT(restore(), ElementsAre(2, 4));
  catch_up();
  EXPECT_THAT(restore(), ElementsAre(1, 2, 3, 4));
}

TEST_F(Mirroring, ARunThatWasTakenOverStopsWriting) {
  save(1);
  catch_up();
  Identity successor = run;
  successor.predecessor = std::exchange(successor.writer, "another");
  Uploader(successor, root / "scratch").run_round(remote, orders);
  save(2);
  EXPECT_THROW(catch_up(), std::runtime_error);
  EXPECT_THAT(restore(), ElementsAre(1));
}

TEST(Identifying, ALookAlikeFromAnotherMachineIsLeftToTheUser) {
  const Identity other{"id", "/no/such/run", "far", R"({"seed": 1})"};
  const Catalogs catalogs{{other.folder(), {.run = other, .checkpoints = {{1, {}}}}}};
  EXPECT_THROW(identify({"", "/new", "near", other.settings}, catalogs), UsageError);
  EXPECT_EQ(identify({"", "/new", "near", R"({"seed": 2})"}, catalogs), std::nullopt);
  EXPECT_EQ(identify({"", other.directory, "near", other.settings}, catalogs), other.folder());
}

TEST(Catalogs, OneThatNamesAPathOutsideTheRunIsNone) {
  EXPECT_TRUE(parse_catalog(Catalog{.files = {{"a", {"records/a"}}}}.text()));
  EXPECT_FALSE(parse_catalog(Catalog{.files = {{"../a", {"records/a"}}}}.text()));
  EXPECT_FALSE(parse_catalog(Catalog{.checkpoints = {{1, {"/a", "", true, {{"b", 1}}}}}}.text()));
}

TEST(RcloneMessages, LoseTheirSecrets) {
  ::setenv("RCLONE_CONFIG_STORE_SECRET_ACCESS_KEY", "hunter22", 1);
  EXPECT_EQ(without_secrets(R"(Put "https://me:pw@host/a?sig=x": key hunter22 is bad)"),
            R"(Put "https://***@host/a?***": key *** is bad)");
}

using Restoring = InFolder;

TEST_F(Restoring, AKillLeavesAllOfTheCopyOrNone) {
  write_text(root / ".restoring" / "half", "x");
  write_text(root / ".restored" / "config.json", "the run's");
  write_text(root / "config.json", "the user's");
  store::Restoration(root).recover([](const std::string&) {});
  EXPECT_EQ(read_text(root / "config.json"), "the run's");
  EXPECT_EQ(read_text(root / "set-aside" / "config.json"), "the user's");
  EXPECT_EQ(std::distance(fs::directory_iterator(root), fs::directory_iterator()), 2);
}

}  // namespace
}  // namespace dshost::ckpt

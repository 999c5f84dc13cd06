#include <gmock/gmock.h>

#include <dshost/sdk/host.hpp>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "core/store/restoration.hpp"
#include "folder.hpp"
#include "plugins/callback/ckpt/mirror/checksum.hpp"
#include "plugins/callback/ckpt/mirror/local_run.hpp"
#include "plugins/callback/ckpt/mirror/restore.hpp"
#include "plugins/callback/ckpt/mirror/uploader.hpp"

namespace dshost::ckpt {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr const char* kHistory = "metrics.jsonl";
constexpr const char* kMediaIndex = "media/index.jsonl";

DeclaredFiles declare(const std::vector<dsh_declared_file>& files) {
  std::vector<const dsh_declared_file*> pointers;
  pointers.reserve(files.size());
  for (const dsh_declared_file& file : files) pointers.push_back(&file);
  return declared_files({.file_count = pointers.size(), .files = pointers.data()});
}

// The worst that a remote may do: it changes one file at a time, in any order, and a transfer that
// breaks leaves half a file under its name. It counts what it is asked to do.
class Unreliable : public Destination {
 public:
  explicit Unreliable(const fs::path& root) : root_(root), folder_(open_folder(root)) {}

  Files list(const std::string& folder, int depth) override {
    if (blind_listings-- > 0) return {};
    const Files files = folder_->list(folder, depth);
    operations += 1 + files.size();
    return files;
  }

  Files find(const std::string& folder, const Files& files) override {
    operations += files.size();
    return folder_->find(folder, files);
  }

  void upload(const fs::path& from, const std::string& folder, const Files& files) override {
    count(files);
    for (const std::string& name : shuffled(files)) {
      const std::string text = read_text(from / name);
      write_text(root_ / folder / name, text.substr(0, text.size() / 2));
      meanwhile();
      write_text(root_ / folder / name, text);
    }
  }

  void download(const std::string& folder, const fs::path& to, const Files& files) override {
    count(files);
    folder_->download(folder, to, files);
  }

  void remove(const std::string& folder, const Files& files) override {
    operations += files.size();
    for (const std::string& name : shuffled(files)) {
      meanwhile();
      folder_->remove(folder, {{name, 0}});
    }
  }

  void tidy(const std::string& folder) override { list(folder, kAnyDepth); }

  std::function<void()> meanwhile = [] {};
  int blind_listings = 0;
  uint64_t operations = 0;
  uint64_t bytes = 0;

 private:
  void count(const Files& files) {
    operations += files.size();
    for (const auto& [name, size] : files) bytes += size;
  }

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

void append(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::app) << text;
}

std::string row(int64_t step) {
  return R"({"step": )" + std::to_string(step) + ", \"loss\": 0.5}\n";
}

std::optional<std::string> find_fault(const fs::path& checkpoint) {
  const std::string weights = read_text(checkpoint / "weights");
  if (read_text(checkpoint / kCheckpointManifestFile).find(weights) != std::string::npos)
    return std::nullopt;
  return "it is damaged";
}

class Mirroring : public InFolder {
 protected:
  // Its manifest repeats its weights, so that a mixture of two saves shows.
  void save(int64_t step, const char* reason = "periodic") {
    const std::string weights = numbered("save", ++saves);
    const nlohmann::json manifest{{"weights", weights},
                                  {"step", step},
                                  {"reasons", {reason}},
                                  {"files", {{"weights", {{"size", weights.size()}}}}}};
    const std::string rest = manifest.dump().substr(1);
    fs::remove_all(path_of(step));
    write_text(path_of(step) / "weights", weights);
    write_text(path_of(step) / kCheckpointManifestFile,
               R"({"checksum": ")" + checksum_of(rest) + "\",\n" + rest);
    append(directory / kHistory, row(step));
    orders.committed = step;
    orders.saved.push_back(step);
  }

  void prune(int64_t step) {
    fs::remove_all(path_of(step));
    orders.removed.push_back(step);
  }

  fs::path path_of(int64_t step) const {
    return directory / "checkpoints" / numbered("step", step);
  }

  bool run_round() {
    const Orders given = orders;
    orders.saved.clear();
    orders.removed.clear();
    return uploader.run_round(remote, given);
  }

  void catch_up() {
    while (!run_round()) {
    }
  }

  void restart(int64_t step) {
    orders.committed = step;
    uploader = Uploader(run, directory, root / "scratch", declared);
  }

  // The steps that a restore brings back, having checked that each is whole.
  std::vector<int64_t> restore(const Seeker& seeker, const fs::path& run_dir) {
    const Warn warn = [&](const std::string& text) { warnings.push_back(text); };
    rejected = fetch_run(remote, find_run(remote, seeker, root / "inbox").value(),
                         {seeker, run_dir, restored, root / "inbox", false, find_fault,
                          [](const std::string&) {}, warn, declared});
    std::vector<int64_t> steps;
    for (const auto& [step, checkpoint] : find_checkpoints(restored)) {
      EXPECT_EQ(find_fault(restored / checkpoint.folder), std::nullopt);
      steps.push_back(step);
    }
    return steps;
  }

  // Into a directory that was lost.
  std::vector<int64_t> restore() {
    auto steps = restore({.run = {"", directory, "host", "{}"}}, root / "lost");
    EXPECT_THAT(warnings, IsEmpty());
    const std::string history = read_text(restored / kHistory);
    EXPECT_TRUE(steps.empty() || history.find(row(steps.back())) != std::string::npos);
    return steps;
  }

  // Into the directory itself, which can resume from `step`.
  std::vector<int64_t> mend(int64_t step) {
    return restore({.run = run, .step = step, .has_checkpoints = true}, directory);
  }

  fs::path in_mirror(const std::string& path) const {
    return root / "mirror" / run.folder() / path;
  }

  const fs::path directory = root / "run";
  const fs::path restored = root / "restored";
  DeclaredFiles declared =
      declare({{.kind = DSH_FILE_HISTORY, .path = kHistory},
               {.kind = DSH_FILE_LOG, .path = "metrics.csv"},
               {.kind = DSH_FILE_COLLECTION, .path = "media", .index = kMediaIndex},
               {.kind = DSH_FILE_LOG, .path = "tensorboard"}});
  Identity run{"id", directory, "host", "{}", "writer"};
  Unreliable remote{root / "mirror"};
  Uploader uploader{run, directory, root / "scratch", declared};
  Orders orders{.rules = Retention{.newest = 1}};
  int64_t saves = 0;
  std::vector<std::string> warnings;
  std::set<int64_t> rejected;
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
    if (random() % 3 != 0) prune(step++);
    save(step);
    try {
      run_round();
    } catch (const std::runtime_error&) {
      ++breaks;
    }
    if (random() % 4 == 0) restart(step);
    ASSERT_FALSE(restore().empty()) << "round " << round;
  }
  EXPECT_GT(breaks, 20);
  remote.meanwhile = [] {};
  catch_up();
  catch_up();
  EXPECT_THAT(restore(), ElementsAre(step));
  EXPECT_EQ(read_text(restored / kHistory), read_text(directory / kHistory));
  const Files listing = remote.list(run.folder(), Destination::kAnyDepth);
  EXPECT_EQ(fetch_catalogs(remote, run.folder(), listing, root / "inbox")[""]->paths(), listing);
}

TEST_F(Mirroring, RetentionCannotDeleteACheckpointInMidCopy) {
  catch_up();
  save(1);
  remote.meanwhile = [&] { fs::remove_all(path_of(1)); };
  run_round();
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
  EXPECT_FALSE(run_round());
  EXPECT_THAT(restore(), ElementsAre(2, 4));
  catch_up();
  EXPECT_THAT(restore(), ElementsAre(1, 2, 3, 4));
}

TEST_F(Mirroring, ARunThatWasTakenOverStopsWriting) {
  save(1);
  catch_up();
  Identity successor = run;
  successor.writer = "another";
  Uploader(successor, directory, root / "scratch", declared).run_round(remote, orders);
  save(2);
  EXPECT_THROW(catch_up(), std::runtime_error);
  EXPECT_THAT(restore(), ElementsAre(1));
}

TEST_F(Mirroring, ARunThatIsBehindItsMirrorChangesNothingThere) {
  save(1);
  save(2);
  catch_up();
  fs::remove_all(path_of(2));
  write_text(directory / kHistory, row(1));
  restart(1);
  EXPECT_THROW(catch_up(), std::runtime_error);
  EXPECT_THAT(restore(), ElementsAre(1, 2));
}

TEST_F(Mirroring, ADamagedManifestDoesNotReplaceTheMirrors) {
  save(1);
  save(2);
  catch_up();
  const std::string intact = read_text(path_of(1) / kCheckpointManifestFile);
  write_text(path_of(1) / kCheckpointManifestFile, std::string(intact).replace(15, 1, "x"));
  orders.rules = {};
  restart(2);
  catch_up();
  restore();
  EXPECT_EQ(read_text(restored / "checkpoints/step-00000001" / kCheckpointManifestFile), intact);
}

TEST_F(Mirroring, OnlyTheNewestIntactCheckpointMendsADirectory) {
  orders.rules = {};
  for (const int step : {1, 2, 3, 4}) save(step);
  catch_up();
  EXPECT_THAT(mend(4), IsEmpty());
  EXPECT_TRUE(fs::is_empty(restored));

  write_text(in_mirror("checkpoints/step-00000004/weights"), "SAVE-00000004");
  EXPECT_THAT(mend(1), ElementsAre(3));
  EXPECT_THAT(rejected, ElementsAre(4));
  EXPECT_TRUE(fs::exists(restored / ".mend"));
}

TEST_F(Mirroring, WhatARunWentBackOnIsNotRestoredNorDeletedWithoutAnotherCopy) {
  orders.rules = {};
  for (const int step : {1, 2, 3}) save(step);
  catch_up();
  fs::create_directory(directory / "checkpoints/set-aside");
  fs::rename(path_of(2), directory / "checkpoints/set-aside/step-00000002");
  fs::remove_all(path_of(3));
  run.rewinds = {1};
  EXPECT_THAT(mend(1), IsEmpty());
  restart(1);
  catch_up();
  EXPECT_THAT(restore(), ElementsAre(1));
  EXPECT_FALSE(fs::exists(in_mirror("checkpoints/step-00000002")));

  save(3);
  catch_up();
  EXPECT_THAT(restore(), ElementsAre(1, 3));
  EXPECT_EQ(read_text(in_mirror("checkpoints/step-00000003/weights")), "save-00000003");
}

TEST_F(Mirroring, ADirectoryThatTheRunHasGoneBackOnElsewhereIsReplaced) {
  save(1);
  run.rewinds = {1};
  restart(1);
  catch_up();
  run.rewinds = {};
  save(5);
  EXPECT_THAT(mend(5), ElementsAre(1));
  EXPECT_FALSE(fs::exists(restored / ".mend"));
}

TEST_F(Mirroring, ABestCheckpointThatWasLostOutlastsItsRank) {
  for (const int step : {1, 2}) save(step);
  catch_up();
  fs::remove_all(path_of(1));
  orders.spared = {1};
  restart(2);
  catch_up();
  orders.spared = {};
  restart(2);
  catch_up();
  EXPECT_THAT(restore(), ElementsAre(1, 2));
}

TEST_F(Mirroring, HistoryThatAResumeCutsOffGoesAndHistoryThatWasLostStays) {
  for (const int step : {1, 2}) save(step);
  append(directory / kHistory, row(3));
  catch_up();
  write_text(directory / kHistory, row(1) + row(2));
  EXPECT_THAT(mend(2), IsEmpty());
  EXPECT_TRUE(fs::is_empty(restored));
  catch_up();
  restore();
  EXPECT_EQ(read_text(restored / kHistory), row(1) + row(2));

  write_text(directory / kHistory, "");
  mend(2);
  EXPECT_EQ(read_text(restored / kHistory), row(1) + row(2));
  save(3);
  catch_up();
  restore();
  EXPECT_EQ(read_text(restored / "metrics.jsonl.before-00000004"), row(1) + row(2));
}

TEST_F(Mirroring, AListingThatWronglyShowsNothingIsNotBelieved) {
  orders.rules = {};
  save(1);
  catch_up();
  fs::remove_all(path_of(1));
  save(2);
  remote.blind_listings = 1;
  catch_up();
  EXPECT_THAT(restore(), ElementsAre(1, 2));
  for (const int listings : {1, 2}) {
    remote.blind_listings = listings;
    EXPECT_THROW(find_run(remote, {.run = run}, root / "inbox"), std::runtime_error);
  }
}

TEST_F(Mirroring, ADamagedCatalogNeitherRestartsTheRunNorCostsItsCheckpoints) {
  save(1);
  catch_up();
  write_text(in_mirror("catalog-00000001.json"), "{");
  EXPECT_THROW(restore(), LostCopyError);
  fs::remove_all(path_of(1));
  save(2);
  catch_up();
  EXPECT_TRUE(fs::exists(in_mirror("checkpoints/step-00000001/weights")));
}

TEST_F(Mirroring, OfTwoRunsInOneDirectoryTheOneStartedLastIsRestored) {
  for (const int step : {7, 8, 9}) {
    save(step);
    catch_up();
  }
  for (const auto& [id, step] : {std::pair("second", 1), {"third", 2}, {"second", 3}}) {
    fs::remove_all(directory);
    run.run_id = id;
    restart(0);
    save(step);
    catch_up();
    EXPECT_THAT(restore(), ElementsAre(step));
  }
}

TEST_F(Mirroring, OneThatTheFirstReleaseWroteIsRestoredAndContinued) {
  fs::copy(FROZEN_MIRROR, root / "mirror", fs::copy_options::recursive);
  const Warn warn = [](const std::string& text) { ADD_FAILURE() << text; };
  const auto restore_into = [&](const fs::path& target) {
    const Seeker seeker{.run = {"", "/tmp/stored-run", "host", "{}"}};
    const auto trust = [](const fs::path&) { return std::nullopt; };
    fetch_run(remote, find_run(remote, seeker, root / "inbox").value(),
              {seeker, root / "lost", target, root / "inbox", false, trust,
               [](const std::string&) {}, warn, declared});
  };
  restore_into(directory);
  EXPECT_EQ(open_folder(directory)->list("tensorboard", 1).size(), 2);
  run.directory = "/tmp/stored-run";
  identify_directory(directory, run);
  orders.rules = {};
  restart(6);
  save(7);
  catch_up();
  restore_into(restored);
  EXPECT_GT(find_checkpoints(restored).size(), 2);
  EXPECT_EQ(find_checkpoints(restored), find_checkpoints(directory));
  EXPECT_EQ(find_records(restored, declared), find_records(directory, declared));
  EXPECT_EQ(read_text(restored / kHistory), read_text(directory / kHistory));
}

class MirroringAThirdParty : public Mirroring {
 protected:
  MirroringAThirdParty() {
    declared = declare({{.kind = DSH_FILE_HISTORY, .path = "scores.rows"},
                        {.kind = DSH_FILE_LOG, .path = "notes.txt"},
                        {.kind = DSH_FILE_LOG, .path = "traces"},
                        {.kind = DSH_FILE_COLLECTION, .path = "records-3d", .index = "meshes.rows"},
                        {.kind = DSH_FILE_OUTBOX, .path = "post"}});
    restart(0);
    // The third round is the first that does not look at everything, and so needs the index.
    for (const int step : {1, 2, 3}) {
      const std::string mesh = numbered("mesh", step);
      write_text(directory / "records-3d" / mesh, mesh);
      append(directory / "meshes.rows",
             nlohmann::json{{"step", step}, {"file", mesh}}.dump() + "\n");
      for (const char* name : {"scores.rows", "notes.txt", "traces/deep/trace", "post/id",
                               "post/pending/parcel", "undeclared"}) {
        append(directory / name, row(step));
      }
      save(step);
      catch_up();
    }
  }
};

TEST_F(MirroringAThirdParty, WhatItDeclaresIsRestoredAndNothingElse) {
  restore({.run = {"", directory, "host", "{}"}}, root / "lost");
  EXPECT_THAT(warnings, IsEmpty());
  for (const char* name : {"scores.rows", "notes.txt", "traces/deep/trace", "post/id",
                           "meshes.rows", "records-3d/mesh-00000001", "records-3d/mesh-00000003"}) {
    EXPECT_EQ(read_text(restored / name), read_text(directory / name)) << name;
  }
  for (const char* name : {"post/pending", "undeclared", kHistory}) {
    EXPECT_FALSE(fs::exists(restored / name)) << name;
  }
}

TEST_F(MirroringAThirdParty, RowsThatItsHistoriesLoseAreMendedAndKept) {
  const std::string index = read_text(directory / "meshes.rows");
  for (const char* name : {"scores.rows", "meshes.rows", "notes.txt"}) {
    write_text(directory / name, "");
  }
  mend(3);
  EXPECT_EQ(read_text(restored / "scores.rows"), row(1) + row(2) + row(3));
  EXPECT_EQ(read_text(restored / "meshes.rows"), index);
  EXPECT_FALSE(fs::exists(restored / "notes.txt"));

  catch_up();
  restore({.run = {"", directory, "host", "{}"}}, root / "lost");
  EXPECT_EQ(read_text(restored / "scores.rows.before-00000004"), row(1) + row(2) + row(3));
}

// The bytes that this process has read, and its calls to do so.
std::pair<uint64_t, uint64_t> reads_so_far() {
  std::map<std::string, uint64_t> counters;
  std::ifstream file("/proc/self/io");
  for (std::string name; file >> name;) file >> counters[name];
  return {counters["rchar:"], counters["syscr:"]};
}

class MirroringCost : public Mirroring, public testing::WithParamInterface<bool> {};

// A cost that grew with the run would show as up to 100 times. The margin is for longer numbers.
TEST_P(MirroringCost, OfTenTimesTheRunIsTenTimesAsMuch) {
  const bool keeps_all = GetParam();
  orders.rules.newest = keeps_all ? Retention::kAll : 1;
  const auto before = reads_so_far();
  const auto cost_up_to = [&](int64_t end) {
    for (int64_t step = saves + 1; step <= end; ++step) {
      const std::string image = numbered("image", step);
      write_text(directory / "media" / image, "pixels");
      append(directory / kMediaIndex,
             nlohmann::json{{"step", step}, {"file", image}}.dump() + "\n");
      append(directory / "tensorboard/events", std::string(2000, 'e'));
      save(step);
      if (!keeps_all) prune(step - 1);
      catch_up();
    }
    const auto [bytes, calls] = reads_so_far();
    return std::array{remote.bytes, remote.operations, bytes - before.first, calls - before.second};
  };
  const auto small = cost_up_to(34);
  const auto large = cost_up_to(340);
  for (size_t i = 0; i < small.size(); ++i) EXPECT_LE(large[i], 11 * small[i]) << "measure " << i;

  EXPECT_EQ(restore().size(), keeps_all ? 340 : 1);
  EXPECT_EQ(find_collected(restored, declared), find_collected(directory, declared));
  for (const auto& [name, size] : find_records(directory, declared)) {
    EXPECT_EQ(read_text(restored / name), read_text(directory / name)) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(KeepingAllOrOne, MirroringCost, testing::Bool());

TEST(Identifying, RunsThatOnlyAClockCouldTellApartAreLeftToTheUser) {
  const Identity first{"a", "/run", "host", "{}"};
  const Identity second{"b", "/run", "host", "{}"};
  Catalogs catalogs{{first.folder(), {.format = 1, .serial = 9, .run = first}},
                    {second.folder(), {.format = 1, .serial = 2, .run = second}}};
  EXPECT_THROW(identify({"", "/run", "host", "{}"}, catalogs), UsageError);
}

TEST(Identifying, ALookAlikeFromAnotherMachineIsLeftToTheUser) {
  const Identity other{"id", "/no/such/run", "far", R"({"seed": 1})"};
  const Catalogs catalogs{{other.folder(), {.run = other, .checkpoints = {{1, {}}}}}};
  EXPECT_THROW(identify({"", "/new", "near", other.settings}, catalogs), UsageError);
  EXPECT_EQ(identify({"", "/new", "near", R"({"seed": 2})"}, catalogs), std::nullopt);
  EXPECT_EQ(identify({"", other.directory, "near", other.settings}, catalogs), other.folder());
}

TEST(Catalogs, OneThatNamesAPathOutsideTheRunIsNone) {
  EXPECT_TRUE(parse_catalog(Catalog{.files = {{"a", {{0, {"records/a"}}}}}}.text()));
  EXPECT_FALSE(parse_catalog(Catalog{.files = {{"../a", {{0, {"records/a"}}}}}}.text()));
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

TEST_F(Restoring, MendingReplacesACheckpointWholeAndLeavesTheOthers) {
  write_text(root / ".restored/.mend", "");
  write_text(root / ".restored/checkpoints/step-00000002/weights", "intact");
  write_text(root / "checkpoints/step-00000002/stray", "damaged");
  write_text(root / "checkpoints/step-00000001/weights", "older");
  store::Restoration(root).recover([](const std::string&) {});
  EXPECT_EQ(open_folder(root)->list("", Destination::kAnyDepth),
            (Files{{"checkpoints/step-00000001/weights", 5},
                   {"checkpoints/step-00000002/weights", 6},
                   {"set-aside/checkpoints/step-00000002/stray", 7}}));
}

}  // namespace
}  // namespace dshost::ckpt

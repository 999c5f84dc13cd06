#include "core/store/checkpoint_index.hpp"
#include "core/store/checkpoint_manifest.hpp"
#include "tests/unit/store/fixture.hpp"

namespace dshost::store {
namespace {

using Store = StoreTest;

constexpr uint32_t kWeightsOnly = DSH_REQUEST_SAVE_BEST | DSH_REQUEST_WEIGHTS_ONLY;

// Edits a manifest and mends its checksum, as another program might.
void rewrite(const fs::path& checkpoint, const std::string& from, const std::string& to) {
  std::string text = slurp(checkpoint / kCheckpointManifestFile);
  text.replace(text.find(from), from.size(), to);
  spill(checkpoint / kCheckpointManifestFile, seal_manifest(text.substr(text.find('\n') + 1)));
}

TEST_F(Store, GivesBackWhatAllRanksSaved) {
  const CheckpointInfo saved = info_of(120, DSH_REQUEST_SAVE | DSH_REQUEST_SUSPEND);
  save(saved);
  const Checkpoint checkpoint(folder / "last");
  checkpoint.verify();
  EXPECT_EQ(checkpoint.path(), folder / "step-00000120");
  const auto fields = [](const CheckpointInfo& info) {
    return std::tuple(info.run_id, info.step, info.epoch, info.world_size, info.reasons,
                      info.metrics.dump(), info.settings.dump(), info.loop.dump());
  };
  EXPECT_EQ(fields(checkpoint.info()), fields(saved));
  EXPECT_THAT(
      list_names(checkpoint.path()),
      ElementsAre("files", "manifest.json", "model.rank-1.safetensors", "model.safetensors"));
  EXPECT_THAT(read_floats(checkpoint.section("model"), "w", 0, 4), ElementsAre(1, 2, 3, 4));
  EXPECT_TRUE(checkpoint.section("optimizer").tensors().empty());
  EXPECT_EQ(slurp(checkpoint.path() / "files/vocab.txt"), "a b c");
}

TEST_F(Store, NeitherFindsNorMakesAnythingInANewRun) {
  store.recover();
  EXPECT_FALSE(newest());
  EXPECT_TRUE(store.list("run").empty());
  EXPECT_TRUE(store.set_aside_after(0).empty());
  EXPECT_TRUE(list_names(scratch).empty());
}

TEST_F(Store, ResumesFromTheNewestThatVerifiesAndWarnsOfTheRest) {
  for (const int64_t step : {99'999'999, 100'000'000, 100'000'001, 100'000'002}) save(step);
  save(info_of(100'000'003, kWeightsOnly));
  EXPECT_EQ(last(), "step-100000002");
  fs::remove(store.path_of(100'000'002) / kCheckpointManifestFile);
  fs::resize_file(store.path_of(100'000'001) / "model.safetensors", 9);
  EXPECT_EQ(newest()->info().step, 100'000'000);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("step-100000002/manifest.json"),
                                    HasSubstr("step-100000001/model.safetensors is damaged")));
}

TEST_F(Store, FailsRatherThanStartingAfresh) {
  save(info_of(1, kWeightsOnly));
  EXPECT_THAT(error_of([&] { newest(); }), HasSubstr("only weights"));
  save(2);
  fs::remove(store.path_of(2) / "model.rank-1.safetensors");
  EXPECT_THAT(error_of([&] { newest(); }), HasSubstr("damaged"));
}

TEST_F(Store, NeverPassesOverANewerFormat) {
  save(1);
  save(2);
  spill(store.path_of(2) / kCheckpointManifestFile,
        R"({"format": 2, "checksum": "of another kind"})");
  store.recover();
  EXPECT_THAT(error_of([&] { newest(); }), HasSubstr("format 2"));
  EXPECT_TRUE(warnings.empty());
  EXPECT_EQ(last(), "step-00000002");
}

TEST_F(Store, KeepsFileNamesInsideTheCheckpoint) {
  for (const std::string name : {"../outside", "/outside", "files/../../outside", ""}) {
    save(1);
    rewrite(store.path_of(1), "files/vocab.txt", name);
    EXPECT_THAT(error_of([&] { return Checkpoint(store.path_of(1)); }), HasSubstr("outside the"));
    EXPECT_THAT(error_of([&] { return store.stage(2, 0, {.attachments = {{name, "text"}}}); }),
                HasSubstr("cannot attach"));
  }
}

TEST_F(Store, RefusesAManifestPastItsLimits) {
  save(1);
  const auto open = [&] { return Checkpoint(store.path_of(1)); };
  rewrite(store.path_of(1), R"("seed": 3)",
          R"("seed": )" + std::string(99, '[') + std::string(99, ']'));
  EXPECT_THAT(error_of(open), HasSubstr("nested more than 64"));
  fs::resize_file(store.path_of(1) / kCheckpointManifestFile, kMaxManifestBytes + 1);
  EXPECT_THAT(error_of(open), HasSubstr("limit of 64 MiB"));
}

TEST_F(Store, ListsOnlyThisRunsSoundCheckpoints) {
  for (const int64_t step : {30, 4, 100}) save(step);
  CheckpointInfo foreign = info_of(7);
  foreign.run_id = "another";
  save(foreign);
  spill(store.path_of(30) / kCheckpointManifestFile, "{");
  fs::copy(store.path_of(4), store.path_of(5), fs::copy_options::recursive);
  std::vector<int64_t> steps;
  for (const auto& [step, reasons] : store.list("run")) steps.push_back(step);
  EXPECT_THAT(steps, ElementsAre(4, 100));
}

TEST_F(Store, ReplacesAStep) {
  save(1);
  save(2);
  save(info_of(2), 8);
  EXPECT_THAT(names(), ElementsAre("last", "step-00000001", "step-00000002"));
  EXPECT_THAT(read_floats(newest()->section("model"), "w", 0, 1), ElementsAre(8));
  save(info_of(2, kWeightsOnly));
  EXPECT_EQ(last(), "step-00000001");
}

TEST_F(Store, KeepsACheckpointWhileItHasAReader) {
  for (const int64_t step : {1, 2}) save(step);
  CheckpointIndex index(store, "run");
  std::optional<TensorSet> weights = Checkpoint(store.path_of(1)).section("model");
  index.remove(1);
  EXPECT_FALSE(index.checkpoints().contains(1));
  EXPECT_TRUE(fs::exists(store.path_of(1)));

  weights.reset();
  save(3);
  index.add(3, DSH_REQUEST_SAVE);
  EXPECT_THAT(names(), ElementsAre("last", "step-00000002", "step-00000003"));
}

TEST_F(Store, TheIndexReadsNoManifestTwice) {
  for (const int64_t step : {1, 2, 3}) save(step);
  CheckpointIndex index(store, "run");
  spill(store.path_of(2) / kCheckpointManifestFile, "{");
  index.remove(1);
  index.link("best", 2);
  EXPECT_EQ(index.checkpoints().size(), 2);
  EXPECT_THROW(index.remove(3), std::invalid_argument);
}

TEST_F(Store, RemovesACheckpointWithItsLinks) {
  save(1);
  save(2);
  store.link("best", 2);
  store.link("first", 1);
  EXPECT_TRUE(store.remove(2, store.links()));
  EXPECT_THAT(names(), ElementsAre("first", "last", "step-00000001"));
  EXPECT_EQ(last(), "step-00000001");
}

TEST_F(Store, RefusesLinksThatWouldMislead) {
  save(1);
  for (const char* name : {"", "../best", "a/b", ".best", "step-00000001", "set-aside"}) {
    EXPECT_THAT(error_of([&] { store.link(name, 1); }), HasSubstr("cannot name a link"));
  }
  EXPECT_THAT(error_of([&] { store.link("best", 2); }), HasSubstr("no such checkpoint"));
}

TEST_F(Store, WorksAfterAMove) {
  save(1);
  store.link("best", 1);
  fs::rename(scratch / "run", scratch / "moved");
  EXPECT_EQ(Checkpoint(scratch / "moved/checkpoints/best").info().step, 1);
}

TEST_F(Store, WorksAfterACopyThatTurnedLinksIntoFolders) {
  save(1);
  fs::remove(folder / "last");
  fs::copy(store.path_of(1), folder / "last", fs::copy_options::recursive);
  store.recover();
  EXPECT_EQ(last(), "step-00000001");
  Checkpoint(folder / "set-aside/last").verify();
}

TEST_F(Store, SetsLaterCheckpointsAsideWithoutOverwritingAny) {
  for (const int64_t step : {1, 2, 3}) save(step);
  store.link("best", 2);
  fs::remove(store.path_of(3) / kCheckpointManifestFile);
  const fs::path aside = folder / "set-aside";
  EXPECT_THAT(store.set_aside_after(1),
              ElementsAre(aside / "step-00000002", aside / "step-00000003"));
  save(2);
  EXPECT_THAT(store.set_aside_after(1), ElementsAre(aside / "step-00000002.2"));
  EXPECT_THAT(names(), ElementsAre("last", "set-aside", "step-00000001"));
  EXPECT_EQ(last(), "step-00000001");
  Checkpoint(aside / "step-00000002").verify();
}

TEST_F(Store, PublishesNothingIfARanksFilesAreOnAnotherDisk) {
  const CheckpointStore elsewhere(scratch / "another-node");
  const std::vector receipts{store.stage(1, 0, {{{"model", {floats("a", {}, 0, {1})}}}}),
                             elsewhere.stage(1, 1, {{{"model", {floats("b", {}, 0, {1})}}}})};
  EXPECT_THAT(error_of([&] { store.commit(info_of(1), receipts); }), HasSubstr("all nodes share"));
  EXPECT_FALSE(newest());
}

}  // namespace
}  // namespace dshost::store

#include <dshost/data.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <thread>

#include "tests/unit/store/fixture.hpp"

namespace dshost::store {
namespace {

// Runs `body` in a child process, whose status is 0 if it returns true.
template <class Body>
pid_t spawn(const Body& body) {
  const pid_t child = ::fork();
  if (child < 0) throw std::runtime_error("cannot fork");
  if (child > 0) return child;
  try {
    ::_exit(body() ? 0 : 1);
  } catch (...) {
    ::_exit(2);
  }
}

int wait_for(pid_t child) {
  int status = 0;
  ::waitpid(child, &status, 0);
  return status;
}

class Durability : public StoreTest {
 protected:
  [[nodiscard]] bool is_sound(int64_t step) const {
    return error_of([&] { Checkpoint(store.path_of(step)).verify(); }) == "nothing thrown";
  }

  // Saves, replaces, links and prunes from `step` on, and reports each commit, until it is killed.
  [[nodiscard]] bool keep_saving(int64_t step, int reports) const {
    for (;; ++step) {
      save(info_of(step), static_cast<float>(step));
      if (::write(reports, &step, sizeof step) < 0) return false;
      save(info_of(step), static_cast<float>(step));
      store.link("best", step);
      for (const auto& [older, path] : find_steps(folder)) {
        if (older < step && !store.remove(older, {"best"})) return false;
      }
    }
  }

  // Returns the last step that the writer reported. The delay is in hundredths of the time of its
  // first save, so that kills land all over its cycle on any disk.
  [[nodiscard]] int64_t kill_a_writer(int64_t first_step, int64_t delay) const {
    std::array<int, 2> pipe{};
    EXPECT_EQ(::pipe(pipe.data()), 0);
    const auto start = std::chrono::steady_clock::now();
    const pid_t writer = spawn([&] {
      ::close(pipe[0]);
      return keep_saving(first_step, pipe[1]);
    });
    ::close(pipe[1]);
    int64_t committed = -1;
    EXPECT_GT(::read(pipe[0], &committed, sizeof committed), 0);
    std::this_thread::sleep_for((std::chrono::steady_clock::now() - start) * delay / 100);
    ::kill(writer, SIGKILL);
    EXPECT_EQ(WTERMSIG(wait_for(writer)), SIGKILL);
    while (::read(pipe[0], &committed, sizeof committed) > 0) {
    }
    ::close(pipe[0]);
    return committed;
  }
};

TEST_F(Durability, EveryFlippedBitAndTruncationIsCaught) {
  save(1);
  int files = 0;
  for (const auto& entry : fs::recursive_directory_iterator(store.path_of(1))) {
    if (entry.is_directory()) continue;
    ++files;
    const std::string original = slurp(entry);
    std::fstream file(entry.path(), std::ios::in | std::ios::out | std::ios::binary);
    for (int at = 0; at < std::ssize(original); ++at) {
      for (const int mask : {1, 2, 4, 8, 16, 32, 64, 128, 255, 0}) {
        file.seekp(at).put(static_cast<char>(original[at] ^ mask)).flush();
        ASSERT_EQ(is_sound(1), mask == 0) << entry << ", byte " << at << ", mask " << mask;
      }
    }
    for (size_t size = original.size(); size-- > 0;) {
      fs::resize_file(entry, size);
      ASSERT_FALSE(is_sound(1)) << entry << " cut to " << size;
    }
    spill(entry, original + "\n");
    ASSERT_FALSE(is_sound(1)) << entry << " with a byte added";
    spill(entry, original);
  }
  EXPECT_EQ(files, 4);
}

class KilledWriters : public Durability, public testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(Seeds, KilledWriters, testing::Range(0, 8));

TEST_P(KilledWriters, LoseNothingCommittedAndLeaveNoLitter) {
  if (GetParam() > 0 && std::getenv("DSHOST_FULL_TESTS") == nullptr) {
    GTEST_SKIP() << "slow: run ./dev test --full";
  }
  int64_t step = 0;
  for (uint64_t round = 0; round < 25; ++round) {
    SCOPED_TRACE(round);
    const int64_t committed =
        kill_a_writer(step + 1, static_cast<int64_t>(dsh_mix(GetParam(), round) % 300));
    store.recover();
    const auto checkpoint = newest();
    ASSERT_TRUE(checkpoint);
    step = checkpoint->info().step;
    ASSERT_GE(step, committed);
    ASSERT_THAT(read_floats(checkpoint->section("model"), "w", 0, 4), ElementsAre(step, 2, 3, 4));
    ASSERT_EQ(last(), step_name(step));
    for (const std::string& name : names()) {
      ASSERT_TRUE(name == "last" || name == "best" || parse_step_name(name)) << name;
      Checkpoint(folder / name).verify();
    }
  }
}

TEST_F(Durability, AReplacementKilledBetweenItsRenamesIsUndone) {
  save(1);
  fs::rename(store.path_of(1), folder / ".replaced-step-00000001");
  std::ignore = store.stage(1, 0, {{{"model", {floats("w", {}, 0, {9})}}}});
  const auto before = names();
  EXPECT_EQ(newest()->info().step, 1);
  EXPECT_EQ(store.list("run").size(), 1);
  EXPECT_EQ(names(), before) << "reading must not write";

  store.recover();
  EXPECT_THAT(names(), ElementsAre("last", "step-00000001"));
  EXPECT_THAT(read_floats(newest()->section("model"), "w", 0, 1), ElementsAre(1));
}

TEST_F(Durability, RecoveryLeavesAUsersOwnFilesAlone) {
  save(1);
  spill(folder / ".notes", "mine");
  fs::create_directory(folder / "step-best");
  fs::create_symlink("../not-mounted", folder / "archive");
  store.recover();
  EXPECT_THAT(names(), ElementsAre(".notes", "archive", "last", "step-00000001", "step-best"));
}

TEST_F(Durability, AFailedWriteLeavesEarlierCheckpointsWhole) {
  save(1);
  // The first limit stops a tensor file, and the second only the manifest.
  for (const auto& [limit, victim] :
       {std::pair{50U, "model.safetensors"}, {300U, "manifest.json"}}) {
    for (const int64_t step : {1, 2}) {
      const rlimit small{limit, limit};
      const std::string expected = std::string(victim) + ": File too large";
      const pid_t writer = spawn([&] {
        std::signal(SIGXFSZ, SIG_IGN);
        ::setrlimit(RLIMIT_FSIZE, &small);
        const std::string error = error_of([&] { save(info_of(step), 9); });
        store.abandon(step);
        return error.ends_with(expected);
      });
      EXPECT_EQ(wait_for(writer), 0) << expected;
      EXPECT_THAT(names(), ElementsAre("last", "step-00000001"));
      EXPECT_THAT(read_floats(newest()->section("model"), "w", 0, 1), ElementsAre(1));
    }
  }
}

}  // namespace
}  // namespace dshost::store

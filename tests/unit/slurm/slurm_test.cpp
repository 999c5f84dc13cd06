#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <dshost/sdk/host.hpp>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <random>
#include <set>
#include <sstream>

#include "plugins/accelerator/cuda/isolation.hpp"
#include "plugins/callback/slurm/controller.hpp"
#include "plugins/callback/slurm/environment.hpp"
#include "plugins/callback/slurm/idle_attempts.hpp"
#include "plugins/callback/slurm/job_watch.hpp"
#include "plugins/callback/slurm/notation.hpp"
#include "plugins/callback/slurm/srun_note.hpp"
#include "plugins/callback/slurm/tool.hpp"

namespace slurm {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Names = std::vector<std::string>;
using Variables = std::map<std::string, std::string>;

template <class Error, class Body>
testing::AssertionResult fails_with(const std::string& expected, const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    if (std::string(error.what()).find(expected) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

class InFolder : public testing::Test {
 protected:
  InFolder() { fs::create_directories(folder); }
  ~InFolder() override { fs::remove_all(folder); }

  fs::path folder = fs::temp_directory_path() / ("dshost-slurm-test-" + std::to_string(::getpid()));
};

class AgainstScontrol : public InFolder {
 protected:
  void SetUp() override {
    // It contacts no controller, but without a file it would search the DNS for one.
    const fs::path config = folder / "slurm.conf";
    std::ofstream(config) << "ClusterName=test\nSlurmctldHost=localhost\n";
    ::setenv("SLURM_CONF", config.c_str(), /*overwrite=*/1);
    try {
      run_tool({"scontrol", "--version"});
    } catch (const MissingTool& error) {
      const char* ci = std::getenv("CI");
      ASSERT_FALSE(ci != nullptr && std::string(ci) == "true") << error.what();
      GTEST_SKIP() << error.what();
    }
  }

  static Names hostnames(const std::string& list) {
    std::istringstream lines(run_tool({"scontrol", "show", "hostnames", list}));
    return {std::istream_iterator<std::string>(lines), {}};
  }
};

TEST_F(AgainstScontrol, NodeListsExpandAlike) {
  for (const char* list :
       {"n", "n7", "a,b", "n[1-3]", "n[01-04,07]", "n[8-11]", "n[099-101],n5", "n[9-011]",
        "n[2,2,1]", "127.0.0.[1-2]", "gpu-a100-[0009-0010],login.example", "r[1-2]n[08-10,3]",
        "n[1-2][3-4]", "[1-2]", "n[0-2000]"}) {
    EXPECT_EQ(expand_node_list(list), hostnames(list)) << list;
  }
}

TEST_F(AgainstScontrol, RandomSetsOfNodesSurviveItsCompression) {
  std::seed_seq seed{4};
  std::mt19937 random(seed);
  const Names prefixes{"n", "n00", "gpu-", "r1c2n", "10.0.0."};
  for (int round = 0; round < 40; ++round) {
    std::string names;
    for (int group = 0; group < 4; ++group) {
      const std::string& prefix = prefixes[random() % prefixes.size()];
      for (auto number = random() % 105; random() % 8 != 0; number += 1 + random() % 5 / 4) {
        names += prefix + std::to_string(number) + ",";
      }
    }
    const std::string list = run_tool({"scontrol", "show", "hostlist", names + "login"});
    EXPECT_EQ(expand_node_list(list), hostnames(list)) << list;
  }
}

// SLURM 22.05 puts these in another order, though with the same one first.
TEST_F(AgainstScontrol, ThreeBracketsGiveTheSameNodes) {
  const Names ours = expand_node_list("r[1-2]b[3-4]n[5-6]");
  const Names theirs = hostnames("r[1-2]b[3-4]n[5-6]");
  EXPECT_EQ(ours.front(), theirs.front());
  EXPECT_EQ(std::multiset(ours.begin(), ours.end()), std::multiset(theirs.begin(), theirs.end()));
}

TEST(Notation, TextMayFollowABracket) {
  EXPECT_EQ(expand_node_list("n[1-2]-ib"), (Names{"n1-ib", "n2-ib"}));
}

TEST(Notation, BadNodeListsAreRefused) {
  for (const char* list : {"", "a,,b", "n[", "n]", "n[]", "n[1-]", "n[-1]", "n[3-1]", "n[a]",
                           "n[1,]", "n[[1]]", "n[1-2-3]", "n[99999999999]"}) {
    EXPECT_THROW(expand_node_list(list), std::invalid_argument) << list;
  }
  EXPECT_THROW(expand_node_list(std::string(256, 'n')), std::invalid_argument);
}

TEST(Notation, HugeListsAreRefused) {
  EXPECT_EQ(expand_node_list("n[1-65536]").size(), kMostNodes);
  for (const char* list : {"n[0-4294967295]", "a[1-60000]b[1-60000]", "a[1-65536],b"}) {
    EXPECT_TRUE(fails_with<std::invalid_argument>("65536 nodes", [&] { expand_node_list(list); }));
  }
  EXPECT_THROW(expand_task_counts("1(x4000000000)"), std::invalid_argument);
}

TEST(Notation, TaskCountsRepeat) {
  EXPECT_EQ(expand_task_counts("4(x2),3,12(x1)"), (std::vector<uint32_t>{4, 4, 3, 12}));
  for (const char* counts : {"", "2(x", "2(x)", "(x2)", "2(3)", "2,"}) {
    EXPECT_THROW(expand_task_counts(counts), std::invalid_argument) << counts;
  }
}

TEST(Notation, TimesAreReadAsSqueuePrintsThem) {
  EXPECT_EQ(parse_time("9:58"), 9min + 58s);
  EXPECT_EQ(parse_time("4:00:01"), 4h + 1s);
  EXPECT_EQ(parse_time("365-01:02:03"), 365 * 24h + 1h + 2min + 3s);
  EXPECT_EQ(parse_time("UNLIMITED"), std::nullopt);
  for (const char* time : {"", "5", "1-2:3", "1:2:3:4", "1:x", "-1:00:00"}) {
    EXPECT_THROW(parse_time(time), std::invalid_argument) << time;
  }
}

Environment from(Variables variables) {
  return [variables = std::move(variables)](const char* name) {
    const auto found = variables.find(name);
    return found == variables.end() ? nullptr : found->second.c_str();
  };
}

constexpr int kShell = 100;

// The last of five tasks on two nodes.
std::optional<Task> task_with(Variables changes) {
  changes.insert({{"SLURM_STEP_ID", "1"},
                  {"SLURM_STEP_NODELIST", "n[09-10]"},
                  {"SLURM_STEP_TASKS_PER_NODE", "3,2"},
                  {"SLURM_STEP_NUM_TASKS", "5"},
                  {"SLURM_PROCID", "4"},
                  {"SLURM_NODEID", "1"},
                  {"SLURM_LOCALID", "1"},
                  {"SLURM_TASK_PID", "99"}});
  return read_task(from(changes), [](int task) { return task == kShell; });
}

TEST(Environment, ATaskKnowsItsPlaceOnUnevenNodes) {
  const Task task = task_with({}).value();
  EXPECT_EQ(std::tuple(task.index, task.count, task.local_index, task.local_count, task.first_node),
            std::tuple(4, 5, 1, 2, "n09"));
}

TEST(Environment, ATaskHasTheCoresThatItAskedForOrAShareOfTheNodes) {
  EXPECT_EQ(task_with({})->cores, 0);
  EXPECT_EQ(task_with({{"SLURM_CPUS_ON_NODE", "16"}})->cores, 8);
  EXPECT_EQ(task_with({{"SLURM_CPUS_ON_NODE", "16"}, {"SLURM_CPUS_PER_TASK", "3"}})->cores, 3);
}

TEST(Environment, ShellsAreNotTasks) {
  EXPECT_FALSE(task_with({{"SLURM_STEP_ID", ""}}));
  EXPECT_FALSE(task_with({{"SLURM_STEP_ID", "4294967290"}}));
  EXPECT_FALSE(task_with({{"SLURM_PTY_PORT", "40000"}, {"SLURM_TASK_PID", "100"}}));
  EXPECT_TRUE(task_with({{"SLURM_PTY_PORT", "40000"}}));
}

TEST(Environment, AHeterogeneousJobBeginsAtTheFirstComponentOfTheStep) {
  Variables job{{"SLURM_JOB_ID", "7"},
                {"SLURM_JOB_ID_HET_GROUP_0", "7"},
                {"SLURM_JOB_NODELIST_HET_GROUP_0", "n11"},
                {"SLURM_JOB_NODELIST_HET_GROUP_1", "n10"},
                {"SLURM_JOB_NODELIST_HET_GROUP_2", "n09"},
                {"SLURMD_NODENAME", "n09"},
                {"SLURM_LOCALID", "2"}};
  EXPECT_EQ(task_with(job)->first_node, "n10");
  EXPECT_EQ(task_with(job)->local_count, 3);
  job["SLURM_JOB_ID"] = "12";  // which job 7 submitted
  EXPECT_EQ(task_with(job)->first_node, "n09");
}

TEST(Environment, ATaskHasTheGpusThatItAskedForOrIsBoundTo) {
  const auto gpus = [](const char* on_node, const char* per_task, const char* visible,
                       const char* layout = "2(x2)") {
    return task_with({{"SLURM_STEP_TASKS_PER_NODE", layout},
                      {"SLURM_STEP_NUM_TASKS", layout == std::string("2(x2)") ? "4" : "5"},
                      {"SLURM_PROCID", "3"},
                      {"SLURM_GPUS_ON_NODE", on_node},
                      {"SLURM_GPUS_PER_TASK", per_task},
                      {"CUDA_VISIBLE_DEVICES", visible}})
        ->gpus;
  };
  EXPECT_EQ(gpus("4", "2", "2,3"), 2);
  EXPECT_EQ(gpus("4", "a100:2", "", "3,2"), 2);
  EXPECT_EQ(gpus("4", "", "2,3"), 2);
  EXPECT_EQ(gpus("4", "", "2,3", "3,2"), 1);
  EXPECT_EQ(gpus("4", "", "0,1,2,3"), 1);
  EXPECT_EQ(gpus("1", "", "0"), 0);
  EXPECT_EQ(gpus("", "2", ""), 0);
}

TEST(Environment, ImpossiblePlacesAreRefusedWithTheCause) {
  const std::vector<std::pair<Variables, std::string>> cases{
      {{{"SLURM_LOCALID", ""}}, "SLURM_LOCALID is not set"},
      {{{"SLURM_STEP_NODELIST", "n[1"}}, "SLURM_STEP_NODELIST: 'n[1' lacks a ]"},
      {{{"SLURM_NODEID", "2"}}, "on node 2 of 2"},
      {{{"SLURM_PROCID", "5"}}, "task 5 of 5"},
      {{{"SLURM_LOCALID", "2"}}, "cannot be number 2"},
      {{{"SLURM_STEP_TASKS_PER_NODE", "3(x2)"}}, "with 3(x2) tasks a node"}};
  for (const auto& test : cases) {
    EXPECT_TRUE(fails_with<dshost::UsageError>(test.second, [&] { task_with(test.first); }));
  }
}

TEST(Environment, AnArraysLastElementIsNotTheArray) {
  const Variables last{
      {"SLURM_JOB_ID", "12"}, {"SLURM_ARRAY_JOB_ID", "12"}, {"SLURM_ARRAY_TASK_ID", "3"}};
  EXPECT_EQ(read_job(from(last))->id, "12_3");
  EXPECT_EQ(read_job(from({{"SLURM_JOB_ID", "12"}}))->id, "12");
  const Variables other{
      {"SLURM_JOB_ID", "13"}, {"SLURM_ARRAY_JOB_ID", "12"}, {"SLURM_ARRAY_TASK_ID", "0"}};
  EXPECT_EQ(read_job(from(other))->id, "13");
  EXPECT_FALSE(read_job(from({})));
}

TEST(Port, NeighbouringJobsAndStepsDifferAndAreNotEphemeral) {
  for (const uint32_t first : {1U, 67'000'000U, UINT32_MAX - 150}) {
    std::set<int32_t> ports;
    for (uint32_t i = 0; i < 150 * 64; ++i) ports.insert(derive_port(first + i / 64, i % 64));
    EXPECT_EQ(ports.size(), 150U * 64);
    EXPECT_GT(*ports.begin(), 1024);
    EXPECT_LT(*ports.rbegin(), 32768);
  }
}

TEST(Tool, ArgumentsMeetNoShell) { EXPECT_EQ(run_tool({"echo", "$HOME; *"}), "$HOME; *"); }

TEST(Tool, AFailureCarriesWhatWasPrinted) {
  EXPECT_TRUE(fails_with<std::runtime_error>(
      "failed: bad: news", [] { run_tool({"sh", "-c", "echo bad >&2; echo news; exit 1"}); }));
}

TEST(Tool, ItSurvivesTheSignalsThatStopARun) {
  for (const std::string signal : {"TERM", "INT", "HUP", "USR1", "USR2"}) {
    EXPECT_EQ(run_tool({"bash", "-c", "kill -" + signal + " $$; echo alive"}), "alive");
  }
}

TEST(Tool, OneThatHangsIsEnded) {
  EXPECT_TRUE(fails_with<std::runtime_error>("`sleep 600` did not answer",
                                             [] { run_tool({"sleep", "600"}, 10ms); }));
}

// Stand-ins for a controller that fails, which the real one does not do on request.
class Controller : public InFolder {
 protected:
  Controller() { ::setenv("PATH", folder.c_str(), /*overwrite=*/1); }
  ~Controller() override { ::setenv("PATH", path_.c_str(), /*overwrite=*/1); }

  // Each call gives the next answer, and fails if that is empty.
  void add_tool(const std::string& name, const Names& answers) const {
    std::ofstream script(folder / name);
    script << "#!/bin/bash\necho >> $0.calls\nmapfile calls < $0.calls\nanswers=(''";
    for (const std::string& answer : answers) script << " '" << answer << "'";
    script << ")\nanswer=${answers[${#calls[@]}]}\n[[ $answer ]] && echo \"$answer\"\n";
    fs::permissions(folder / name, fs::perms::owner_all);
  }

  Requeue requeue(bool is_wanted) const {
    return requeue_if_due({.id = "7", .number = 7}, is_wanted, {0ms, 0ms});
  }

  static constexpr const char* kPreempted = "7 RUNNING 1 1 N/A 10:00 9:00 Ystday 12:00";

 private:
  std::string path_ = std::getenv("PATH");
};

TEST_F(Controller, ARequeueOutlastsAFailureOfEachTool) {
  add_tool("squeue", {"", kPreempted, kPreempted});
  add_tool("scontrol", {"", "done"});
  EXPECT_EQ(requeue(false), Requeue::kDone);
}

TEST_F(Controller, AJobThatIsCancelledBetweenTriesIsNotRequeued) {
  add_tool("squeue", {kPreempted, "7 COMPLETING 1 1 N/A 10:00 9:00 N/A"});
  add_tool("scontrol", {"", "done"});
  EXPECT_EQ(requeue(true), Requeue::kAlreadyEnding);
}

TEST_F(Controller, WithoutAnAnswerOnlyAWantedRequeueIsTried) {
  add_tool("squeue", {});
  add_tool("scontrol", {"done"});
  EXPECT_THROW(requeue(false), std::runtime_error);
  EXPECT_EQ(requeue(true), Requeue::kDone);
}

TEST(JobWatch, ItAsksAgainAfterFailuresAndAfterAnswers) {
  const auto query = [calls = 0](const std::stop_token& /*stop*/) mutable {
    if (++calls < 3) throw std::runtime_error("no answer");
    return JobStatus{.time_limit = calls == 3 ? 10min : 20min};
  };
  JobWatch watch(query, 1ms, 2ms);
  while (watch.take_news().value_or(JobStatus{}).time_limit != 20min)
    std::this_thread::sleep_for(1ms);
}

using Note = InFolder;

TEST_F(Note, ItIsFoundUnderAnotherMountOrTheRunIsRefused) {
  const Environment environment = from({{"SLURM_DSHOST_NOTE", "/outside/.dshost-srun-7.abc"}});
  EXPECT_FALSE(SrunNote::find(environment, {.number = 8}));
  EXPECT_TRUE(fails_with<dshost::UsageError>("mount that folder",
                                             [&] { SrunNote::find(environment, {.number = 7}); }));

  std::ofstream(folder / ".dshost-srun-7.abc").close();
  const fs::path before = fs::current_path();
  fs::current_path(folder);
  const SrunNote note = SrunNote::find(environment, {.number = 7}).value();
  fs::current_path(before);
  note.ask_for_requeue();
  std::string wish;
  std::ifstream(folder / ".dshost-srun-7.abc") >> wish;
  EXPECT_EQ(wish, "requeue");
}

using GpuBinding = InFolder;

TEST_F(GpuBinding, NcclAvoidsDirectTransfersOnlyIfANeighboursGpuCannotBeOpened) {
  ::unsetenv("NCCL_P2P_DISABLE");
  for (const char* name : {"nvidia2", "nvidia3", "nvidiactl"}) std::ofstream(folder / name).close();
  EXPECT_FALSE(gpu::route_around_isolation(2, folder));
  EXPECT_EQ(std::getenv("NCCL_P2P_DISABLE"), nullptr);
  EXPECT_TRUE(gpu::route_around_isolation(3, folder));
  EXPECT_STREQ(std::getenv("NCCL_P2P_DISABLE"), "1");

  ::setenv("NCCL_P2P_DISABLE", "0", /*overwrite=*/1);
  EXPECT_FALSE(gpu::route_around_isolation(3, folder));
  EXPECT_STREQ(std::getenv("NCCL_P2P_DISABLE"), "0");
}

using IdleAttempts = InFolder;

TEST_F(IdleAttempts, AStepOrAnotherJobStartsTheCountAfresh) {
  EXPECT_EQ(count_idle_attempt(folder, "7_1", 5), 1);
  EXPECT_EQ(count_idle_attempt(folder, "7_1", 5), 2);
  EXPECT_EQ(count_idle_attempt(folder, "7_1", 6), 1);
  EXPECT_EQ(count_idle_attempt(folder, "8", 6), 1);
}

TEST_F(IdleAttempts, ACountThatCannotBeKeptIsAnError) {
  EXPECT_THROW(count_idle_attempt(folder / "missing", "7", 5), std::runtime_error);
}

}  // namespace
}  // namespace slurm

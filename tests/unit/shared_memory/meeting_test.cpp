#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <filesystem>

#include "job.hpp"

namespace cpu::shared_memory {
namespace {

using testing::HasSubstr;
namespace fs = std::filesystem;

constexpr uid_t kNobody = 65534;

int open_segments() {
  int count = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd")) {
    count += fs::read_symlink(entry).string().starts_with("/memfd:dshost") ? 1 : 0;
  }
  return count;
}

bool may_make_namespaces() {
  const pid_t child = fork();
  if (child == 0) _exit(unshare(CLONE_NEWNS | CLONE_NEWPID) == 0 ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

void mount_privately(const char* type, const char* where, const char* options) {
  ASSERT_EQ(unshare(CLONE_NEWNS), 0);
  ASSERT_EQ(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
  ASSERT_EQ(mount(type, where, type, 0, options), 0);
}

// Goes on as a process that sees no other, as in a container.
void enter_container() {
  ASSERT_EQ(unshare(CLONE_NEWPID), 0);
  if (const pid_t child = fork(); child != 0) {
    int status = -1;
    waitpid(child, &status, 0);
    _exit(status == 0 ? 0 : 1);
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  mount_privately("proc", "/proc", nullptr);
}

void expect_all_hindered(const std::function<void(int rank)>& prepare, const std::string& words) {
  Job job(3);
  job.run([&](int rank) {
    prepare(rank);
    const Outcome outcome = job.attend();
    EXPECT_EQ(outcome.channel, nullptr);
    EXPECT_TRUE(outcome.one_node);
    EXPECT_THAT(outcome.hindrance, HasSubstr(words));
    EXPECT_EQ(open_segments(), 0);
  });
}

TEST(Meeting, LeavesNothingThatCouldBeOpened) {
  Job job(2);
  job.run([&](int /*rank*/) {
    const auto channel = job.connect();
    EXPECT_EQ(open_segments(), 0);
  });
}

TEST(Meeting, OneRankThatDeclinesDecidesForAll) {
  Job job(3);
  job.run([&](int rank) {
    const Outcome outcome = job.attend(rank == 1 ? Wish::kNever : Wish::kAlways);
    EXPECT_EQ(outcome.channel, nullptr);
    EXPECT_EQ(outcome.wish, Wish::kNever);
    EXPECT_EQ(outcome.hindrance, "");
  });
}

TEST(Meeting, RanksOfTwoNodesShareNothingEvenIfTheyCould) {
  Job job(3);
  job.run([&](int rank) {
    const Outcome outcome = job.attend(Wish::kIfPossible, rank / 2);
    EXPECT_EQ(outcome.channel, nullptr);
    EXPECT_FALSE(outcome.one_node);
  });
}

TEST(Meeting, ALowLimitOnFileSizesIsNoSignal) {
  const auto limit_files = [](int /*rank*/) {
    const rlimit limit{1 << 20, 1 << 20};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
  };
  expect_all_hindered(limit_files, "rank 10 cannot share memory: `ulimit -f`");
}

TEST(Meeting, ALowLimitOnAnotherRanksFileSizesIsHarmless) {
  Job job(2);
  job.run([&](int rank) {
    const rlimit limit{1 << 20, 1 << 20};
    ASSERT_TRUE(rank == 0 || setrlimit(RLIMIT_FSIZE, &limit) == 0);
    const auto channel = job.connect();
    std::vector<float> values(kBeyondTheRing, 1);
    channel->wait(channel->start(sum_of(values)));
    EXPECT_EQ(values.back(), 2);
  });
}

TEST(Meeting, AllLearnOfARankInAnotherContainer) {
  if (!may_make_namespaces()) GTEST_SKIP() << "needs the right to make namespaces";
  expect_all_hindered([](int rank) { rank == 2 ? enter_container() : void(); },
                      "rank 12 cannot share memory: it does not see");
}

TEST(Meeting, ContainersWhoseProcessesHaveOneNumberAreToldApart) {
  if (!may_make_namespaces()) GTEST_SKIP() << "needs the right to make namespaces";
  const auto prepare = [](int rank) {
    enter_container();
    // At the very place where rank 0 will have its own.
    if (rank != 0) memfd_create("another", 0);
  };
  expect_all_hindered(prepare, "rank 11 cannot share memory: it does not see");
}

TEST(Meeting, ARankOfAnotherUserIsKeptOut) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root";
  const auto change_user = [](int rank) {
    if (rank != 1) return;
    ASSERT_EQ(setuid(kNobody), 0);
    prctl(PR_SET_DUMPABLE, 1);  // or it could not list its own descriptors
  };
  expect_all_hindered(change_user, "Permission denied");
}

TEST(Meeting, NeedsNoRoomInDevShm) {
  if (!may_make_namespaces()) GTEST_SKIP() << "needs the right to make namespaces";
  Job job(2);
  job.run([&](int /*rank*/) {
    mount_privately("tmpfs", "/dev/shm", "size=4k");
    const auto channel = job.connect();
    std::vector<float> values(kBeyondTheRing, 1);
    channel->wait(channel->start(sum_of(values)));
    EXPECT_EQ(values.back(), 2);
    EXPECT_TRUE(fs::is_empty("/dev/shm"));
  });
}

}  // namespace
}  // namespace cpu::shared_memory

#include "plugins/callback/tensorboard/event_file.hpp"

#include <sys/resource.h>

#include <csignal>

#include "plugins/callback/tensorboard/event_folder.hpp"
#include "plugins/callback/tensorboard/events.hpp"
#include "scratch.hpp"

namespace dshost::tensorboard {
namespace {

// Like a disk that fills up, it takes a part of a write and then fails.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit before_{};
};

class TensorBoardFile : public Scratch {
 protected:
  static std::string event(int64_t step) { return scalars_event({1, step}, {{"loss", 0.5}}); }

  static std::string write(const std::filesystem::path& path, int64_t steps) {
    EventFile file(path);
    for (int64_t step = 1; step <= steps; ++step) file.add(event(step));
    EXPECT_FALSE(file.flush());
    return contents(path);
  }
};

TEST_F(TensorBoardFile, ADiskThatFillsAtAnyByteLosesNothingOnceItHasRoom) {
  const std::string whole = write(folder / "whole", 3);
  for (size_t room = 0; room < whole.size(); ++room) {
    EventFile file(folder / "events");
    bool failed = false;
    {
      const FileSizeLimit limit(room);
      for (int64_t step = 1; step <= 3; ++step) {
        file.add(event(step));
        failed = static_cast<bool>(file.flush());
      }
    }
    ASSERT_TRUE(failed);
    ASSERT_EQ(file.bytes_written(), room);
    ASSERT_FALSE(file.flush());
    ASSERT_EQ(contents(file.path()), whole);
  }
}

TEST_F(TensorBoardFile, CuttingByStepKeepsOnlySoundRecords) {
  const std::string whole = write(folder / "whole", 3);
  const size_t each = whole.size() / 3;
  for (size_t at = 0; at < whole.size(); ++at) {
    const size_t kept = std::min<size_t>(at / each, 2) * each;
    std::ofstream(folder / "torn") << whole.substr(0, at);
    ASSERT_EQ(length_through_step(folder / "torn", 2), kept);
    std::string damaged = whole;
    damaged[at] ^= 1;
    std::ofstream(folder / "damaged") << damaged;
    ASSERT_EQ(length_through_step(folder / "damaged", 2), kept);
  }
}

TEST_F(TensorBoardFile, TheNextSortsLastEvenIfTheClockWentBack) {
  const auto first = EventFolder(folder).next_file(2e9);
  write(first, 1);
  EXPECT_GT(EventFolder(folder).next_file(1e9), first);
  EXPECT_LT(EventFolder(folder).settings_file(), first);
}

TEST_F(TensorBoardFile, OtherProgramsFilesAreLeftAlone) {
  const auto theirs = folder / "events.out.tfevents.1700000000.host.1.0";
  const std::string before = write(theirs, 3);
  const EventFolder events(folder);
  events.clear();
  EXPECT_EQ(contents(theirs), before);
}

}  // namespace
}  // namespace dshost::tensorboard

#include "host/plan/machine.hpp"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <map>

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

void exit_with_the_gpus_counted_after_initialising() {
  ::setenv("TEST_GPUS", "3", /*overwrite=*/1);
  void* driver = ::dlopen(MOCK_DRIVER, RTLD_NOW);
  reinterpret_cast<int (*)(unsigned)>(::dlsym(driver, "cuInit"))(0);
  std::_Exit(Machine::probe().count_gpus());
}

TEST(Machine, CountsTheGpusInAProcessThatAlreadyUsesThem) {
  EXPECT_EXIT(exit_with_the_gpus_counted_after_initialising(), testing::ExitedWithCode(3), "");
}

class WithoutADriver : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "machine-XXXXXX";
    ASSERT_NE(::mkdtemp(name.data()), nullptr);
    root = name;
  }
  void TearDown() override { fs::remove_all(root); }

  void create(const std::string& file) const {
    fs::create_directories((root / file).parent_path());
    ASSERT_TRUE(std::ofstream(root / file));
  }

  bool expects_gpus(const std::map<std::string, std::string>& variables = {}) const {
    const auto environment = [&](const char* name) {
      return variables.contains(name) ? variables.at(name).c_str() : nullptr;
    };
    return find_sign_of_gpus(environment, root).has_value();
  }

  fs::path root;
};

TEST_F(WithoutADriver, AMachineWithoutGpusExpectsNone) {
  create("dev/nvidiactl");
  create("dev/nvidia-uvm");
  EXPECT_FALSE(expects_gpus());
  EXPECT_FALSE(expects_gpus({{"CUDA_VISIBLE_DEVICES", "0"}}));
}

TEST_F(WithoutADriver, ADeviceCountsUnlessItIsHidden) {
  create("dev/nvidia3");
  EXPECT_TRUE(expects_gpus());
  for (const char* shown : {"0", "GPU-8f2a"}) {
    EXPECT_TRUE(expects_gpus({{"CUDA_VISIBLE_DEVICES", shown}}));
  }
  for (const char* hidden : {"", "-1", "NoDevFiles"}) {
    EXPECT_FALSE(expects_gpus({{"CUDA_VISIBLE_DEVICES", hidden}}));
  }
}

TEST_F(WithoutADriver, AJobExpectsWhatItWasGiven) {
  EXPECT_TRUE(expects_gpus({{"SLURM_JOB_ID", "7"}, {"SLURM_GPUS_ON_NODE", "2"}}));
  EXPECT_TRUE(expects_gpus({{"SLURM_JOB_ID", "7"}, {"SLURM_STEP_GPUS", "0"}}));
  create("dev/nvidia0");
  EXPECT_FALSE(expects_gpus({{"SLURM_JOB_ID", "7"}}));
}

TEST_F(WithoutADriver, OnlyApptainerHidesDevicesUnasked) {
  EXPECT_FALSE(expects_gpus({{"SINGULARITY_CONTAINER", "a.sif"}}));
  create("proc/driver/nvidia/gpus/0000:3b:00.0/information");
  EXPECT_TRUE(expects_gpus({{"SINGULARITY_CONTAINER", "a.sif"}}));
  EXPECT_FALSE(expects_gpus());
}

}  // namespace
}  // namespace dshost::host

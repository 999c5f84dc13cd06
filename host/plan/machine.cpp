#include "host/plan/machine.hpp"

#include <dlfcn.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <memory>
#include <optional>

#include "host/base/error.hpp"
#include "host/base/process.hpp"
#include "host/base/shared_array.hpp"

namespace dshost::host {
namespace {

int count_cores() {
  std::array<cpu_set_t, 8> mask{};  // one holds 1024 processors, and the kernel may have 8192
  if (::sched_getaffinity(0, sizeof(mask), mask.data()) != 0) throw_errno("sched_getaffinity");
  return CPU_COUNT_S(sizeof(mask), mask.data());
}

struct DriverAnswer {
  bool is_installed = false;
  int error = 0;  // a CUresult
  int gpus = 0;
};

DriverAnswer ask_cuda_driver() {
  constexpr int kStubLibrary = 34;  // what a toolkit has in the driver's place, to link against
  constexpr int kNoDevice = 100;
  void* driver = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (driver == nullptr) return {};
  const auto init = reinterpret_cast<int (*)(unsigned)>(::dlsym(driver, "cuInit"));
  const auto get_count = reinterpret_cast<int (*)(int*)>(::dlsym(driver, "cuDeviceGetCount"));
  if (init == nullptr || get_count == nullptr) return {};
  DriverAnswer answer{.is_installed = true, .error = init(0)};
  if (answer.error == kStubLibrary) return {};
  if (answer.error == kNoDevice) return {.is_installed = true};
  if (answer.error == 0) answer.error = get_count(&answer.gpus);
  return answer;
}

bool are_gpus_hidden(const Environment& environment) {
  const char* visible = environment("CUDA_VISIBLE_DEVICES");
  if (visible == nullptr) return false;
  // CUDA reads the list up to the first entry that is neither an index nor a UUID.
  const std::string_view list = visible;
  return std::isdigit(static_cast<unsigned char>(*visible)) == 0 && !list.starts_with("GPU-") &&
         !list.starts_with("MIG-");
}

std::optional<std::string> find_gpus_of_job(const Environment& environment) {
  if (are_gpus_hidden(environment)) return std::nullopt;
  const char* count = environment("SLURM_GPUS_ON_NODE");
  // Releases before 21.08 give only the list.
  const bool has_gpus = count != nullptr ? std::strtol(count, nullptr, 10) > 0
                                         : environment("SLURM_STEP_GPUS") != nullptr;
  return has_gpus ? std::optional("SLURM gave this job a GPU") : std::nullopt;
}

bool is_gpu_in_reach(const std::filesystem::path& device) {
  const std::string name = device.filename();
  const std::string_view prefix = "nvidia";
  // A cgroup that keeps a job from a device also fails this.
  return name.starts_with(prefix) &&
         std::isdigit(static_cast<unsigned char>(name[prefix.size()])) != 0 &&
         ::access(device.c_str(), R_OK | W_OK) == 0;
}

void refuse_missing_gpus(const DriverAnswer& answer) {
  if (!answer.is_installed) {
    if (const auto sign = find_sign_of_gpus(std::getenv, "/")) {
      throw std::runtime_error(*sign +
                               ", but the CUDA driver's libcuda.so.1 is missing; start Apptainer "
                               "with --nv, install the driver, or pass --accelerator cpu");
    }
  } else if (const auto sign = find_gpus_of_job(std::getenv)) {
    throw std::runtime_error(*sign +
                             ", but the CUDA driver finds none; check it with nvidia-smi, or pass "
                             "--accelerator cpu");
  }
}

// A Python program that we are a guest in may have initialised CUDA, and its child then could not.
std::optional<int> count_gpus_if_initialised() {
  const std::unique_ptr<void, int (*)(void*)> driver(
      ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), ::dlclose);
  if (!driver) return std::nullopt;
  const auto get_count = reinterpret_cast<int (*)(int*)>(::dlsym(driver.get(), "cuDeviceGetCount"));
  int gpus = 0;
  return get_count != nullptr && get_count(&gpus) == 0 ? std::optional(gpus) : std::nullopt;
}

// CUDA is unusable in processes forked after it was initialised, so a child asks in our place.
int count_gpus_in_child() {
  const SharedArray<DriverAnswer> answer(1);
  const pid_t child = fork_child("cannot start a process to count the GPUs");
  if (child == 0) {
    answer[0] = ask_cuda_driver();
    ::_exit(0);
  }
  int status = 0;
  if (::waitpid(child, &status, 0) < 0) throw_errno("waitpid");
  if (!WIFEXITED(status)) {
    throw std::runtime_error(
        "the CUDA driver crashed while counting the GPUs; repair it, or pass --accelerator cpu");
  }
  // To take this for a machine without GPUs would spend a GPU job's time on its CPUs.
  if (answer[0].error != 0) {
    throw std::runtime_error("the CUDA driver fails with error " + std::to_string(answer[0].error) +
                             "; check it with nvidia-smi, or pass --accelerator cpu");
  }
  if (answer[0].gpus == 0) refuse_missing_gpus(answer[0]);
  return answer[0].gpus;
}

}  // namespace

Machine Machine::probe() {
  return {.cores = count_cores(), .count_gpus = [count = std::make_shared<std::optional<int>>()] {
            if (!*count) *count = count_gpus_if_initialised();
            if (!*count) *count = count_gpus_in_child();
            return **count;
          }};
}

std::optional<std::string> find_sign_of_gpus(const Environment& environment,
                                             const std::filesystem::path& root) {
  namespace fs = std::filesystem;
  if (are_gpus_hidden(environment)) return std::nullopt;
  if (auto sign = find_gpus_of_job(environment)) return sign;
  // The node's GPUs are then those of other jobs.
  if (environment("SLURM_JOB_ID") != nullptr && environment("CUDA_VISIBLE_DEVICES") == nullptr) {
    return std::nullopt;
  }
  std::error_code absent;
  for (const fs::path& device : fs::directory_iterator(root / "dev", absent)) {
    if (is_gpu_in_reach(device)) return "there is a GPU at " + device.string();
  }
  // Apptainer's --contain leaves the devices out unless --nv asks for them. Under Docker or
  // Kubernetes, a container without devices was given no GPU.
  const bool is_contained = environment("SINGULARITY_CONTAINER") != nullptr &&
                            !fs::exists(root / "dev/nvidiactl", absent);
  if (is_contained && !fs::is_empty(root / "proc/driver/nvidia/gpus", absent) && !absent) {
    return "this machine has an NVIDIA GPU";
  }
  return std::nullopt;
}

}  // namespace dshost::host

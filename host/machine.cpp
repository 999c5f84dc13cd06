#include "host/machine.hpp"

#include <dlfcn.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <memory>
#include <optional>

#include "host/error.hpp"

namespace dshost::host {
namespace {

int count_cores() {
  std::array<cpu_set_t, 8> mask{};  // one holds 1024 processors, and the kernel may have 8192
  if (::sched_getaffinity(0, sizeof(mask), mask.data()) != 0) throw_errno("sched_getaffinity");
  return CPU_COUNT_S(sizeof(mask), mask.data());
}

int ask_cuda_driver() {
  void* driver = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (driver == nullptr) return 0;
  const auto init = reinterpret_cast<int (*)(unsigned)>(::dlsym(driver, "cuInit"));
  const auto get_count = reinterpret_cast<int (*)(int*)>(::dlsym(driver, "cuDeviceGetCount"));
  int count = 0;
  if (init == nullptr || get_count == nullptr || init(0) != 0 || get_count(&count) != 0) return 0;
  return count;
}

// CUDA is unusable in processes forked after it was initialised, so a child asks in our place.
int count_gpus_in_child() {
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) throw_errno("cannot start a process to count the GPUs");
  if (child == 0) {
    die_with_parent(parent);
    ::_exit(std::clamp(ask_cuda_driver(), 0, 255));
  }
  int status = 0;
  if (::waitpid(child, &status, 0) < 0) throw_errno("waitpid");
  if (!WIFEXITED(status)) {
    throw std::runtime_error(
        "the CUDA driver crashed while counting the GPUs; repair it, or pass --accelerator cpu");
  }
  return WEXITSTATUS(status);
}

}  // namespace

Machine Machine::probe() {
  return {.cores = count_cores(), .count_gpus = [count = std::make_shared<std::optional<int>>()] {
            if (!*count) *count = count_gpus_in_child();
            return **count;
          }};
}

void die_with_parent(int parent) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  // It may have ended before that call.
  if (::getppid() != parent) ::raise(SIGKILL);
}

}  // namespace dshost::host

#include "host/stand_in.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "host/error.hpp"
#include "host/machine.hpp"

namespace dshost::host {

void leave_stand_in() {
  std::fflush(nullptr);
  const pid_t stand_in = ::getpid();
  const pid_t launcher = ::fork();
  if (launcher < 0) throw_errno("cannot start the launcher");
  if (launcher == 0) {
    die_with_parent(stand_in);
    ::setsid();
    return;
  }
  int status = 0;
  if (::waitpid(launcher, &status, 0) < 0) throw_errno("waitpid");
  constexpr int kSignalled = 128;  // as a shell reports it
  ::_exit(WIFEXITED(status) ? WEXITSTATUS(status) : kSignalled + WTERMSIG(status));
}

void outlive_stand_in() { ::prctl(PR_SET_PDEATHSIG, SIGTERM); }

}  // namespace dshost::host

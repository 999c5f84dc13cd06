/* Linked into every program of a sanitized build, so that no report is missed. */
#include <dlfcn.h>
#include <sanitizer/lsan_interface.h>
#include <signal.h>
#include <stdlib.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names */
_Noreturn void __real__exit(int status);

/* A rank ends with _exit, which would pass over the check for leaks. */
_Noreturn void __wrap__exit(int status) {
  const int in_signal_handler = status == 128 + SIGINT;
  if (!in_signal_handler) __lsan_do_recoverable_leak_check();
  __real__exit(status);
}
/* NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming) */

/* Beside ASan, GCC's UBSan ignores log_path, because its call to set it binds to ASan's copy. */
__attribute__((constructor)) static void send_ubsan_reports_to_files(void) {
  void* ubsan = dlopen("libubsan.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (ubsan == NULL) return;
  void (*set_path)(const char*) = dlsym(ubsan, "__sanitizer_set_report_path");
  set_path(getenv("UBSAN_LOG_PATH"));
}

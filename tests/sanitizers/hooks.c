/* Linked into the programs of a sanitized build, so that no report is missed. */
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): given names */
int __lsan_do_recoverable_leak_check(void);
_Noreturn void __real__exit(int status);

/* A rank ends with _exit, which would pass over the check for leaks. One that has failed is not
 * checked: it must abandon the collectives that it has started, with their tensors. */
_Noreturn void __wrap__exit(int status) {
  const int has_failed = status == 1;
  const int in_signal_handler = status == 128 + SIGINT;
  if (!has_failed && !in_signal_handler) __lsan_do_recoverable_leak_check();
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

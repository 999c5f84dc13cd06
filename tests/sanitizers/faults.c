/* Commits the named fault as a rank would: in a child, whose end nobody minds. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void commit(const char* fault) {
  char* volatile block = malloc(8);
  volatile int number = INT_MAX;
  if (strcmp(fault, "heap-buffer-overflow") == 0) block[number % 8 + 1] = 0;
  if (strcmp(fault, "signed integer overflow") == 0) ++number;
  for (int i = 0; i < 100 && strcmp(fault, "Direct leak") == 0; ++i) block = malloc(8);
  free(block);
}

int main(int count, char** arguments) {
  if (count != 2) return 2;
  if (fork() == 0) {
    commit(arguments[1]);
    _exit(0);
  }
  wait(NULL);
  return 0;
}

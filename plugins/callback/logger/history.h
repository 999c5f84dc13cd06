/* The file of rows. Functions return false on failure, with the cause in errno. */
#ifndef DSHOST_LOGGER_HISTORY_H
#define DSHOST_LOGGER_HISTORY_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* A place in the file. The row that ends there tells this history from any other. */
typedef struct Mark {
  int64_t length;
  char* last_row; /* owned; NULL at the start of the file */
} Mark;

typedef struct History {
  FILE* file;
  Mark end;
} History;

/* Follow it with history_cut_to or history_cut_after. */
bool history_open(History* history, const char* path);
void history_close(History* history);

bool history_holds(const History* history, const Mark* mark);
bool history_cut_to(History* history, const Mark* mark);
/* Keeps the whole rows up to and including that step. */
bool history_cut_after(History* history, int64_t step);

/* Takes ownership of the row, which has reached the kernel when this returns. */
bool history_append(History* history, char* row);

#endif

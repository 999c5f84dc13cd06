#include "history.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "row.h"

static void advance(Mark* mark, char* row) {
  free(mark->last_row);
  mark->last_row = row;
  mark->length += (int64_t)strlen(row);
}

/* The seek is what lets a stream turn from reading to writing. */
static bool cut(History* history) {
  return ftruncate(fileno(history->file), history->end.length) == 0 &&
         fseeko(history->file, 0, SEEK_END) == 0;
}

bool history_open(History* history, const char* path) {
  *history = (History){.file = fopen(path, "a+e")};
  return history->file != NULL;
}

void history_close(History* history) {
  if (history->file != NULL) fclose(history->file);
  free(history->end.last_row);
  *history = (History){0};
}

bool history_holds(const History* history, const Mark* mark) {
  if (mark->last_row == NULL) return mark->length == 0;
  const int64_t start = mark->length - (int64_t)strlen(mark->last_row);
  if (fseeko(history->file, start, SEEK_SET) != 0) return false;
  for (const char* c = mark->last_row; *c != '\0'; ++c) {
    if (fgetc(history->file) != (unsigned char)*c) return false;
  }
  return true;
}

bool history_cut_to(History* history, const Mark* mark) {
  history->end.length = mark->length;
  if (mark->last_row != NULL) {
    history->end.last_row = strdup(mark->last_row);
    if (history->end.last_row == NULL) return false;
  }
  return cut(history);
}

bool history_cut_after(History* history, int64_t step) {
  if (fseeko(history->file, 0, SEEK_SET) != 0) return false;
  for (;;) {
    char* line = NULL;
    size_t capacity = 0;
    const ssize_t length = getline(&line, &capacity, history->file);
    /* A power cut can leave zeros in a file, which make a line longer than its text. */
    const bool text = length > 0 && (size_t)length == strlen(line);
    const int64_t found = text ? step_of_row(line) : -1;
    if (found < 0 || found > step) {
      free(line);
      return (length >= 0 || feof(history->file)) && cut(history);
    }
    advance(&history->end, line);
  }
}

bool history_append(History* history, char* row) {
  advance(&history->end, row);
  return fputs(row, history->file) != EOF && fflush(history->file) == 0;
}

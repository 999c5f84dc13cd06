/* One line of metrics.jsonl or of media/index.jsonl. */
#ifndef DSHOST_LOGGER_ROW_H
#define DSHOST_LOGGER_ROW_H

#include <dshost/callback.h>
#include <dshost/media.h>
#include <stdbool.h>

/* Each gives a JSON object and a newline. Free it. NULL if memory ran out. */
char* format_row(const dsh_progress* progress, const dsh_event* metrics);
char* format_media_row(const dsh_media_item* item);

/* The step of a line that those made, or -1 for a torn line or any other text. */
int64_t step_of_row(const char* line);

/* Parts of a line that format_row made. The name is still escaped, and has no quotes. */
typedef struct Field {
  const char* name;
  size_t name_length;
  const char* value;
  size_t value_length;
} Field;

/* Reads the next field of a line for which step_of_row succeeds. Returns false after the last. */
bool next_field(const char** cursor, Field* field);

#endif

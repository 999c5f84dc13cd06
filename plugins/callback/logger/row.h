/* One line of metrics.jsonl. */
#ifndef DSHOST_LOGGER_ROW_H
#define DSHOST_LOGGER_ROW_H

#include <dshost/callback.h>

/* The JSON object of a DSH_EVENT_METRICS and a newline. Free it. NULL if memory ran out. */
char* format_row(const dsh_progress* progress, const dsh_event* metrics);

/* The step of a line that format_row made, or -1 for a torn line or any other text. */
int64_t step_of_row(const char* line);

#endif

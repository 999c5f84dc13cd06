/* metrics.csv. It is made from metrics.jsonl alone, so it needs no state in checkpoints and can
 * always be made anew. Functions return false on failure, with the cause in errno. */
#ifndef DSHOST_LOGGER_CSV_H
#define DSHOST_LOGGER_CSV_H

#include <stdint.h>

#include "files.h"
#include "history.h"
#include "row.h"

typedef struct Column {
  char* name; /* owned; escaped as in JSON */
  Field cell; /* of the row being written; its value is NULL if the row has none */
} Column;

typedef struct Csv {
  Path path;
  Column* columns; /* in the order in which they first appeared */
  size_t column_count;
  bool current;   /* the file holds every row */
  int64_t length; /* of the file, while it is current */
  int rewrites;
  int64_t history_length_at_rewrite;
} Csv;

void csv_free(Csv* csv);

bool csv_rewrite(Csv* csv, const History* history);
/* Call it after each history_append. */
bool csv_follow(Csv* csv, const History* history);

#endif

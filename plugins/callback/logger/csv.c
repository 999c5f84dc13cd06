#include "csv.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* A new column means writing the whole file again. After this many times that waits until the
 * history has grown by a quarter, or a new name in every row would soon take all of the run's time.
 */
enum { kPromptRewrites = 32 };

typedef struct Rewrite {
  Csv* csv;
  const History* history;
} Rewrite;

void csv_free(Csv* csv) {
  for (size_t i = 0; i < csv->column_count; ++i) free(csv->columns[i].name);
  free(csv->columns);
}

/* Names come in the same order in every row, so the search starts after the last one found. */
static Column* column_of(Csv* csv, const Field* field, size_t start) {
  for (size_t i = 0; i < csv->column_count; ++i) {
    Column* column = &csv->columns[(start + i) % csv->column_count];
    if (strncmp(column->name, field->name, field->name_length) == 0 &&
        column->name[field->name_length] == '\0') {
      return column;
    }
  }
  Column* columns = realloc(csv->columns, (csv->column_count + 1) * sizeof *columns);
  if (columns == NULL) return NULL;
  csv->columns = columns;
  columns[csv->column_count] = (Column){.name = strndup(field->name, field->name_length)};
  return columns[csv->column_count].name != NULL ? &columns[csv->column_count++] : NULL;
}

/* Puts each of the row's values in its column, which it adds if need be. */
static bool fill_cells(Csv* csv, const char* row) {
  for (size_t i = 0; i < csv->column_count; ++i) csv->columns[i].cell.value = NULL;
  size_t next = 0;
  for (Field field; next_field(&row, &field);) {
    Column* column = column_of(csv, &field, next);
    if (column == NULL) return false;
    column->cell = field;
    next = (size_t)(column - csv->columns) + 1;
  }
  return true;
}

static void put_cells(FILE* out, const Csv* csv) {
  for (size_t i = 0; i < csv->column_count; ++i) {
    const Field* cell = &csv->columns[i].cell;
    if (i > 0) fputc(',', out);
    if (cell->value == NULL) continue;
    if (cell->value[0] == 'n') {
      fputs("NaN", out); /* null, which an empty cell would confuse with absent */
    } else {
      fwrite(cell->value, 1, cell->value_length, out);
    }
  }
  fputs("\r\n", out);
}

/* Undoes json_string for one character. */
static char next_character(const char** escaped) {
  const char* at = *escaped;
  if (at[0] == '\\' && at[1] == 'u' && strnlen(at, 6) == 6) {
    *escaped += 6;
    return (char)strtol((const char[]){at[4], at[5], '\0'}, NULL, 16);
  }
  if (at[0] == '\\' && at[1] != '\0') ++*escaped;
  return *(*escaped)++;
}

/* Whether a spreadsheet would take the name for a formula, a number or a date. A name that begins
 * with an apostrophe gets another, so that a reader can always strip one. */
static bool needs_apostrophe(const char* name) {
  if (name[0] == '\0') return false;
  const char* rest = name;
  const unsigned char first = (unsigned char)next_character(&rest);
  if (first <= ' ' || strchr("=+-@'", first) != NULL) return true;
  return strpbrk(name, "0123456789") != NULL &&
         name[strspn(name, "0123456789 .,:/%$()eE+-")] == '\0';
}

static void put_name(FILE* out, const char* name) {
  /* Semicolons too, which separate cells where the comma is the decimal mark. */
  const bool quoted = strpbrk(name, ",;\\") != NULL;
  if (quoted) fputc('"', out);
  if (needs_apostrophe(name)) fputc('\'', out);
  while (*name != '\0') {
    const char c = next_character(&name);
    if (c == '"') fputc('"', out);
    fputc(c, out);
  }
  if (quoted) fputc('"', out);
}

static bool has_ascii_names(const Csv* csv) {
  for (size_t i = 0; i < csv->column_count; ++i) {
    for (const char* c = csv->columns[i].name; *c != '\0'; ++c) {
      if ((unsigned char)*c > 0x7f) return false;
    }
  }
  return true;
}

static void put_header(FILE* out, const Csv* csv) {
  /* Excel reads UTF-8 only after a byte-order mark, which some other readers trip over. */
  if (!has_ascii_names(csv)) fputs("\xEF\xBB\xBF", out);
  for (size_t i = 0; i < csv->column_count; ++i) {
    if (i > 0) fputc(',', out);
    put_name(out, csv->columns[i].name);
  }
  fputs("\r\n", out);
}

/* Without `out` it only finds the columns. */
static bool put_rows(FILE* out, Csv* csv, const History* history) {
  char* line = NULL;
  size_t capacity = 0;
  bool fine = fseeko(history->file, 0, SEEK_SET) == 0;
  while (fine && getline(&line, &capacity, history->file) > 0) {
    if (step_of_row(line) < 0) continue;
    fine = fill_cells(csv, line);
    if (fine && out != NULL) put_cells(out, csv);
  }
  free(line);
  fine = fine && feof(history->file);
  return fseeko(history->file, 0, SEEK_END) == 0 && fine;
}

static bool put_file(FILE* out, const void* subject) {
  Csv* csv = ((const Rewrite*)subject)->csv;
  const History* history = ((const Rewrite*)subject)->history;
  if (!fill_cells(csv, "{\"step\": 0, \"epoch\": 0}") || !put_rows(NULL, csv, history))
    return false;
  put_header(out, csv);
  const bool written = put_rows(out, csv, history);
  csv->length = ftello(out);
  return written;
}

bool csv_rewrite(Csv* csv, const History* history) {
  if (csv->rewrites < kPromptRewrites) ++csv->rewrites;
  csv->history_length_at_rewrite = history->end.length;
  csv->current = replace_file(csv->path, put_file, &(Rewrite){csv, history});
  return csv->current;
}

/* Returns false if the file is not as it was left, as after a spreadsheet has saved it. */
static bool append_cells(Csv* csv) {
  struct stat status;
  if (stat(csv->path, &status) != 0 || status.st_size != csv->length) return false;
  FILE* out = fopen(csv->path, "ae");
  if (out == NULL) return false;
  put_cells(out, csv);
  const bool written = fflush(out) == 0 && ferror(out) == 0;
  csv->length = ftello(out);
  return fclose(out) == 0 && written;
}

bool csv_follow(Csv* csv, const History* history) {
  const size_t columns_before = csv->column_count;
  csv->current = csv->current && fill_cells(csv, history->end.last_row) &&
                 csv->column_count == columns_before && append_cells(csv);
  const bool due = csv->rewrites < kPromptRewrites ||
                   history->end.length >= csv->history_length_at_rewrite / 4 * 5;
  return csv->current || !due || csv_rewrite(csv, history);
}

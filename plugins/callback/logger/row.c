#include "row.h"

#include <float.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char kOpening[] = "{\"step\": ";
static const char kClosing[] = "}\n";

static void put_name(FILE* out, const char* name) {
  /* A second "step" or "epoch" would hide the row's own from most parsers. */
  const bool reserved = strcmp(name, "step") == 0 || strcmp(name, "epoch") == 0;
  fputs(reserved ? "\"logged/" : "\"", out);
  for (const unsigned char* c = (const unsigned char*)name; *c != '\0'; ++c) {
    if (*c < ' ') {
      fprintf(out, "\\u%04x", *c);
      continue;
    }
    if (*c == '"' || *c == '\\') fputc('\\', out);
    fputc(*c, out);
  }
  fputc('"', out);
}

static void put_number(FILE* out, double value) {
  char text[32] = "null";
  /* %g drops trailing zeros, so any value of up to DBL_DIG digits comes out at its shortest. */
  for (int digits = DBL_DIG; isfinite(value) && digits <= DBL_DECIMAL_DIG; ++digits) {
    snprintf(text, sizeof text, "%.*g", digits, value);
    if (strtod(text, NULL) == value) break;
  }
  fputs(text, out);
}

static void put_row(FILE* out, const dsh_progress* progress, const dsh_event* metrics) {
  fprintf(out, "%s%" PRId64 ", \"epoch\": %" PRId64, kOpening, progress->step, progress->epoch);
  for (uint64_t i = 0; i < metrics->metric_count; ++i) {
    fputs(", ", out);
    put_name(out, metrics->metric_names[i]);
    fputs(": ", out);
    put_number(out, metrics->metric_values[i]);
  }
  fputs(kClosing, out);
}

char* format_row(const dsh_progress* progress, const dsh_event* metrics) {
  /* Another plugin may have chosen a locale with a decimal comma. */
  const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
  if (plain == (locale_t)0) return NULL;
  const locale_t previous = uselocale(plain);

  char* row = NULL;
  size_t length = 0;
  FILE* out = open_memstream(&row, &length);
  if (out != NULL) {
    put_row(out, progress, metrics);
    const bool truncated = ferror(out) != 0;
    if (fclose(out) != 0 || truncated) {
      free(row);
      row = NULL;
    }
  }

  uselocale(previous);
  freelocale(plain);
  return row;
}

int64_t step_of_row(const char* line) {
  if (strncmp(line, kOpening, strlen(kOpening)) != 0) return -1;
  if (strcmp(line + strlen(line) - strlen(kClosing), kClosing) != 0) return -1;
  char* end = NULL;
  const int64_t step = strtoll(line + strlen(kOpening), &end, 10);
  return *end == ',' ? step : -1;
}

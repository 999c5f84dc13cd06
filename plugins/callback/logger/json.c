#include "json.h"

#include <float.h>
#include <locale.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

char* json_line(void (*put)(FILE* out, const void* subject), const void* subject) {
  /* Another plugin may have chosen a locale with a decimal comma. */
  const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
  if (plain == (locale_t)0) return NULL;
  const locale_t previous = uselocale(plain);

  char* line = NULL;
  size_t length = 0;
  FILE* out = open_memstream(&line, &length);
  if (out != NULL) {
    put(out, subject);
    const bool truncated = ferror(out) != 0;
    if (fclose(out) != 0 || truncated) {
      free(line);
      line = NULL;
    }
  }

  uselocale(previous);
  freelocale(plain);
  return line;
}

void json_string(FILE* out, const char* text, size_t length) {
  fputc('"', out);
  for (size_t i = 0; i < length; ++i) {
    const unsigned char c = (unsigned char)text[i];
    if (c < ' ') {
      fprintf(out, "\\u%04x", c);
      continue;
    }
    if (c == '"' || c == '\\') fputc('\\', out);
    fputc(c, out);
  }
  fputc('"', out);
}

void json_number(FILE* out, double value) {
  char text[32] = "null";
  /* %g drops trailing zeros, so any value of up to DBL_DIG digits comes out at its shortest. */
  for (int digits = DBL_DIG; isfinite(value) && digits <= DBL_DECIMAL_DIG; ++digits) {
    snprintf(text, sizeof text, "%.*g", digits, value);
    if (strtod(text, NULL) == value) break;
  }
  fputs(text, out);
}

/* Writing a line of JSON. */
#ifndef DSHOST_LOGGER_JSON_H
#define DSHOST_LOGGER_JSON_H

#include <stdio.h>

/* What `put` writes, whatever the process's locale. Free it. NULL if memory ran out. */
char* json_line(void (*put)(FILE* out, const void* subject), const void* subject);

void json_string(FILE* out, const char* text, size_t length);
/* The shortest text that reads back as the same double, or null if it is not finite. */
void json_number(FILE* out, double value);

#endif

/* Each thread's last error. */
#include "internal.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[1024];

int fail(int status, const char *format, ...) {
    /* An argument may be the previous message. */
    char draft[sizeof message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(draft, sizeof draft, format, arguments);
    va_end(arguments);
    strcpy(message, draft);
    return status;
}

const char *tuner_error(void) { return message; }

/* For kernels that call a function of TVM's registry, as `te.extern` may.
 *
 * Only a library with such a kernel has this file, and it loads only where TVM is loaded.
 */
#include <stddef.h>
#include <string.h>

typedef struct {
    const char *data;
    size_t size;
} byte_array;

int TVMFFIFunctionGetGlobal(const byte_array *name, void **function);
int TVMFFIFunctionCall(void *function, void *arguments, int count, void *result);
int TVMFFIHandleInitOnce(void **handle, int (*initialize)(void **));

static int look_up(void *library, const char *name, void **function) {
    return TVMFFIFunctionGetGlobal(&(byte_array){name, strlen(name)}, function) || !*function;
}

void *__TVMFFIEnvModLookupFromImports = look_up;
void *__TVMFFIFunctionCall = TVMFFIFunctionCall;
void *__TVMFFIHandleInitOnce = TVMFFIHandleInitOnce;

/* A stand-in libcuda.so.1 that, like the real one, reads CUDA_VISIBLE_DEVICES once, when it is started.
 * $FAKE_CUDA_UUIDS has 32 hexadecimal digits for each GPU. A context is its GPU's index plus one.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, NOT_INITIALIZED = 3 };
static int visible[16], count, started;
long current_gpu = -1;

int cuInit(unsigned flags) {
    char *listed = getenv("CUDA_VISIBLE_DEVICES");
    if (started++) return OK;
    if (!listed)
        for (; count < strlen(getenv("FAKE_CUDA_UUIDS")) / 32; count++) visible[count] = count;
    else
        for (char *word = strtok(strdup(listed), ","); word; word = strtok(NULL, ",")) visible[count++] = atoi(word);
    return OK;
}

int cuDeviceGetCount(int *out) { *out = count; return started ? OK : NOT_INITIALIZED; }
int cuDeviceGet(int *out, int ordinal) { *out = visible[ordinal]; return OK; }
int cuDevicePrimaryCtxRetain(long *context, int device) { *context = device + 1; return OK; }
int cuCtxSetCurrent(long context) { current_gpu = context - 1; return OK; }

int cuDeviceGetUuid(unsigned char *out, int device) {
    for (int at = 0; at < 16; at++) sscanf(getenv("FAKE_CUDA_UUIDS") + 32 * device + 2 * at, "%2hhx", out + at);
    return OK;
}

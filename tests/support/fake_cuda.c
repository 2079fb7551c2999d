/* A stand-in libcuda.so.1 that can be started and asked about its devices, and nothing more.
 * $FAKE_CUDA holds cuInit's result, the version, the number of devices and whether they offer DMA-BUF.
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { HANG = -2, CRASH, OK, INVALID_VALUE, NOT_INITIALIZED = 3, NO_DEVICE = 100, DMA_BUF_SUPPORTED = 124 };

static int error = NO_DEVICE, version, devices, dma_buf, started;

__attribute__((constructor)) static void read_settings(void) {
    if (getenv("FAKE_CUDA")) sscanf(getenv("FAKE_CUDA"), "%d %d %d %d", &error, &version, &devices, &dma_buf);
}

static int answer(int *out, int value) {
    if (!started) return NOT_INITIALIZED;
    *out = value;
    return OK;
}

int cuInit(unsigned flags) {
    if (error == CRASH) abort();
    if (error == HANG) pause();
    started = !error;
    return error;
}

int cuDriverGetVersion(int *out) { *out = version; return OK; }
int cuDeviceGetCount(int *out) { return answer(out, devices); }
int cuDeviceGet(int *out, int ordinal) { return answer(out, ordinal); }

int cuDeviceGetAttribute(int *out, int attribute, int device) {
    return attribute == DMA_BUF_SUPPORTED ? answer(out, dma_buf) : INVALID_VALUE;
}

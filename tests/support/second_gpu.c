/* Preloaded, it shows CUDA's users one GPU under two numbers. torch then keeps memory, streams and graphs for each. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

static __thread int current;

static void *find(void *library, const char *name) {
    void *(*stock)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    return stock(library, name);
}

static void *real(const char *name) {
    const char *libraries[] = {"libcudart.so.13", "libcudart.so.12", "libcuda.so.1"};
    for (int i = 0; i < 3; i++) {
        void *library = dlopen(libraries[i], RTLD_LAZY | (i < 2 ? RTLD_NOLOAD : 0));
        void *function = library ? find(library, name) : NULL;
        if (function)
            return function;
    }
    return NULL;
}

#define CALL(name, ...) ((__typeof__(name) *)real(#name))(__VA_ARGS__)

int cudaGetDeviceCount(int *count) {
    const int status = CALL(cudaGetDeviceCount, count);
    *count = 2;
    return status;
}

int cudaSetDevice(int device) {
    current = device;
    return CALL(cudaSetDevice, 0);
}

int cudaGetDevice(int *device) {
    *device = current;
    return 0;
}

int cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = 0;
    return 0;
}

int cudaGetDeviceProperties(void *out, int device) { return CALL(cudaGetDeviceProperties, out, 0); }
int cudaGetDeviceProperties_v2(void *out, int device) { return CALL(cudaGetDeviceProperties_v2, out, 0); }
int cudaDeviceGetAttribute(int *out, int kind, int device) { return CALL(cudaDeviceGetAttribute, out, kind, 0); }

int cudaMemcpyPeerAsync(void *target, int to, const void *source, int from, size_t bytes, void *stream) {
    return CALL(cudaMemcpyPeerAsync, target, 0, source, 0, bytes, stream);
}

/* The driver's functions are looked up by name. */
static int cuDeviceGet(int *out, int device) { return CALL(cuDeviceGet, out, 0); }
static int cuDevicePrimaryCtxRetain(void *out, int device) { return CALL(cuDevicePrimaryCtxRetain, out, 0); }

static int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return CALL(cuDevicePrimaryCtxGetState, 0, flags, active);
}

#define OWN(function) if (!strcmp(name, #function)) return function;

static void *own(const char *name) {
    OWN(cuDeviceGet) OWN(cuDevicePrimaryCtxRetain) OWN(cuDevicePrimaryCtxGetState)
    return NULL;
}

void *dlsym(void *library, const char *name) { return own(name) ? own(name) : find(library, name); }

int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, size_t flags, void *found) {
    const int status = CALL(cudaGetDriverEntryPointByVersion, name, out, version, flags, found);
    *out = own(name) ? own(name) : *out;
    return status;
}

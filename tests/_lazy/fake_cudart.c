/* Stands in for the CUDA runtime and a GPU, which CI lacks. Preload it into a program.
 *
 * It prints each launch, with a digest of the device code that was registered for the kernel, and
 * saves that code in FAKE_CUDA_OUTPUT. FAKE_CUDA_GPUS lists the compute capabilities, such as "80,90".
 * With FAKE_MANY_CPUS set, the machine also seems to have 1024 cores, most of which are idle.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

long sysconf(int name) {
  if (name == _SC_NPROCESSORS_ONLN && getenv("FAKE_MANY_CPUS")) return 1024;
  return ((long (*)(int))dlsym(RTLD_NEXT, "sysconf"))(name);
}

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *cpus) {
  int (*real)(pid_t, size_t, cpu_set_t *) = dlsym(RTLD_NEXT, "sched_getaffinity");
  int status = real(pid, size, cpus);
  if (status == 0 && getenv("FAKE_MANY_CPUS")) memset(cpus, 0xff, size);
  return status;
}

typedef struct { unsigned x, y, z; } dim3;
struct wrapper { int magic, version; const char *data; };
struct entry { const void *address; const char *name; struct wrapper *module; };

static struct entry entries[10000];
static int entry_count;
static __thread int device;

static int add(void **module, const void *address, const char *name) {
  entries[__atomic_fetch_add(&entry_count, 1, __ATOMIC_SEQ_CST)] =
      (struct entry){address, name, (struct wrapper *)module};
  return 0;
}

static int use(const char *action, const void *address) {
  for (int i = 0; i < entry_count; i++) {
    if (entries[i].address != address) continue;
    const char *data = entries[i].module->data;
    uint64_t size;
    memcpy(&size, data + 8, sizeof size);
    char path[4096];
    snprintf(path, sizeof path, "%s/%p.fatbin", getenv("FAKE_CUDA_OUTPUT"), (void *)data);
    FILE *file = fopen(path, "wb");
    fwrite(data, 16 + size, 1, file);
    fclose(file);
    printf("CUDA %s %s %s\n", action, entries[i].name, path);
    fflush(stdout);
    return 0;
  }
  return 98; /* cudaErrorInvalidDeviceFunction */
}

void **__cudaRegisterFatBinary(void *wrapper) { return wrapper; }
void __cudaRegisterFatBinaryEnd(void **module) {}
void __cudaUnregisterFatBinary(void **module) {}
int __cudaRegisterFunction(void **module, const void *address, char *symbol, const char *name) { return add(module, address, name); }
int __cudaRegisterVar(void **module, const void *address, char *symbol, const char *name) { return add(module, address, name); }
unsigned __cudaPushCallConfiguration(void) { return 0; }
int __cudaPopCallConfiguration(void) { return 0; }
int __cudaGetKernel(const void **handle, const void *address) { *handle = address; return 0; }
int __cudaLaunchKernel(const void *handle) { return use("launch", handle); }
int cudaLaunchKernel(const void *address) { return use("launch", address); }
int cudaFuncGetAttributes(void *attributes, const void *address) { return use("query", address); }
int cudaMemcpyToSymbol(const void *address) { return use("copy", address); }

int cudaGetDeviceCount(int *count) { *count = (strlen(getenv("FAKE_CUDA_GPUS")) + 1) / 3; return 0; }
int cudaGetDevice(int *current) { *current = device; return 0; }
int cudaSetDevice(int chosen) { device = chosen; return 0; }
int cudaDeviceGetAttribute(int *value, int attribute, int index) {
  *value = getenv("FAKE_CUDA_GPUS")[3 * index + (attribute == 76)] - '0';
  return 0;
}

/* The run-time part of a library with deferred kernels.
 *
 * CUDA knows a kernel or a device variable by a host address, which nvcc's code registers when the
 * library is loaded. Here those addresses stand for placeholders. The linker's `--wrap` sends each
 * call that takes such an address through this file, which has the real kernel compiled, registers
 * it under a new address, and passes that address on. A call that we miss reaches the placeholder,
 * which traps.
 *
 * No lock is held while a compiler runs. This file needs only the C library, and not even CUDA's
 * headers: it declares the little that it uses.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define WHOLE (-1) /* in place of a kernel's number, as in bundle.py */

/* Declares the real function, and starts the definition of its wrapper. The real one is weak, since
 * some versions of CUDA lack it. */
#define WRAP(result, name, parameters)                   \
  result __real_##name parameters __attribute__((weak)); \
  __attribute__((visibility("hidden"))) result __wrap_##name parameters

/* CUDA's types. */

typedef struct { unsigned x, y, z; } dim3;
struct fatbin_wrapper { int magic, version; const void *data, *unused; };
struct kernel_node { const void *kernel; dim3 grid, block; unsigned shared; void *arguments, *extra; };
enum { FATBIN_MAGIC = 0x466243b1, MAJOR_ATTRIBUTE = 75, MINOR_ATTRIBUTE = 76 };

int cudaGetDevice(int *);
int cudaGetDeviceCount(int *);
int cudaDeviceGetAttribute(int *, int, int);
void __cudaRegisterFatBinaryEnd(void **);

/* Our own types. */

/* A real kernel or variable, for one kind of GPU. CUDA knows it by this structure's address. */
struct real {
  int gpu;      /* the compute capability, such as 90 */
  void *handle; /* a kernel's cudaKernel_t, once a launch has asked for it */
  struct real *next;
};

/* A deferred kernel, or a device variable of a source that has such kernels. */
struct entity {
  const void *address;
  const char *name;
  struct source *source;
  int number;      /* a kernel's; a variable has WHOLE */
  size_t size;     /* a variable's */
  int is_constant; /* likewise */
  struct real *reals;
  struct entity *next_in_bucket, *next_in_source;
};

struct source {
  const void *placeholders; /* its device code, by which we recognise it */
  const char *digest;
  const char *const *names; /* of its deferred kernels, sorted */
  int count, first;         /* its part of `kernels` */
  void **registration;
  struct entity *entities;
};

#include "kernels.h" /* the link writes it; it defines `sources` and `kernels` */

__asm__(".pushsection " BUNDLE_SECTION ",\"a\"\n"
        "bundle_start: .incbin \"bundle.zip\"\n"
        "bundle_end:\n"
        ".popsection");
extern const char bundle_start[] __attribute__((visibility("hidden")));
extern const char bundle_end[] __attribute__((visibility("hidden")));

static struct entity *buckets[4093];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char library_path[PATH_MAX];
static const char *cache_directory; /* where the Python program last left a kernel */

/* Errors. */

/* libstdc++'s function that throws std::runtime_error. nvcc's own host code needs that library. */
void throw_runtime_error(const char *) __asm__("_ZSt21__throw_runtime_errorPKc") __attribute__((weak));

static void free_text(char **text) { free(*text); }

/* Raises in the caller, and frees the message. An error code would not do: few launches check it. */
__attribute__((noreturn)) static void fail(char *message) {
  __attribute__((cleanup(free_text))) char *owned = message;
  if (throw_runtime_error) throw_runtime_error(owned);
  fprintf(stderr, "cuda-build-ext: %s\n", owned);
  abort();
}

static void *allocate(size_t size) {
  void *memory = calloc(1, size);
  if (!memory) abort();
  return memory;
}

/* Registration, while the library is being loaded. */

__attribute__((constructor)) static void find_own_path(void) {
  /* The path may be relative, so it is resolved before the program can change its directory. */
  Dl_info info;
  if (!dladdr(bundle_start, &info) || !realpath(info.dli_fname, library_path)) library_path[0] = 0;
}

static struct entity *find_entity(const void *address) {
  struct entity *entity = buckets[(uintptr_t)address % COUNT(buckets)];
  while (entity && entity->address != address) entity = entity->next_in_bucket;
  return entity;
}

static void add_entity(struct entity *entity) {
  entity->next_in_source = entity->source->entities;
  entity->source->entities = entity;
  /* Under CUDA 12, all sources that instantiate a kernel share its address. The first one counts. */
  if (find_entity(entity->address)) return;
  struct entity **bucket = &buckets[(uintptr_t)entity->address % COUNT(buckets)];
  entity->next_in_bucket = *bucket;
  *bucket = entity;
}

static struct source *find_source(void **registration) {
  for (size_t i = 0; i < COUNT(sources); i++) {
    if (sources[i].registration == registration) return &sources[i];
  }
  return NULL;
}

static int compare_names(const void *name, const void *entry) {
  return strcmp(name, *(const char *const *)entry);
}

WRAP(void **, __cudaRegisterFatBinary, (const struct fatbin_wrapper *wrapper)) {
  void **registration = __real___cudaRegisterFatBinary(wrapper);
  for (size_t i = 0; i < COUNT(sources); i++) {
    if (sources[i].placeholders == wrapper->data) sources[i].registration = registration;
  }
  return registration;
}

WRAP(void, __cudaRegisterFunction,
     (void **registration, const void *address, const char *symbol, const char *name, int limit,
      void *a, void *b, void *c, void *d, void *e)) {
  __real___cudaRegisterFunction(registration, address, symbol, name, limit, a, b, c, d, e);
  struct source *source = find_source(registration);
  if (!source) return;
  const char *const *found = bsearch(name, source->names, source->count, sizeof name, compare_names);
  if (!found) return; /* the build has compiled it */
  int number = found - source->names;
  struct entity *kernel = &kernels[source->first + number];
  *kernel = (struct entity){.address = address, .name = name, .source = source, .number = number};
  add_entity(kernel);
}

WRAP(void, __cudaRegisterVar,
     (void **registration, const void *address, const char *symbol, const char *name, int is_extern,
      size_t size, int is_constant, int is_global)) {
  struct source *source = find_source(registration);
  if (!source) {
    __real___cudaRegisterVar(registration, address, symbol, name, is_extern, size, is_constant, is_global);
    return;
  }
  /* The placeholders' copy isn't registered, so that nothing can use it. */
  struct entity *variable = allocate(sizeof *variable);
  *variable = (struct entity){.address = address, .name = name, .source = source, .number = WHOLE,
                              .size = size, .is_constant = is_constant};
  add_entity(variable);
}

/* Reading a compiled kernel. kernel_store.py describes the files. */

struct kernel_file {
  size_t size; /* of `fatbin`; 0 says that the kernel is only in the whole source's module */
  size_t padding;
  struct { char magic[12]; uint32_t checksum; } header;
  char fatbin[];
};

static uint32_t crc32(uint32_t crc, const char *data, size_t size) {
  crc = ~crc;
  for (size_t i = 0; i < size; i++) {
    crc ^= (unsigned char)data[i];
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
  }
  return ~crc;
}

/* Returns the file's contents, or NULL if it is missing or damaged. */
static struct kernel_file *read_kernel(const char *directory, const struct source *source, int number, int gpu) {
  char name[100], path[PATH_MAX + 200];
  snprintf(name, sizeof name, "%s/sm_%d.%d", source->digest, gpu, number);
  snprintf(path, sizeof path, "%s/%s", directory, name);
  FILE *stream = fopen(path, "rbe");
  if (!stream) return NULL;
  struct stat status;
  struct kernel_file *file = NULL;
  if (fstat(fileno(stream), &status) == 0 && status.st_size >= (off_t)sizeof file->header) {
    file = allocate(sizeof *file + status.st_size);
    file->size = status.st_size - sizeof file->header;
    int is_whole = fread(&file->header, status.st_size, 1, stream) == 1 &&
                   memcmp(file->header.magic, "cbe kernel 1", sizeof file->header.magic) == 0 &&
                   file->header.checksum == crc32(crc32(0, name, strlen(name)), file->fatbin, file->size);
    if (!is_whole) {
      free(file);
      file = NULL;
    }
  }
  fclose(stream);
  return file;
}

/* Having a kernel compiled. first_use.py is the other end. */

static char *failure_text(const char *action, int error) {
  char *text;
  const char *format = "a deferred kernel of %s can't be compiled: %s failed: %s\n"
                       "  fix:  compile it ahead: cuda-build-ext warm --all %s";
  if (asprintf(&text, format, library_path, action, strerror(error), library_path) < 0) abort();
  return text;
}

/* Returns the descriptor of a file in memory that holds the bundle, or -1. The library's own file
 * would not do, since an upgrade may have replaced it. */
static int open_bundle(void) {
  int file = syscall(SYS_memfd_create, "cuda-build-ext", 1 /* MFD_CLOEXEC */);
  for (const char *next = bundle_start; file >= 0 && next < bundle_end;) {
    ssize_t written = write(file, next, bundle_end - next);
    if (written < 0 && errno != EINTR) {
      close(file);
      return -1;
    }
    if (written > 0) next += written;
  }
  return file;
}

/* Returns this process's Python. In a program of another kind, it is the one on PATH. */
static const char *find_python(char path[PATH_MAX]) {
  if (realpath("/proc/self/exe", path) && strncmp(strrchr(path, '/'), "/python", 7) == 0) return path;
  return "python3";
}

/* Starts the Python program with the bundle as its standard input. Returns an error number. */
static int start_program(const struct source *source, int number, int gpu, int bundle, int output, pid_t *pid) {
  char python[PATH_MAX], number_text[16], gpu_text[16];
  snprintf(number_text, sizeof number_text, "%d", number);
  snprintf(gpu_text, sizeof gpu_text, "%d", gpu);
  Dl_info runtime = {.dli_fname = ""}; /* the compiler may lie beside the CUDA runtime */
  dladdr((void *)cudaGetDevice, &runtime);
  const char *argv[] = {find_python(python), "-I", "-S", "/proc/self/fd/0", library_path,
                        runtime.dli_fname, source->digest, number_text, gpu_text, NULL};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, bundle, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  int error = posix_spawnp(pid, argv[0], &actions, NULL, (char *const *)argv, environ);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

/* Reads a reply, which ends with a zero byte. A fork of this process may keep the pipe open. */
static char *read_reply(int pipe_end) {
  enum { LIMIT = 1 << 16 };
  char *reply = allocate(LIMIT + 1);
  for (size_t length = 0; length < LIMIT && !memchr(reply, 0, length);) {
    ssize_t count = read(pipe_end, reply + length, LIMIT - length);
    if (count == 0 || (count < 0 && errno != EINTR)) break;
    if (count > 0) length += count;
  }
  return reply;
}

/* Has a kernel compiled, and returns the directory that it is in. */
static const char *compile(const struct source *source, int number, int gpu) {
  int bundle = open_bundle(), pipe_ends[2];
  if (bundle < 0) fail(failure_text("memfd_create", errno));
  if (pipe2(pipe_ends, O_CLOEXEC) != 0) {
    close(bundle);
    fail(failure_text("pipe", errno));
  }
  pid_t pid;
  int error = start_program(source, number, gpu, bundle, pipe_ends[1], &pid);
  close(bundle);
  close(pipe_ends[1]);
  char *reply = error ? NULL : read_reply(pipe_ends[0]);
  close(pipe_ends[0]);
  if (error) fail(failure_text("starting Python", error));
  while (waitpid(pid, NULL, 0) < 0 && errno == EINTR) continue;

  if (reply[0] == '/') return realloc(reply, strlen(reply) + 1); /* anything else is an error */
  if (reply[0]) fail(reply);
  free(reply);
  fail(failure_text("the process that compiles it", EINTR));
}

static struct kernel_file *obtain(const struct source *source, int number, int gpu) {
  char beside_library[PATH_MAX + 16];
  snprintf(beside_library, sizeof beside_library, "%s.kernels", library_path);
  struct kernel_file *file = library_path[0] ? read_kernel(beside_library, source, number, gpu) : NULL;
  const char *directory = __atomic_load_n(&cache_directory, __ATOMIC_ACQUIRE);
  if (!file && directory) file = read_kernel(directory, source, number, gpu);
  /* The cache may be cleared between the program's reply and our reading. */
  for (int tries = 0; !file && tries < 3; tries++) {
    directory = compile(source, number, gpu);
    __atomic_store_n(&cache_directory, directory, __ATOMIC_RELEASE);
    file = read_kernel(directory, source, number, gpu);
  }
  if (!file) fail(failure_text("reading it", EIO));
  return file;
}

/* Putting the real thing in the placeholder's place. */

static struct real *find_real(const struct entity *entity, int gpu) {
  struct real *real = __atomic_load_n(&entity->reals, __ATOMIC_ACQUIRE);
  while (real && real->gpu != gpu) real = real->next;
  return real;
}

/* Registers a module with one kernel, or else with all of its source that isn't real yet. A kernel
 * that is real already uses no variable, so each variable has one copy. */
static void register_module(struct entity *wanted, int is_whole, int gpu, const char *fatbin) {
  struct fatbin_wrapper *wrapper = allocate(sizeof *wrapper);
  *wrapper = (struct fatbin_wrapper){FATBIN_MAGIC, 1, fatbin, NULL};
  void **registration = __real___cudaRegisterFatBinary(wrapper);
  size_t count = 0;
  for (struct entity *each = wanted->source->entities; each; each = each->next_in_source) count++;
  struct real *reals = allocate((is_whole ? count : 1) * sizeof *reals), *real = reals;

  for (struct entity *each = wanted->source->entities; each; each = each->next_in_source) {
    if (!(is_whole || each == wanted) || find_real(each, gpu)) continue;
    if (each->number == WHOLE) {
      __real___cudaRegisterVar(registration, real, each->name, each->name, 0, each->size, each->is_constant, 0);
    } else {
      __real___cudaRegisterFunction(registration, real, each->name, each->name, -1, 0, 0, 0, 0, 0);
    }
    real++;
  }
  __cudaRegisterFatBinaryEnd(registration);

  /* Only now may other threads see them. */
  real = reals;
  for (struct entity *each = wanted->source->entities; each; each = each->next_in_source) {
    if (!(is_whole || each == wanted) || find_real(each, gpu)) continue;
    *real = (struct real){.gpu = gpu, .next = each->reals};
    __atomic_store_n(&each->reals, real++, __ATOMIC_RELEASE);
  }
}

static int capability_of(int device) {
  int major = 0, minor = 0;
  cudaDeviceGetAttribute(&major, MAJOR_ATTRIBUTE, device);
  cudaDeviceGetAttribute(&minor, MINOR_ATTRIBUTE, device);
  return 10 * major + minor;
}

/* Returns the current GPU's compute capability, or 0 if CUDA doesn't work. */
static int current_gpu(void) {
  /* If all GPUs are alike, a launch needn't ask for the current one. */
  enum { UNKNOWN = 0, MIXED = -1 };
  static int common = UNKNOWN;
  int gpu = __atomic_load_n(&common, __ATOMIC_RELAXED), count, device;
  if (gpu == UNKNOWN) {
    if (cudaGetDeviceCount(&count) != 0) return 0;
    gpu = capability_of(0);
    for (device = 1; device < count; device++) {
      if (capability_of(device) != gpu) gpu = MIXED;
    }
    __atomic_store_n(&common, gpu, __ATOMIC_RELAXED);
  }
  if (gpu != MIXED) return gpu;
  return cudaGetDevice(&device) == 0 ? capability_of(device) : 0;
}

/* Returns the real thing for the current GPU. With no GPU it returns NULL, and the call to CUDA
 * then fails as it would in an ordinary build. */
static struct real *make_real(struct entity *entity) {
  int gpu = current_gpu();
  if (!gpu) return NULL;
  struct real *real = find_real(entity, gpu);
  if (real) return real;

  int is_whole = entity->number == WHOLE;
  struct kernel_file *file = obtain(entity->source, entity->number, gpu);
  if (file->size == 0) {
    free(file);
    is_whole = 1;
    file = obtain(entity->source, WHOLE, gpu);
  }
  pthread_mutex_lock(&lock);
  if (find_real(entity, gpu)) {
    free(file); /* another thread was quicker */
  } else {
    register_module(entity, is_whole, gpu, file->fatbin);
  }
  pthread_mutex_unlock(&lock);
  return find_real(entity, gpu);
}

/* Returns the address to give CUDA in place of this one. */
static const void *translate(const void *address) {
  struct entity *entity = find_entity(address);
  struct real *real = entity ? make_real(entity) : NULL;
  return real ? real : address;
}

/* The wrappers. deferral.py reads their names from this file.
 *
 * Under CUDA 13, the code for `kernel<<<...>>>` gets a handle once, and launches by that. The real
 * handle depends on the GPU, so it gets a pointer into `kernels` instead. */

WRAP(int, __cudaGetKernel, (void **handle, const void *address)) {
  struct entity *kernel = find_entity(address);
  if (!kernel) return __real___cudaGetKernel(handle, address);
  *handle = kernel;
  return 0;
}

static void *translate_handle(void *handle) {
  if ((uintptr_t)handle - (uintptr_t)kernels >= sizeof kernels) return handle;
  struct real *real = make_real(handle);
  if (!real) return NULL;
  void *real_handle = __atomic_load_n(&real->handle, __ATOMIC_ACQUIRE);
  if (!real_handle && __real___cudaGetKernel(&real_handle, real) == 0) {
    __atomic_store_n(&real->handle, real_handle, __ATOMIC_RELEASE);
  }
  return real_handle;
}

static const struct kernel_node *translate_node(const struct kernel_node *node, struct kernel_node *copy) {
  if (!node) return NULL;
  *copy = *node;
  copy->kernel = translate(node->kernel);
  return copy;
}

#define TRANSLATE(name, parameters, arguments) \
  WRAP(int, name, parameters) { return __real_##name arguments; }
/* The second name is the one that `--default-stream per-thread` uses. */
#define TRANSLATE_BOTH(name, suffix, parameters, arguments) \
  TRANSLATE(name, parameters, arguments)                    \
  TRANSLATE(name##suffix, parameters, arguments)

#define LAUNCH dim3 grid, dim3 block, void **arguments, size_t shared, void *stream
TRANSLATE_BOTH(__cudaLaunchKernel, _ptsz, (void *handle, LAUNCH),
               (translate_handle(handle), grid, block, arguments, shared, stream))
TRANSLATE_BOTH(cudaLaunchKernel, _ptsz, (const void *kernel, LAUNCH),
               (translate(kernel), grid, block, arguments, shared, stream))
TRANSLATE_BOTH(cudaLaunchCooperativeKernel, _ptsz, (const void *kernel, LAUNCH),
               (translate(kernel), grid, block, arguments, shared, stream))
TRANSLATE_BOTH(cudaLaunchKernelExC, _ptsz, (const void *config, const void *kernel, void **arguments),
               (config, translate(kernel), arguments))

TRANSLATE(cudaGetKernel, (void *out, const void *kernel), (out, translate(kernel)))
TRANSLATE(cudaGetFuncBySymbol, (void *out, const void *kernel), (out, translate(kernel)))
TRANSLATE(cudaFuncGetAttributes, (void *out, const void *kernel), (out, translate(kernel)))
TRANSLATE(cudaFuncGetName, (void *out, const void *kernel), (out, translate(kernel)))
TRANSLATE(cudaFuncGetParamInfo, (const void *kernel, size_t index, size_t *offset, size_t *size),
          (translate(kernel), index, offset, size))
TRANSLATE(cudaFuncSetAttribute, (const void *kernel, int name, int value), (translate(kernel), name, value))
TRANSLATE(cudaFuncSetCacheConfig, (const void *kernel, int config), (translate(kernel), config))
TRANSLATE(cudaFuncSetSharedMemConfig, (const void *kernel, int config), (translate(kernel), config))

TRANSLATE(cudaOccupancyMaxActiveBlocksPerMultiprocessor,
          (int *out, const void *kernel, int threads, size_t shared),
          (out, translate(kernel), threads, shared))
TRANSLATE(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
          (int *out, const void *kernel, int threads, size_t shared, unsigned flags),
          (out, translate(kernel), threads, shared, flags))
TRANSLATE(cudaOccupancyAvailableDynamicSMemPerBlock, (size_t *out, const void *kernel, int blocks, int threads),
          (out, translate(kernel), blocks, threads))
TRANSLATE(cudaOccupancyMaxPotentialClusterSize, (int *out, const void *kernel, const void *config),
          (out, translate(kernel), config))
TRANSLATE(cudaOccupancyMaxActiveClusters, (int *out, const void *kernel, const void *config),
          (out, translate(kernel), config))

#define NODE translate_node(parameters, &(struct kernel_node){0})
TRANSLATE(cudaGraphAddKernelNode,
          (void *out, void *graph, const void *after, size_t count, const struct kernel_node *parameters),
          (out, graph, after, count, NODE))
TRANSLATE(cudaGraphKernelNodeSetParams, (void *node, const struct kernel_node *parameters), (node, NODE))
TRANSLATE(cudaGraphExecKernelNodeSetParams, (void *graph, void *node, const struct kernel_node *parameters),
          (graph, node, NODE))

TRANSLATE(cudaGetSymbolAddress, (void *out, const void *variable), (out, translate(variable)))
TRANSLATE(cudaGetSymbolSize, (size_t *out, const void *variable), (out, translate(variable)))
#define COPY size_t size, size_t offset, int direction
TRANSLATE_BOTH(cudaMemcpyToSymbol, _ptds, (const void *variable, const void *from, COPY),
               (translate(variable), from, size, offset, direction))
TRANSLATE_BOTH(cudaMemcpyFromSymbol, _ptds, (void *to, const void *variable, COPY),
               (to, translate(variable), size, offset, direction))
TRANSLATE_BOTH(cudaMemcpyToSymbolAsync, _ptsz, (const void *variable, const void *from, COPY, void *stream),
               (translate(variable), from, size, offset, direction, stream))
TRANSLATE_BOTH(cudaMemcpyFromSymbolAsync, _ptsz, (void *to, const void *variable, COPY, void *stream),
               (to, translate(variable), size, offset, direction, stream))

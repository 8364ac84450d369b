/* A stand-in for libcuda and libcudart, with which TVM believes that it has one GPU.
 *
 * Device memory is host memory, and a launch does nothing but advance a clock. The file needs no
 * CUDA headers: handles are pointers, and the few constants are those of CUDA's ABI.
 *
 * The environment controls it:
 *   FAKE_GPU_ARCH     The compute capability, such as 75. The default is 80.
 *   FAKE_GPU_TRACE    A file to which each launch and each copy within the device adds a line.
 *   FAKE_GPU_FAULT    A module that holds this text faults, and every later call then fails.
 *   FAKE_GPU_ABORT    A module that holds this text aborts the process.
 *   FAKE_GPU_HANG     A module that holds this text never finishes.
 *   FAKE_GPU_FAST     A module that holds this text takes half the time.
 * A module holds its kernels' source if the stand-in's own nvcc has "compiled" it.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SUCCESS 0
#define ERROR_NO_DEVICE 100
#define ERROR_ILLEGAL_ADDRESS 700
#define DEVICE_TO_DEVICE 3
#define L2_BYTES 65536

static int status = SUCCESS;
static float clock_ms;

static int holds(const char *image, const char *variable) {
  const char *text = getenv(variable);
  return text && strstr(image, text);
}

static void trace(const char *event, size_t bytes) {
  const char *path = getenv("FAKE_GPU_TRACE");
  FILE *file = path ? fopen(path, "a") : NULL;
  if (file) {
    fprintf(file, "%s %zu\n", event, bytes);
    fclose(file);
  }
}

/* The device. */

int cudaGetDeviceCount(int *count) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = !visible || *visible;
  return *count ? SUCCESS : ERROR_NO_DEVICE;
}

int cudaGetDevice(int *index) {
  *index = 0;
  return SUCCESS;
}

int cudaDeviceGetAttribute(int *result, int attribute, int index) {
  const char *given = getenv("FAKE_GPU_ARCH");
  int arch = given ? atoi(given) : 80;
  const int values[] = {
      [8] = 49152,      /* a block's shared memory */
      [10] = 32,        /* the warp's size */
      [38] = L2_BYTES,
      [75] = arch / 10, /* the major version */
      [76] = arch % 10, /* the minor version */
  };
  int is_listed = attribute <= 76 && (values[attribute] || attribute == 76);
  *result = is_listed ? values[attribute] : 1024;
  return SUCCESS;
}

int cuDeviceGetName(char *name, int size, int index) {
  snprintf(name, size, "Fake GPU");
  return SUCCESS;
}

/* Memory. */

int cudaMalloc(void **pointer, size_t bytes) {
  return posix_memalign(pointer, 256, bytes ? bytes : 1) ? 2 : status;
}

int cudaFree(void *pointer) {
  free(pointer);
  return status;
}

int cudaMemcpyAsync(void *destination, const void *source, size_t bytes, int kind, void *stream) {
  if (kind == DEVICE_TO_DEVICE) trace("copy", bytes);
  memcpy(destination, source, bytes);
  return status;
}

int cudaMemGetInfo(size_t *available, size_t *total) {
  *total = (size_t)16 << 30;
  *available = *total;
  return status;
}

/* Kernels. Both a module and a function are a copy of the module's image, as text. */

int cuModuleLoadData(char **module, const char *image) {
  *module = strdup(image);
  return status;
}

int cuModuleGetFunction(char **function, char *module, const char *name) {
  *function = module;
  return status;
}

int cuLaunchKernelEx(const void *config, const char *function, void **arguments, void **extra) {
  int before = status; /* A launch is asynchronous, so only later calls see its fault. */
  trace("launch", 0);
  if (holds(function, "FAKE_GPU_FAULT")) status = ERROR_ILLEGAL_ADDRESS;
  if (holds(function, "FAKE_GPU_ABORT")) abort();
  while (holds(function, "FAKE_GPU_HANG")) sleep(1);
  clock_ms += holds(function, "FAKE_GPU_FAST") ? 1 : 2;
  return before;
}

/* Events. Each holds the time at which it was recorded. */

int cudaEventCreate(float **event) { return cudaMalloc((void **)event, sizeof(float)); }

int cudaEventRecord(float *event, void *stream) {
  *event = clock_ms;
  return status;
}

int cudaEventElapsedTime(float *elapsed, const float *start, const float *stop) {
  *elapsed = *stop - *start;
  return status;
}

/* Errors. */

const char *cudaGetErrorString(int code) {
  return code == ERROR_ILLEGAL_ADDRESS ? "an illegal memory access" : "an unknown error";
}

int cuGetErrorString(int code, const char **text) {
  *text = cudaGetErrorString(code);
  return SUCCESS;
}

/* The other functions that TVM links. */

int do_nothing(void) { return status; }
int succeed(void) { return SUCCESS; }

#define SAME_AS(original, name) void name(void) __attribute__((alias(#original)));
SAME_AS(cudaMalloc, cudaMallocHost)
SAME_AS(cudaFree, cudaFreeHost)
SAME_AS(cudaFree, cudaEventDestroy)
SAME_AS(cudaFree, cuModuleUnload)
SAME_AS(cudaGetErrorString, cudaGetErrorName)
SAME_AS(cuGetErrorString, cuGetErrorName)
SAME_AS(succeed, cudaSetDevice)
SAME_AS(do_nothing, cuFuncSetAttribute)
SAME_AS(do_nothing, cuTensorMapEncodeTiled)
SAME_AS(do_nothing, cudaEventSynchronize)
SAME_AS(do_nothing, cudaGetDeviceProperties)
SAME_AS(do_nothing, cudaGetLastError)
SAME_AS(do_nothing, cudaGraphDestroy)
SAME_AS(do_nothing, cudaGraphExecDestroy)
SAME_AS(do_nothing, cudaGraphInstantiate)
SAME_AS(do_nothing, cudaGraphLaunch)
SAME_AS(do_nothing, cudaMemcpyPeerAsync)
SAME_AS(do_nothing, cudaPeekAtLastError)
SAME_AS(do_nothing, cudaStreamBeginCapture)
SAME_AS(do_nothing, cudaStreamCreate)
SAME_AS(do_nothing, cudaStreamCreateWithFlags)
SAME_AS(do_nothing, cudaStreamDestroy)
SAME_AS(do_nothing, cudaStreamEndCapture)
SAME_AS(do_nothing, cudaStreamSynchronize)
SAME_AS(do_nothing, cudaStreamWaitEvent)

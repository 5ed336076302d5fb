// Which GPUs there are and what they are like, as the runtime, the driver and NVML each report it.
#include <dlfcn.h>
#include <unistd.h>

#include "stand_in.h"

thread_local int current_device;
thread_local cudaError_t last_error;

static pid_t opened_by;

static int visible_gpus() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return installed_gpus();
  if (!*visible || *visible == '-') return 0;
  int listed = 1;
  for (; *visible; visible++) listed += *visible == ',';
  return std::min(listed, installed_gpus());
}

// As with the real driver, a forked child cannot use it once its parent has.
static cudaError_t open_driver() {
  if (driver_version() < CUDA_13) return cudaErrorInsufficientDriver;
  if (!opened_by) opened_by = getpid();
  if (opened_by != getpid()) return cudaErrorInitializationError;
  return visible_gpus() ? cudaSuccess : cudaErrorNoDevice;
}

struct Model {
  const char* name;
  int multiprocessors, threads_per_multiprocessor, shared_bytes;
};

static Model model() {
  switch (architecture()) {
    case 70: return {"Tesla V100", 80, 2048, 98304};
    case 75: return {"Tesla T4", 40, 1024, 65536};
    case 80: return {"NVIDIA A100", 108, 2048, 166912};
    case 90: return {"NVIDIA H100 80GB HBM3", 132, 2048, 232448};
    case 120: return {"NVIDIA GeForce RTX 5090", 170, 1536, 101376};
    default: return {"NVIDIA GeForce RTX 4090", 128, 1536, 101376};
  }
}

// The runtime and the driver number their attributes alike.
static int attribute(int which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 2147483647;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1980000;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return model().multiprocessors;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return model().threads_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return architecture() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return architecture() % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return model().shared_bytes;
    default: return 0;
  }
}

static int succeed() { return 0; }

extern "C" {

// The runtime.

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    default: return "an error of the stand-in";
  }
}
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cudaGetDeviceCount(int* count) {
  cudaError_t error = open_driver();
  *count = error ? 0 : visible_gpus();
  return error;
}
cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return open_driver();
}
cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return device < visible_gpus() ? open_driver() : cudaErrorInvalidDevice;
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = driver_version();
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDA_13;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int) {
  memset(gpu, 0, sizeof *gpu);
  strcpy(gpu->name, model().name);
  gpu->totalGlobalMem = total_bytes();
  gpu->major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  gpu->minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  gpu->warpSize = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
  gpu->l2CacheSize = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  gpu->memoryBusWidth = attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
  gpu->multiProcessorCount = model().multiprocessors;
  gpu->maxThreadsPerMultiProcessor = model().threads_per_multiprocessor;
  gpu->maxBlocksPerMultiProcessor = 32;
  gpu->sharedMemPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
  gpu->sharedMemPerBlockOptin = gpu->sharedMemPerMultiprocessor = model().shared_bytes;
  gpu->regsPerBlock = gpu->regsPerMultiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK);
  gpu->maxThreadsPerBlock = gpu->maxThreadsDim[0] = gpu->maxThreadsDim[1] = 1024;
  gpu->maxThreadsDim[2] = 64;
  gpu->maxGridSize[0] = attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X);
  gpu->maxGridSize[1] = gpu->maxGridSize[2] = 65535;
  return cudaSuccess;
}

// PyTorch finds the driver's functions through these.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : (void*)succeed;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, 0, flags, result);
}

// The driver.

CUresult cuInit(unsigned) { return (CUresult)open_driver(); }
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_FOUND; }
CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_NOT_SUPPORTED ? "operation not supported" : cudaGetErrorString((cudaError_t)error);
  return CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int* version) { return (CUresult)cudaDriverGetVersion(version); }
CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_device;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = (CUcontext)8;  // Anything but null.
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* is_active) {
  *is_active = opened_by && device == current_device;
  return CUDA_SUCCESS;
}

// NVML, which sees every GPU, whatever the driver's version and CUDA_VISIBLE_DEVICES.

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = installed_gpus();
  return 0;
}
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return 0;
}
}

// Launches of PyTorch's and Triton's kernels, and cuBLAS. Nothing is computed, but an impossible launch is refused.
#include "stand_in.h"

static cudaError_t launch(dim3 grid, dim3 block) {
  unsigned threads = block.x * block.y * block.z;
  bool is_valid = grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536 && threads && threads <= 1024;
  return is_valid ? cudaSuccess : last_error = cudaErrorInvalidConfiguration;
}

// nvcc turns `kernel<<<grid, block>>>(...)` into a push of these, and a function that pops them and launches.
static thread_local struct {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
} pushed;

extern "C" {

// PyTorch's kernels, through the runtime.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}
int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return 0;
}
int __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return 0;
}
int __cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, void*) { return launch(grid, block); }
cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t) {
  return launch(grid, block);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->gridDim, config->blockDim);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  memset(attributes, 0, sizeof *attributes);
  attributes->ptxVersion = attributes->binaryVersion = architecture();
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// Triton's kernels, through the driver. Any handle but null will do.

CUresult cuModuleLoad(CUmodule* module, const char*) {
  *module = (CUmodule)8;
  return CUDA_SUCCESS;
}
CUresult cuModuleLoadData(CUmodule* module, const void*) { return cuModuleLoad(module, nullptr); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  *function = (CUfunction)8;
  return CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned, CUstream, void**, void**) {
  return (CUresult)launch({grid_x, grid_y, grid_z}, {block_x, block_y, block_z});
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  return (CUresult)launch({config->gridDimX, config->gridDimY, config->gridDimZ},
                          {config->blockDimX, config->blockDimY, config->blockDimZ});
}

// cuBLAS: only the calls that return something.

int cublasCreate_v2(void** handle) {
  *handle = malloc(8);
  return 0;
}
int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }
int cublasGetMathMode(void*, int* mode) { return *mode = 0; }
int cublasGetPointerMode_v2(void*, int* mode) { return *mode = 0; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* algorithms) {
  *algorithms = 1;
  return 0;
}
}

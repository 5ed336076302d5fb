// Device and pinned memory, under PyTorch's real caching allocator. Pages that nothing touches cost the host nothing,
// so without values a run can "use" far more memory than the host has.
#include <sys/mman.h>

#include "stand_in.h"

// What a process's CUDA context takes of each GPU.
constexpr size_t CONTEXT_BYTES = 520 << 20;
// Without values, only copies this small are made: indices and other numbers that the host reads back.
constexpr size_t LARGEST_COPY = 1 << 20, LARGEST_FILL = 1 << 16;

static auto& blocks = *new std::map<const char*, Block>;
static size_t used_bytes[16];

const Block* find_block(const void* pointer) {
  Guard guard(big_lock);
  auto after = blocks.upper_bound((const char*)pointer);
  if (after == blocks.begin()) return nullptr;
  auto& [start, block] = *--after;
  return (const char*)pointer < start + block.size ? &block : nullptr;
}

static size_t free_bytes(int device) { return total_bytes() - CONTEXT_BYTES - used_bytes[device]; }

// One more byte keeps neighbouring blocks apart, and lets a block be empty.
static void* map_block(size_t size, int device) {
  void* start = mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  blocks[(const char*)start] = {size, device};
  return start;
}

extern "C" {

cudaError_t cudaMalloc(void** start, size_t size) {
  Guard guard(big_lock);
  if (size > free_bytes(current_device) || !(*start = map_block(size, current_device))) {
    return last_error = cudaErrorMemoryAllocation;
  }
  used_bytes[current_device] += size;
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** start, size_t size, unsigned) {
  Guard guard(big_lock);
  *start = map_block(size, PINNED);
  return *start ? cudaSuccess : last_error = cudaErrorMemoryAllocation;
}
cudaError_t cudaFree(void* start) {
  Guard guard(big_lock);
  auto found = blocks.find((const char*)start);
  if (found == blocks.end()) return cudaSuccess;
  cudaDeviceSynchronize();  // As the real one does.
  auto [size, device] = found->second;
  if (device != PINNED) used_bytes[device] -= size;
  munmap(start, size + 1);
  blocks.erase(found);
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* start) { return cudaFree(start); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_bytes(current_device);
  *total = total_bytes();
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Guard guard(big_lock);
  const Block* block = find_block(pointer);
  attributes->devicePointer = attributes->hostPointer = (void*)pointer;
  attributes->device = block ? std::max(0, block->device) : -1;
  attributes->type = cudaMemoryTypeUnregistered;
  if (block) attributes->type = block->device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  return cudaSuccess;
}
// Triton asks for the device's address of each argument.
CUresult cuPointerGetAttribute(void* address, CUpointer_attribute, CUdeviceptr pointer) {
  *(CUdeviceptr*)address = pointer;
  return find_block((void*)pointer) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  stand_in_access((long)stream, from, size, false);
  stand_in_access((long)stream, to, size, true);
  if (has_values() || size < LARGEST_COPY) memmove(to, from, size);
  return cudaSuccess;
}
cudaError_t cudaMemsetAsync(void* start, int value, size_t size, cudaStream_t) {
  if (has_values() || size < LARGEST_FILL) memset(start, value, size);
  return cudaSuccess;
}

// Expandable segments reserve addresses first, and take memory piece by piece. A piece's handle is its size.

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr, unsigned long long) {
  if (setting("STAND_IN_NO_VIRTUAL_MEMORY")) return CUDA_ERROR_NOT_SUPPORTED;
  Guard guard(big_lock);
  *start = (CUdeviceptr)map_block(size, current_device);
  return *start ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp*, unsigned long long) {
  Guard guard(big_lock);
  if (size > free_bytes(current_device)) return CUDA_ERROR_OUT_OF_MEMORY;
  used_bytes[current_device] += size;
  *handle = size;
  return CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle size) {
  Guard guard(big_lock);
  used_bytes[current_device] -= size;
  return CUDA_SUCCESS;
}
}

// What the parts of the stand-in share: its settings, its memory, and the order of work on its streams.
//
// "Device" memory is host memory, and kernels do nothing. A CUDA function that no file here defines succeeds and does
// nothing too: build.py writes those.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

// Settings are read on every use, so that a process forked for one test can have its own.
inline long setting(const char* name, long otherwise = 0) {
  const char* value = getenv(name);
  return value ? atol(value) : otherwise;
}
inline int architecture() { return setting("STAND_IN_ARCH", 90); }
inline int installed_gpus() { return setting("STAND_IN_GPUS", 1); }
inline bool has_values() { return setting("STAND_IN_VALUES"); }
inline size_t total_bytes() { return setting("STAND_IN_MIB", has_values() ? 2500 : 81000) << 20; }
constexpr int CUDA_13 = 13000;
inline int driver_version() { return setting("STAND_IN_DRIVER", CUDA_13); }

// One lock guards everything. It is never destroyed, since PyTorch still calls CUDA while the process exits.
inline std::recursive_mutex& big_lock = *new std::recursive_mutex;
using Guard = std::lock_guard<std::recursive_mutex>;

// devices.cpp
extern thread_local int current_device;
extern thread_local cudaError_t last_error;

// memory.cpp
constexpr int PINNED = -1;
struct Block {
  size_t size;
  int device;  // Or PINNED, for host memory.
};
const Block* find_block(const void* pointer);

// streams.cpp
extern "C" void stand_in_access(long stream, const void* start, size_t size, int writes);

// Stands in for a call that never returns, and keeps a core busy as CUDA's waits do.
[[noreturn]] inline void spin_for_ever() {
  for (volatile int turns = 0;; turns = turns ^ 1) {
  }
}

// Streams, events, and the race detector.
//
// Each stream and the host keep a vector clock: for every stream, the last of its accesses that is known to be over.
// A wait merges clocks. Two accesses to the same memory race if one is a write and no chain of waits orders them.
#include <chrono>
#include <cstdio>
#include <unordered_map>

#include "stand_in.h"

constexpr int MOST_STREAMS = 160, HOST = -1, MOST_REPORTS = 20;
// The caching allocator's smallest block, so two tensors never share a cell.
constexpr size_t CELL_BYTES = 512;
// How far the device is taken to be behind the host, for code that polls an event.
constexpr double LAG_SECONDS = 2;

using Clock = std::array<unsigned, MOST_STREAMS>;
struct Event {
  Clock clock{};
  double recorded_at = 0;
};
// The last write to a cell, and each stream's last read since.
struct Accesses {
  int writer = HOST;
  unsigned written_at = 0;
  std::map<int, unsigned> read_at;
};

static Clock stream_clocks[MOST_STREAMS], host_clock;
static auto& cells = *new std::unordered_map<size_t, Accesses>;
// CUDA gives the handles 0, 1 and 2 to the default stream.
static long next_stream = 3, races;

static int number_of(long stream) { return stream < 3 ? 0 : stream; }
static Clock& clock_of(cudaStream_t stream) { return stream_clocks[number_of((long)stream)]; }
static double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

static void wait_for(Clock& waiter, const Clock& other) {
  for (int stream = 0; stream < MOST_STREAMS; stream++) waiter[stream] = std::max(waiter[stream], other[stream]);
}

extern "C" {

// Note an access by `stream`, or by HOST, and report it if it races with an earlier one.
void stand_in_access(long stream, const void* start, size_t size, int writes) {
  Guard guard(big_lock);
  if (!size || !has_values() || !find_block(start)) return;
  int own = stream == HOST ? HOST : number_of(stream), rival = HOST;
  Clock& clock = own == HOST ? host_clock : stream_clocks[own];
  if (own != HOST) {
    wait_for(clock, host_clock);  // Work is queued after all that the host has waited for.
    clock[own]++;
  }
  for (size_t cell = (size_t)start / CELL_BYTES; cell <= ((size_t)start + size - 1) / CELL_BYTES; cell++) {
    Accesses& earlier = cells[cell];
    if (earlier.writer != HOST && clock[earlier.writer] < earlier.written_at) rival = earlier.writer;
    if (writes) {
      for (auto [reader, read_at] : earlier.read_at) {
        if (clock[reader] < read_at) rival = reader;
      }
      earlier = {own, own == HOST ? 0 : clock[own], {}};
    } else if (own != HOST) {
      earlier.read_at[own] = clock[own];
    }
  }
  if (rival != HOST && races++ < MOST_REPORTS) {
    fprintf(stderr, "RACE: stream %d %s %zu %s bytes that stream %d may still be using\n", own,
            writes ? "writes" : "reads", size, find_block(start)->device == PINNED ? "pinned" : "device", rival);
  }
}
long stand_in_races() { return races; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  Guard guard(big_lock);
  if (next_stream == MOST_STREAMS) return last_error = cudaErrorInvalidValue;
  *stream = (cudaStream_t)next_stream++;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  // A test sets this in one rank, to have its next wait for the default stream never end.
  if (setting("STAND_IN_HUNG_KERNEL") && number_of((long)stream) == 0) spin_for_ever();
  Guard guard(big_lock);
  wait_for(host_clock, clock_of(stream));
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t) { return setting("STAND_IN_HUNG_KERNEL") ? cudaErrorNotReady : cudaSuccess; }
cudaError_t cudaDeviceSynchronize() {
  Guard guard(big_lock);
  for (Clock& clock : stream_clocks) wait_for(host_clock, clock);
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Guard guard(big_lock);
  wait_for(clock_of(stream), ((Event*)event)->clock);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = (cudaEvent_t) new Event;
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete (Event*)event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Guard guard(big_lock);
  *(Event*)event = {clock_of(stream), now()};
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Guard guard(big_lock);
  wait_for(host_clock, ((Event*)event)->clock);
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  Guard guard(big_lock);
  Event* event = (Event*)handle;
  bool is_recent = now() < event->recorded_at + LAG_SECONDS;
  for (int stream = 0; stream < MOST_STREAMS; stream++) {
    if (is_recent && event->clock[stream] > host_clock[stream]) return cudaErrorNotReady;
  }
  return cudaEventSynchronize(handle);
}
// Inductor times its variants of a kernel, and divides by the result.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 5;
  return cudaSuccess;
}
}

// NCCL. A collective moves nothing, and only tells the race detector what it reads and writes on its stream.
// With values, values.py repeats it over Gloo.
#include "stand_in.h"

struct UniqueId {
  char bytes[128];
};
struct Communicator {
  int ranks;
};

// By ncclDataType_t: int8, uint8, int32, uint32, int64, uint64, fp16, fp32, fp64, bf16, and two kinds of fp8.
constexpr size_t ITEM_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

static int collective(const void* from, size_t items_read, void* to, size_t items_written, int type, long stream) {
  if (setting("STAND_IN_BROKEN_P2P") && !setting("NCCL_P2P_DISABLE")) spin_for_ever();
  stand_in_access(stream, from, items_read * ITEM_BYTES[type], false);
  stand_in_access(stream, to, items_written * ITEM_BYTES[type], true);
  return 0;
}

extern "C" {

int ncclCommInitRankConfig(Communicator** communicator, int ranks, UniqueId, int, void*) {
  *communicator = new Communicator{ranks};
  return 0;
}
int ncclCommGetAsyncError(Communicator*, int* error) { return *error = 0; }
int ncclCommCount(Communicator* communicator, int* ranks) {
  *ranks = communicator->ranks;
  return 0;
}
int ncclAllReduce(const void* from, void* to, size_t items, int type, int, Communicator*, long stream) {
  return collective(from, items, to, items, type, stream);
}
int ncclAllGather(const void* from, void* to, size_t items, int type, Communicator* communicator, long stream) {
  return collective(from, items, to, items * communicator->ranks, type, stream);
}
int ncclReduceScatter(const void* from, void* to, size_t items, int type, int, Communicator* communicator, long stream) {
  return collective(from, items * communicator->ranks, to, items, type, stream);
}
}

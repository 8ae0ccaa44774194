// NCCL that waits for nobody, and counts what it is asked. Every peer is taken to hold what this
// rank does.
#include "dry.h"
#include <nccl.h>

struct ncclComm {
  int ranks, rank;
};

// `harness dry-run` reads these, up to the first without a kind. Bytes are the whole buffer's.
#define MOST_TOTALS 1024
struct Total {
  const char *kind;
  int64_t ranks, calls, bytes;
} dry_collectives[MOST_TOTALS + 1];

static ncclResult_t count(const char *kind, ncclComm_t comm, int calls, size_t bytes,
                          cudaStream_t stream) {
  int ranks = strcmp(kind, "send_recv") ? comm->ranks : 2;
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  struct Total *total = dry_collectives, *end = total + MOST_TOTALS;
  while (total->kind && (strcmp(total->kind, kind) || total->ranks != ranks)) total++;
  if (total < end && ranks > 1)
    *total = (struct Total){kind, ranks, total->calls + calls, total->bytes + bytes};
  pthread_mutex_unlock(&lock);
  char work[96];
  snprintf(work, sizeof work, "%s %p %d %zu", kind, comm, comm->ranks, bytes / calls);
  return enqueue(stream, work);
}

static size_t bytes_of(size_t elements, ncclDataType_t type) {
  switch (type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8 * elements;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4 * elements;
    case ncclFloat16: case ncclBfloat16: return 2 * elements;
    default: return elements;
  }
}

static void reduce(void *to, const void *from, size_t elements, ncclDataType_t type, ncclRedOp_t op,
                   int ranks) {
  copy_on_device(to, from, bytes_of(elements, type));
  if (op != ncclSum || !is_known(to, bytes_of(elements, type))) return;
  for (size_t at = 0; at < elements; at++) {
    if (type == ncclInt32) ((uint32_t *)to)[at] *= ranks;
    if (type == ncclInt64) ((uint64_t *)to)[at] *= ranks;
    if (type == ncclFloat32) ((float *)to)[at] *= ranks;
    if (type == ncclFloat64) ((double *)to)[at] *= ranks;
  }
}

static void repeat(char *to, const void *from, size_t bytes, int ranks) {
  if (!is_known(from, bytes)) return forget(to, bytes * ranks);
  for (int rank = 0; rank < ranks; rank++) copy_on_device(to + rank * bytes, from, bytes);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t elements, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  reduce(to, from, elements, type, op, comm->ranks);
  return count("all_reduce", comm, 1, bytes_of(elements, type), stream);
}

ncclResult_t ncclReduce(const void *from, void *to, size_t elements, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  if (root == comm->rank) reduce(to, from, elements, type, op, comm->ranks);
  return count("reduce", comm, 1, bytes_of(elements, type), stream);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t elements, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(elements, type);
  reduce(to, (const char *)from + comm->rank * bytes, elements, type, op, comm->ranks);
  return count("reduce_scatter", comm, 1, comm->ranks * bytes, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t elements, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  repeat(to, from, bytes_of(elements, type), comm->ranks);
  return count("all_gather", comm, 1, comm->ranks * bytes_of(elements, type), stream);
}

ncclResult_t ncclGather(const void *from, void *to, size_t elements, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  if (root == comm->rank) repeat(to, from, bytes_of(elements, type), comm->ranks);
  return count("gather", comm, 1, comm->ranks * bytes_of(elements, type), stream);
}

ncclResult_t ncclAlltoAll(const void *from, void *to, size_t elements, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(elements, type);
  repeat(to, (const char *)from + comm->rank * bytes, bytes, comm->ranks);
  return count("all_to_all", comm, 1, comm->ranks * bytes, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t elements, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  if (root == comm->rank) copy_on_device(to, from, bytes_of(elements, type));
  return count("broadcast", comm, 1, bytes_of(elements, type), stream);
}

ncclResult_t ncclBcast(void *buffer, size_t elements, ncclDataType_t type, int root,
                       ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, elements, type, root, comm, stream);
}

// Torch makes an uneven all-to-all out of a group of sends and receives. It is known by the send
// that goes to the sender itself.

static __thread struct {
  ncclComm_t comm;
  cudaStream_t stream;
  int depth, calls;
  bool is_all_to_all;
  size_t sent, received;
} group;

ncclResult_t ncclGroupStart(void) {
  group.depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
  if (--group.depth) return ncclSuccess;
  if (group.is_all_to_all)
    count("all_to_all", group.comm, 1, group.sent, group.stream);
  else if (group.calls)
    count("send_recv", group.comm, group.calls, group.sent + group.received, group.stream);
  memset(&group, 0, sizeof group);
  return ncclSuccess;
}

ncclResult_t ncclSend(const void *from, size_t elements, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  group.comm = comm, group.stream = stream, group.calls++;
  group.sent += bytes_of(elements, type);
  if (peer == comm->rank) group.is_all_to_all = true;
  return ncclGroupEnd();
}

ncclResult_t ncclRecv(void *to, size_t elements, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  ncclGroupStart();
  group.comm = comm, group.stream = stream, group.calls++;
  group.received += bytes_of(elements, type);
  return ncclGroupEnd();
}

// Communicators.

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank) {
  *comm = malloc(sizeof **comm);
  **comm = (struct ncclComm){ranks, rank};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  return ncclCommInitRank(comm, ranks, id, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int ranks, int rank, int count,
                                      ncclUniqueId *ids, ncclConfig_t *config) {
  return ncclCommInitRank(comm, ranks, ids[0], rank);
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int ranks, const int *cards) {
  for (int rank = 0; rank < ranks; rank++)
    ncclCommInitRank(comms + rank, ranks, (ncclUniqueId){}, rank);
  return ncclSuccess;
}

// Only the other ranks could tell the size of a split. ../guest/groups.py keeps torch from asking.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *split,
                           ncclConfig_t *config) {
  return ncclInvalidUsage;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *ranks) GIVES(ranks, comm->ranks)
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) GIVES(rank, comm->rank)
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) GIVES(error, ncclSuccess)
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) GIVES(id, (ncclUniqueId){})
ncclResult_t ncclMemAlloc(void **address, size_t bytes) {
  return cudaMalloc(address, bytes) ? ncclUnhandledCudaError : ncclSuccess;
}
ncclResult_t ncclMemFree(void *address) { return (ncclResult_t)cudaFree(address); }

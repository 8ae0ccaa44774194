// The device's progress. All streams are one queue, in which each entry takes the same made-up
// time. The device is as far behind the host as it can be, as in training: an entry is done once
// the host has waited for it, or has queued so many more that it would have had to wait.
#include "dry.h"
#include <stdarg.h>
#include <stdatomic.h>
#include <time.h>

#define QUEUE_DEPTH 1024
#define ENTRY_MS 0.02
// A host that only polls is waiting too: so often, or for so long, with nothing newly queued.
#define IDLE_POLLS 64
#define IDLE_S 0.2

static _Atomic long queued, done;

typedef struct {
  long position;
} Event;

// While ../guest/recorder.py records a step, it sets these to torch's functions that open and close
// a range in the profiler. Each call that orders work then leaves a mark inside the op that made
// it, which ../streams.py reads.
int (*_Atomic dry_open_range)(const char *, void *, void *, uint64_t, void **);
int (*dry_close_range)(void *);
_Atomic long dry_launches;

void mark(const char *format, ...) {
  int (*open_range)(const char *, void *, void *, uint64_t, void **) = dry_open_range;
  if (!open_range) return;
  char name[160];
  void *range;
  va_list values;
  va_start(values, format);
  vsnprintf(name, sizeof name, format, values);
  va_end(values);
  if (!open_range(name, NULL, NULL, 0, &range)) dry_close_range(range);
}

int enqueue(void *stream, const char *work) {
  queued++;
  dry_launches++;
  mark("dry::launch %p %s", stream, work);
  return 0;
}

static int wait_for(long position) {
  if (done < position) done = position;
  return 0;
}

int drain(void) { return wait_for(queued); }

static double now_s(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

static cudaError_t query(long position) {
  static __thread long seen, polls;
  static __thread double since_s;
  if (seen != queued) seen = queued, polls = 0, since_s = now_s();
  if (++polls > IDLE_POLLS || now_s() - since_s > IDLE_S) drain();
  return position <= done || position <= queued - QUEUE_DEPTH ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaDeviceSynchronize(void) {
  mark("dry::synchronize device");
  return drain();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  mark("dry::synchronize %p", stream);
  return drain();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  mark("dry::wait %p event%p", stream, event);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(queued); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = calloc(1, sizeof(Event));
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  ((Event *)event)->position = ++queued;
  mark("dry::record %p event%p", stream, event);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return query(((Event *)event)->position); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  mark("dry::synchronize event%p", event);
  return wait_for(((Event *)event)->position);
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
  *ms = ENTRY_MS * (((Event *)end)->position - ((Event *)start)->position);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  *stream = memcpy(malloc(sizeof priority), &priority, sizeof priority);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  *priority = (uintptr_t)stream > (uintptr_t)cudaStreamPerThread ? *(int *)stream : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
  function(data);
  return cudaSuccess;
}

// CUDA graphs. While one is captured, every stream but the default counts as having joined it.

static _Atomic unsigned long long captures;
static _Atomic bool capturing;
#define GRAPH ((void *)&captures)

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  captures++;
  capturing = true;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  capturing = false;
  *graph = GRAPH;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = capturing && stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **edges,
#endif
                                     size_t *count) {
  if (id) *id = captures;
  if (graph) *graph = GRAPH;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = 1;  // torch warns of an empty graph
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph,
                                          unsigned long long flags) {
  *runnable = GRAPH;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  return enqueue(stream, "graph");
}

// What a read from the device gives. No kernel runs, but small copies are really made, so a value
// that came from the host returns as it was: that is how DDP's checks of its peers pass. All else
// reads as zeros; ../guest/kernels.py says which flags are true.
#include "dry.h"

#define MOST_COPIED ((size_t)1 << 20)  // weights would fill the host's memory

static Ranges known = {.lock = PTHREAD_MUTEX_INITIALIZER};

// `harness dry-run` sets this, to hear of each read that could steer the script.
void (*dry_on_read)(void);

bool is_known(const void *address, size_t bytes) {
  Range found;
  return find_range(&known, address, 1, &found) && (const char *)address + bytes <= found.end;
}

bool dry_is_known(const void *address) { return is_known(address, 1); }

void forget(const void *address, size_t bytes) {
  const char *start = address, *end = start + bytes;
  for (Range old; bytes && take_range(&known, start, bytes, &old);) {
    if (old.start < start) add_range(&known, (Range){old.start, start, 0});
    if (end < old.end) add_range(&known, (Range){end, old.end, 0});
  }
}

static void remember(const char *start, size_t bytes) {
  Range joined = {start, start + bytes, 0};
  for (Range near; take_range(&known, start - 1, bytes + 2, &near);) {
    if (near.start < joined.start) joined.start = near.start;
    if (near.end > joined.end) joined.end = near.end;
  }
  add_range(&known, joined);
}

void copy_on_device(void *to, const void *from, size_t bytes) {
  if (bytes && bytes <= MOST_COPIED && (!on_device(from) || is_known(from, bytes)))
    remember(memmove(to, from, bytes), bytes);
  else
    forget(to, bytes);
}

static void copy_to_host(void *to, const void *from, size_t bytes) {
  if (!on_device(from)) {
    memmove(to, from, bytes);
  } else if (bytes <= MOST_COPIED) {
    is_known(from, bytes) ? memmove(to, from, bytes) : memset(to, 0, bytes);
    if (dry_on_read) dry_on_read();
  }
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  on_device(to) ? copy_on_device(to, from, bytes) : copy_to_host(to, from, bytes);
  return enqueue(stream, on_device(to) && on_device(from) ? "kernel" : "transfer");
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, 0) ?: cudaStreamSynchronize(0);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_card, const void *from, int from_card,
                                size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

// What is set is usually a kernel's accumulator, whose result is not known.
cudaError_t cudaMemsetAsync(void *address, int value, size_t bytes, cudaStream_t stream) {
  forget(address, bytes);
  return enqueue(stream, "kernel");
}
